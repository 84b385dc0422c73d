"""The fused norms, gated activations and rotary embeddings: each in plain PyTorch, and its cases."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.runtime.dtypes import compute_type
from flag_gems.testing.calls import AtenCall, call
from flag_gems.testing.hooks import Cases, cases, reference
from flag_gems.testing.tensors import Tensors


def own(name: str, *args: Any) -> AtenCall:
    return call(f"flag_gems::{name}", *args)


def widened(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError("fused ops take floats")
    return x.to(compute_type(x.dtype))


def gradients(fn: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    """Of `fn`, in float32 or float64."""
    with torch.enable_grad():
        leaves = [widened(each).detach().requires_grad_() for each in inputs]
        result = fn(*leaves)
        return list(torch.autograd.grad(result, leaves, grad.to(result.dtype).expand_as(result)))


@reference("flag_gems::sum_and_norm")
def sum_and_norm(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, style: str) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    y, dtype = widened(total), total.dtype
    if style == "layer":
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if style == "llama" and weight is not None:
        y, dtype = y.to(dtype).to(y.dtype), torch.promote_types(dtype, weight.dtype)
    if weight is not None:
        y = y * (widened(weight) + (style == "gemma"))
    return (y if bias is None else y + bias).to(dtype), total


@reference("flag_gems::norm")
def norm(*args: Any) -> Tensor:
    return sum_and_norm(*args)[0]


@reference("flag_gems::norm_into")
def norm_into(x: Tensor, weight: Any, eps: float, style: str, result: Tensor) -> None:
    result.copy_(norm(x, None, weight, None, eps, style))


@reference("flag_gems::add_rms_norm_inplace")
def norm_in_place(x: Tensor, residual: Tensor, weight: Any, eps: float) -> None:
    for target, result in zip((x, residual), sum_and_norm(x, residual, weight, None, eps, "rms")):
        target.copy_(result)


@reference("flag_gems::norm_backward")
def norm_backward(grad: Tensor, bypass: Any, x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any) -> Any:
    total = x if residual is None else x + residual
    stand_ins = [total.new_ones(x.shape[-1]) if each is None else each for each in (weight, bias)]
    grad_x, *others = gradients(lambda x, w, b: norm(x, None, w, b, *options), [total, *stand_ins], grad)
    others = [
        total.new_empty(0) if each is None else other.to(each.dtype) for each, other in zip((weight, bias), others)
    ]
    return (grad_x if bypass is None else grad_x + bypass).to(total.dtype), *others


@cases("fused_norm")
def norms(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for x, residual, weight, bias, style in (
        (t(2, 3, 40), None, t(40), None, "llama"),
        (t(70, 1000), t(70, 1000), t(1000), None, "gemma"),
        (t(5, 3, 77).transpose(0, 1), t(3, 5, 80)[..., 3:], t(77), t(77), "layer"),
        (t(9, 64), wide(9, 64), wide(64), None, "llama"),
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


ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@reference("flag_gems::gated")
def gated(gate: Tensor, up: Tensor, activation: str, limit: float | None = None) -> Tensor:
    x, y = widened(gate), widened(up)
    if limit is not None:
        x, y = x.clamp(max=limit), y.clamp(-limit, limit)
    return (ACTIVATIONS[activation](x) * y).to(torch.promote_types(gate.dtype, up.dtype))


@reference("flag_gems::gated_into")
def gated_into(gate: Tensor, up: Tensor, activation: str, limit: float | None, result: Tensor) -> None:
    result.copy_(gated(gate, up, activation, limit))


@reference("flag_gems::gated_backward")
def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str, limit: Any, recompute: bool) -> Any:
    product = gated(gate, up, activation, limit)
    grads = gradients(lambda x, y: gated(x, y, activation, limit), [*torch.broadcast_tensors(gate, up)], grad)
    return *(each.to(product.dtype) for each in grads), product if recompute else product.new_empty(0)


@reference("flag_gems::packed_gated")
def packed_gated(x: Tensor, activation: str) -> Tensor:
    gate, up = x.unflatten(-1, (2, -1)).unbind(-2)
    return gated(gate, up, activation)


@reference("flag_gems::packed_gated_backward")
def packed_gated_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return gradients(lambda x: packed_gated(x, activation), [x], grad)[0].to(x.dtype)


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


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is (..., heads, D), and the tables (..., D or D / 2)."""
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (each.repeat_interleave(2, -1) if interleaved else each.tile(2) for each in (cos, sin))
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.stack((-second, first), -1).flatten(-2) if interleaved else torch.cat((-second, first), -1)
    return widened(x) * cos.unsqueeze(-2) + widened(turned) * sin.unsqueeze(-2)


