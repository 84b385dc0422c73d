"""Cases for the fused norms, gated activations and rotary embeddings."""

from __future__ import annotations

from typing import Any

import torch

from flag_gems.fused.activation.reference import ACTIVATIONS
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing.hooks import Cases, cases


def own(name: str, *args: Any) -> AtenCall:
    return call(f"flag_gems::{name}", *args)


@cases("fused_norm")
def norms(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for x, residual, weight, bias, style in (
        (t(2, 3, 40), None, t(40), None, "llama"),
        (t(70, 1000), t(70, 1000), t(1000), None, "gemma"),
        (t(5, 3, 77).transpose(0, 1), t(3, 5, 80)[..., 3:], t(77), t(77), "layer"),
        (t(9, 64), wide(9, 64), wide(64), None, "llama"),
        (t(3, 37, 40), None, wide(3, 40), wide(3, 40), "layer"),
        (t(300, 2, 24).transpose(0, 1), None, t(2, 24), None, "rms"),
        (t(24), None, None, None, "rms"),
        (t(0, 40), None, t(40), None, "llama"),
    ):
        rounds_twice = dict(tolerance=2.0 if residual is not None or style == "llama" else 1.0)
        yield own("norm", x, residual, weight, bias, 1e-5, style).but(**rounds_twice)
        if residual is not None:
            yield own("sum_and_norm", x, residual, weight, bias, 1e-5, style).but(**rounds_twice)
        bypass = None if residual is None else t(*x.shape)
        yield own("norm_backward", t(*x.shape), bypass, x, residual, weight, bias, 1e-5, style).but(tolerance=2.0)
    yield own("norm_backward", t().expand(6, 40), None, t(6, 40), None, t(40), None, 1e-5, "llama")
    yield own("norm_into", t(9, 40), t(40), 1e-5, "llama", t(9, 48)[:, :40]).but(tolerance=2.0)
    yield own("add_rms_norm_inplace", t(33, 200), t(33, 200), t(200), 1e-5).but(tolerance=2.0)
    yield own("add_rms_norm_inplace", *t(7, 80).chunk(2, -1), t(40), 1e-5).but(tolerance=2.0)
    yield own("norm", t(3, 8), None, t(7), None, 1e-5, "rms")


@cases("gated_activation")
def activations(t: Tensors) -> Cases:
    for activation in ACTIVATIONS:
        yield own("gated", t(9, 250) * 3, t(9, 250), activation, None)
        yield own("gated_backward", t(9, 250), t(9, 250) * 3, t(9, 250), activation, None, activation == "silu")
    extremes = torch.tensor([-3e4, -200, -30, 0, 30, 200, 3e4, torch.nan], dtype=t.dtype, device=t.device)
    yield own("gated", extremes, torch.ones_like(extremes), "silu", None)
    yield own("gated_backward", t(8), extremes, t(8), "gelu_tanh", None, False)
    yield own("gated", t(6, 5).t(), t(6), "silu", 0.75)
    yield own("gated_backward", t(5, 6), t(6, 5).t(), t(6), "silu", 0.75, False)
    yield own("gated", t(0, 4), t(0, 4), "silu", None)
    gate = t(5, 8)
    yield own("gated_into", gate, t(5, 8), "silu", None, gate)
    yield own("packed_gated", t(3, 5, 48), "silu")
    yield own("packed_gated", t(3, 5), "silu")
    yield own("packed_gated_backward", t(3, 5, 24), t(3, 5, 48), "silu")
    yield own("packed_gated_recompute", t(3, 5, 24), t(3, 5, 48), "silu")


@cases("rotary")
def rotations(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for inverse in (False, True):
        q, k = t(2, 3, 69, 64).transpose(1, 2), t(2, 3, 3, 64)
        yield own("rotary", q, k, t(1, 3, 64), t(1, 3, 64), None, False, True, inverse)
        tables = wide(9, 10), wide(9, 10)
        yield own("rotary", t(5, 3, 20), t(5, 1, 20), *tables, t.indices(9, 5), True, False, inverse)
        yield own("rotary", t(2, 5, 3, 80), t(2, 1, 3, 80), t(1, 3, 12), t(1, 3, 12), None, False, True, inverse)
        yield own("rotary", t(5, 3, 21), t(5, 1, 21), t(9, 6), t(9, 6), t.indices(9, 5), True, False, inverse)
        q, k = t(2, 3, 5, 24)[..., 4:], t(2, 1, 3, 20).transpose(1, 2)
        yield own("rotate", q, k, t(1, 3, 10), t(1, 3, 10), "deinterleaves", False, inverse, t.dtype, False)
        yield own("rotate", q, None, wide(2, 3, 12), wide(2, 3, 12), "interleaved", True, inverse, t.dtype, True)
    yield own("rotary", t(2, 4, 3, 16), t(2, 2, 3, 16), wide(2, 3, 16), wide(2, 3, 16), None, False, True, False)
    yield own("rotary", t(2, 3, 4, 16), t(2, 3, 2, 16), t(7, 8), t(7, 8), None, False, False, False)
    yield own("rotary", t(2, 0, 4, 16), t(2, 0, 2, 16), t(7, 8), t(7, 8), None, False, False, False)
    q, k, _ = t(2, 3, 8, 16).split([4, 2, 2], 2)
    yield own("rotary_inplace", q, k, t(7, 8), t(7, 8), t.indices(7, 2, 3).int(), False)
    yield own("rotary_inplace", q, k, t(7, 3), t(7, 3), None, False)
    yield own("rotary_inplace", q, k, t(7, 8), t(7, 8), t.indices(7, 2, 3) + 7, False).but(faults=True)
    yield own("rotary", t(2, 9, 4, 16), t(2, 9, 2, 16), t(7, 8), t(7, 8), None, False, False, False)


@cases("mrope")
def multimodal_rotations(t: Tensors) -> Cases:
    for head_size, *flags in ((24, False, False, None), (32, True, False, None), (32, False, True, t.indices(3, 12))):
        q, k, _ = t(5, 7 * head_size).split([3 * head_size, 2 * head_size, 2 * head_size], 1)
        yield own("mrope", q, k, t(11, 24), t.indices(11, 3, 5), [6, 3, 3], head_size, *flags)
