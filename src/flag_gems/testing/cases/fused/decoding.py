"""Cases for the ops of a decoding step, and for the weight-only matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.matmul.weight_only import STRIDED, dequantise_int4
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import EXPECTED_DECLINES, Cases, cases, comparison, reference

for _name in (
    "decode_norm",
    "decode_linear",
    "decode_attention",
    "decode_experts",
    "weight_int4pack_mm",
    "weight_int8pack_mm",
):
    EXPECTED_DECLINES[_name] = {STRIDED, "dtype float64"}


def int4_weight(t: Tensors, n: int, k: int, words: int, group: int) -> tuple[Tensor, Tensor]:
    """Any bits are a valid packed weight."""
    packed = torch.randint(-(2**31), 2**31, (n // 8, k // (32 * words), 32, words), device=t.device)
    return packed.int(), t(k // group, n, 2) / 64


def int8_weight(t: Tensors, n: int, k: int) -> tuple[Tensor, Tensor]:
    return torch.randint(-128, 128, (n, k), device=t.device, dtype=torch.int8), t(n) / 1024


@reference("_weight_int4pack_mm")
def int4_matmul(x: Tensor, words: Tensor, group: int, scales: Tensor) -> Tensor:
    if x.dtype not in (torch.bfloat16, torch.float64) or not x.is_contiguous():  # float64 is for the exact result
        raise RuntimeError("x must be contiguous and bfloat16")
    return x @ dequantise_int4(words, scales.bfloat16()).to(x.dtype).t()


@reference("_weight_int8pack_mm")
def int8_matmul(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    return x @ values.to(x.dtype).t() * scales


@cases("weight_int4pack_mm")
def int4_matmuls(t: Tensors) -> Cases:
    for m, n, k, words, group in (
        (1, 72, 768, 4, 128),
        (5, 24, 192, 2, 32),
        (70, 8, 256, 1, 256),
        (130, 24, 384, 4, 64),
    ):
        packed, scales = int4_weight(t, n, k, words, group)
        yield call("_weight_int4pack_mm", t(m, k), packed, group, scales)
    for m, n in () if t.on_cpu else ((1, 6144), (1, 9000), (16, 4096), (9, 9000), (300, 9000)):  # the larger tiles
        packed, scales = int4_weight(t, n, 4096, 4, 128)
        yield call("_weight_int4pack_mm", t(m, 4096), packed, 128, scales)


@cases("weight_int8pack_mm")
def int8_matmuls(t: Tensors) -> Cases:
    for m, n, k in ((1, 20, 2560), (3, 72, 576), (66, 8, 32), (130, 24, 272)):
        yield call("_weight_int8pack_mm", t(m, k), *int8_weight(t, n, k))
    for m in () if t.on_cpu else (1, 16, 300):
        yield call("_weight_int8pack_mm", t(m, 4096), *int8_weight(t, 9000, 4096))


@cases("decode_norm")
def norms(t: Tensors) -> Cases:
    yield own("decode_norm", t(3, 200), t(200), 1e-5, 0.0, None)
    yield own("decode_norm", t(2, 90)[:, :70], t(70), 1e-5, 1.0, t(2, 70))


def _linear(x: Tensor, weights: list[Tensor], **given: Any) -> AtenCall:
    defaults: dict[str, Any] = dict(
        scales=[], biases=[], norm=None, eps=1e-5, offset=0.0, activation=None, residual=None
    )
    return own("decode_linear", x, weights, *{**defaults, **given}.values())


@cases("decode_linear")
def linears(t: Tensors) -> Cases:
    for m, k in ((1, 1100), (3, 304)):
        x, sizes = t(m, k), (21, 6, 7)
        yield _linear(x, [t(n, k) / 16 for n in sizes], biases=[t(n) for n in sizes], norm=t(k), offset=1.0)
        yield _linear(x, list((t(38, k) / 16).chunk(2)), norm=t(k), activation="silu")
        yield _linear(x, [t(70, k) / 16], residual=t(m, 70))
    values, scales = zip(int8_weight(t, 9, 64), int8_weight(t, 9, 64))
    yield _linear(t(20, 64), list(values), scales=list(scales), activation="gelu_tanh")
    if t.dtype is torch.bfloat16:
        values, scales = zip(int4_weight(t, 16, 512, 4, 128), int4_weight(t, 8, 512, 4, 128))
        yield _linear(t(1, 512), list(values), scales=list(scales), norm=t(512), residual=t(1, 24))


def _attention(t: Tensors, shape: tuple[int, ...], group: int, position: int, **given: Any) -> AtenCall:
    batch, kv_heads, _, d = shape
    q, k, v = t(batch, (group + 2) * kv_heads, d).split([group * kv_heads, kv_heads, kv_heads], 1)
    defaults = dict(mask=None, window=0, scale=d**-0.5, softcap=0.0, sinks=None, cos=None, sin=None, rotated=0)
    defaults |= dict(interleaved=False, q_weight=None, k_weight=None, eps=1e-6, offset=0.0)
    cache = (t(*shape), t(*shape), torch.tensor([position], device=t.device))
    return own("decode_attention", q, k, v, *cache, *{**defaults, **given}.values())


@cases("decode_attention")
def attentions(t: Tensors) -> Cases:
    def rope(batch: int, entries: int, rotated: int) -> dict[str, Any]:
        angles = t(batch, entries)
        return dict(cos=angles.cos(), sin=angles.sin(), rotated=rotated)

    padding = torch.arange(640, device=t.device) >= torch.tensor([[0], [300]], device=t.device)
    yield _attention(t, (2, 1, 640, 16), 3, 400, mask=padding, **rope(2, 16, 16), sinks=t(3))
    yield _attention(t, (1, 2, 8, 24), 1, 0, **rope(1, 6, 12), interleaved=True)
    ring = dict(window=37, q_weight=t(32), k_weight=t(32), offset=1.0, softcap=3.0)
    yield _attention(t, (2, 2, 37, 32), 2, 100, **rope(1, 8, 16), **ring)
    yield _attention(t, (2, 1, 200, 16), 17, 150, window=140, mask=padding)


@comparison("flag_gems::decode_attention")
def _compare_attention(called: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """The weights are rounded to the operands' dtype, as in every fused attention kernel."""
    for a, b, c in zip(ours, stock, exact):
        floor = c.abs().max().item() * torch.finfo(a.dtype).eps * (0.25 if a.itemsize == 2 else 4)
        compare.assert_accurate(a, b, c, floor, tolerance=2)


@cases("decode_experts")
def experts(t: Tensors) -> Cases:
    for tokens, k, hidden, inner in ((1, 2, 32, 24), (3, 3, 21, 7)):
        weights = (t(5, 2 * inner, hidden) / 4, t(5, hidden, inner) / 4)
        routing = (t(tokens, k).softmax(1), t.indices(6, tokens, k))  # expert 5 stands for none
        yield own("decode_experts", t(tokens, hidden), *weights, *routing, "silu")