@reference("flag_gems::rotary")
def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any, interleaved: bool, *flags: bool) -> Any:
    heads_first, inverse = flags

    def forward(x: Tensor) -> Tensor:
        x = x.transpose(1, 2) if heads_first else x
        rows = slice(x.shape[-3]) if positions is None else positions
        result = rotated(x, cos[..., rows, :], sin[..., rows, :], interleaved)
        return result.transpose(1, 2) if heads_first else result

    if inverse:
        return tuple(gradients(forward, [x], x)[0].to(x.dtype) for x in (q, k))
    return tuple(forward(x).to(torch.promote_types(x.dtype, cos.dtype) if heads_first else x.dtype) for x in (q, k))


@reference("flag_gems::rotary_inplace")
def rotary_in_place(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any, interleaved: bool) -> None:
    for target, result in zip((q, k), rotary(q, k, cos, sin, positions, interleaved, False, False)):
        target.copy_(result)


@cases("rotary")
def rotations(t: Tensors) -> Cases:
    wide = t.of(compute_type(t.dtype))
    for inverse in (False, True):
        q, k = t(2, 3, 69, 64).transpose(1, 2), t(2, 3, 3, 64)
        yield own("rotary", q, k, t(1, 3, 64), t(1, 3, 64), None, False, True, inverse)
        tables = wide(9, 10), wide(9, 10)
        yield own("rotary", t(5, 3, 20), t(5, 1, 20), *tables, t.indices(9, 5), True, False, inverse)
    yield own("rotary", t(2, 4, 3, 16), t(2, 2, 3, 16), wide(2, 3, 16), wide(2, 3, 16), None, False, True, False)
    yield own("rotary", t(2, 3, 4, 16), t(2, 3, 2, 16), t(7, 8), t(7, 8), None, False, False, False)
    yield own("rotary", t(2, 0, 4, 16), t(2, 0, 2, 16), t(7, 8), t(7, 8), None, False, False, False)
    q, k, _ = t(2, 3, 8, 16).split([4, 2, 2], 2)
    yield own("rotary_inplace", q, k, t(7, 8), t(7, 8), t.indices(7, 2, 3).int(), False)
    yield own("rotary_inplace", q, k, t(7, 8), t(7, 8), t.indices(7, 2, 3) + 7, False).but(faults=True)
    yield own("rotary", t(2, 9, 4, 16), t(2, 9, 2, 16), t(7, 8), t(7, 8), None, False, False, False)


@reference("flag_gems::mrope")
def mrope(q: Tensor, k: Tensor, table: Tensor, positions: Tensor, sections: Any, head_size: int, *rest: Any) -> None:
    alternates, interleaved, axis_map = rest
    half = table.shape[1] // 2
    axes = [axis for axis, length in enumerate(sections) for _ in range(length)]
    if alternates:
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(half)]
    rows, pairs = positions[axes if axis_map is None else axis_map].t(), torch.arange(half, device=q.device)
    for x in (q, k):
        part = x.unflatten(1, (-1, head_size))[..., : 2 * half]
        part.copy_(rotated(part, table[rows, pairs], table[rows, half + pairs], interleaved))


@cases("mrope")
def multimodal_rotations(t: Tensors) -> Cases:
    for head_size, *flags in ((24, False, False, None), (32, True, False, None), (32, False, True, t.indices(3, 12))):
        q, k, _ = t(5, 7 * head_size).split([3 * head_size, 2 * head_size, 2 * head_size], 1)
        yield own("mrope", q, k, t(11, 24), t.indices(11, 3, 5), [6, 3, 3], head_size, *flags)
