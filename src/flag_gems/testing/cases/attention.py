"""Attention: references for the aten ops, and cases that span several tiles and end inside one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.accuracy import compare
from flag_gems.harness.calls import AtenCall, call
from flag_gems.harness.tensors import Tensors
from flag_gems.ops.attention import aten_varlen
from flag_gems.ops.attention.backends import CPU_FLASH, CUDNN, DROPOUT, EFFICIENT, FLASH, MASKED_LSE, STRIDED_HEAD
from flag_gems.ops.attention.own_ops import ATTENTION, ATTENTION_BACKWARD, RAGGED_ATTENTION
from flag_gems.ops.attention.reference import Rules, attend, attention, attention_backward, gradients
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.testing import hooks
from flag_gems.testing.hooks import Cases, cases, comparison, reference

_BACKENDS = (FLASH, EFFICIENT, CUDNN, CPU_FLASH)

hooks.NONDETERMINISTIC.update((FLASH, CUDNN, aten_varlen.FORWARD))  # their unused seeds are uninitialised device memory
# Stock caches a null graph for a call that cuDNN rejects, and segfaults when the same call comes again.
hooks.NOT_SCATTERED.update((CUDNN, f"{CUDNN}_backward"))
hooks.EXPECTED_DECLINES.update(
    {f"{key[1:]}{half}": {DROPOUT, STRIDED_HEAD} for key in _BACKENDS for half in ("", "_backward")}
)
hooks.EXPECTED_DECLINES["scaled_dot_product_attention_backward"] = {"dtype float64"}


def _check_lse(lse: Tensor, q: Tensor) -> None:
    if lse.dtype is not compute_type(q.dtype):
        raise TypeError("the logsumexp has the wrong dtype")


def _gradients(operands: tuple[Any, ...], out: Tensor, lse: Tensor, rules: Rules, bias_grad: bool = False) -> Any:
    """From the saved output and logsumexp, rounding errors included, as the backward kernels compute them."""
    grad, q, k, v = operands[:4]
    _check_lse(lse, q)
    dq, dk, dv, ds = gradients(grad, q, k, v, out, lse.flatten(2)[:, :, : q.shape[2]], rules)
    return dq, dk, dv, ds.to(q.dtype) if bias_grad else None


def _rules(bias: Tensor | None, causal: bool, scale: float | None, bottom_right: bool = False) -> Rules:
    return Rules(bias, scale, window_right=0 if causal else None, bottom_right=bottom_right)


@reference(FLASH)
def _flash(q: Any, k: Any, v: Any, _: float, causal: bool, debug: bool, scale: Any) -> Any:
    out, lse = attend(q, k, v, _rules(None, causal, scale, bottom_right=True))
    if get_backend_state().driver.stock.flash_seed_is_scalar:
        seeds = [q.new_zeros((), dtype=torch.int64) for _ in range(2)]
    else:
        seeds = [q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return out, lse, None, None, q.shape[2], k.shape[2], *seeds, q.new_empty(0)


@reference(f"{FLASH}_backward")
def _flash_backward(*given: Any) -> Any:
    return _gradients(given, given[4], given[5], _rules(None, given[11], given[-1], bottom_right=True))[:3]


@reference(EFFICIENT)
def _efficient(q: Any, k: Any, v: Any, bias: Any, compute_lse: bool, _: float, causal: bool, scale: Any) -> Any:
    out, lse = attend(q, k, v, _rules(bias, causal, scale), empty_row_lse=0.0)
    if get_backend_state().driver.stock.pads_attention_lse:
        lse = F.pad(lse, (0, -q.shape[2] % 32), value=math.inf)
    return out, lse if compute_lse else lse[..., :0], torch.tensor(0), torch.tensor(0)


@reference(f"{EFFICIENT}_backward")
def _efficient_backward(*given: Any) -> Any:
    return _gradients(given, given[5], given[6], _rules(given[4], *given[-2:]), bias_grad=given[-3][3])


@reference(CUDNN)
def _cudnn(
    q: Any, k: Any, v: Any, bias: Any, compute_lse: bool, _: float, causal: bool, debug: bool, scale: Any
) -> Any:
    out, lse = attend(q, k, v, _rules(bias, causal, scale), empty_row_lse=0.0)
    seeds = (q.new_zeros((), dtype=torch.int64) for _ in range(2))
    return out, lse[..., None] if compute_lse else None, None, None, q.shape[2], k.shape[2], *seeds, None


@reference(f"{CUDNN}_backward")
def _cudnn_backward(*given: Any) -> Any:
    return _gradients(given, given[4], given[5], _rules(given[8], *given[-2:]))[:3]


@reference(CPU_FLASH)
def _cpu_flash(q: Any, k: Any, v: Any, _: float, causal: bool, mask: Any, scale: Any) -> Any:
    return attend(q, k, v, _rules(mask, causal, scale), empty_row_lse=0.0)


@reference(f"{CPU_FLASH}_backward")
def _cpu_flash_backward(*given: Any) -> Any:
    return _gradients(given, given[4], given[5], _rules(given[-2], given[-3], given[-1]))[:3]


def _packed(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


def _varlen_window(causal: bool, left: int | None, right: int | None) -> list[int | None]:
    return [None if side is None or side < 0 else side for side in (left, 0 if causal else right)]


@reference(aten_varlen.FORWARD)
def _varlen(q: Any, k: Any, v: Any, cu_q: Any, cu_k: Any, *rest: Any) -> Any:
    causal, _, scale, left, right = rest[3:8]
    options: Any = (*_varlen_window(causal, left, right), True, 0.0, None, None, True, None, None, cu_q, cu_k)
    out, lse, _ = attention(_packed(q), _packed(k), _packed(v), None, 0.0, scale, *options)
    seeds = (q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out[0].transpose(0, 1).contiguous(), lse[0], *seeds, q.new_empty(0)


@reference(aten_varlen.BACKWARD)
def _varlen_backward(*given: Any) -> Any:
    (grad, q, k, v, out), (lse, cu_q, cu_k) = map(_packed, given[:5]), given[5:8]
    _check_lse(lse, q)
    options: Any = (*_varlen_window(given[11], *given[15:17]), True, 0.0, None, None, None, None, cu_q, cu_k, None)
    grads = attention_backward(grad, q, k, v, None, out, lse[None], None, 0.0, given[14], False, False, *options)
    return tuple(each[0].transpose(0, 1) for each in grads[:3])


@comparison(aten_varlen.FORWARD, aten_varlen.BACKWARD)
@comparison(*_BACKENDS, *(f"{key}_backward" for key in _BACKENDS), ATTENTION, ATTENTION_BACKWARD, RAGGED_ATTENTION)
def _compare(called: AtenCall, ours: list[Tensor], stock: list[Tensor], exact: list[Tensor]) -> None:
    """Weights are rounded to the operands' dtype, as in every fused kernel. Integer results are unused seeds."""
    # In the wide dtypes the error is that of the scores, which grows with the operands.
    sharpness = max([4.0] + [each.abs().max().item() ** 2 / 2 for each in called.tensors[:3] if each.numel()])
    for position, (a, b, c) in enumerate(zip(ours, stock, exact)):
        if a.is_floating_point() and a.numel():
            if called.key == CUDNN and position == 1:
                b = torch.where(c.to(b.device) == 0, 0, b)  # cuDNN's logsumexp of a query that sees no key is its own
            if called.key in (EFFICIENT, CUDNN) and position == 1:
                b, c = (each.clamp(min=MASKED_LSE.lowest) for each in (b, c))
            largest = c[c.abs() < 1e30].abs().max().item() if (c.abs() < 1e30).any() else 0.0
            floor = max(largest, 1.0) * torch.finfo(a.dtype).eps * (0.125 if a.itemsize == 2 else sharpness)
            try:
                compare.assert_accurate(a, b, c, floor, tolerance=2)
            except AssertionError as failure:
                raise AssertionError(f"result {position}: {failure}") from None


def _operands(t: Tensors, batch: int, heads: tuple[int, int], queries: int, keys: int, *sizes: int) -> list[Tensor]:
    """As a model makes them: the queries a transposed view, the keys and values part of a longer cache."""
    q = t(batch, queries, heads[0], sizes[0]).transpose(1, 2)
    return [q, *(t(batch, heads[1], keys + 3, size)[:, :, :keys] for size in (sizes[0], sizes[-1]))]


def _integers(t: Tensors, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=t.device)


def _bias(t: Tensors, *shape: int, empty_row: bool = True) -> Tensor:
    """With aligned rows. The first keys of some queries are hidden, and all of one query's."""
    bias = t(*shape[:-1], shape[-1] + -shape[-1] % 16)[..., : shape[-1]]
    bias[..., ::2, : shape[-1] * 3 // 4] = -math.inf
    if empty_row and shape[-2] > 1:
        bias[..., 1, :] = -math.inf
    return bias


def _with_backward(t: Tensors, forward: AtenCall, bias_grad: bool = False) -> Iterator[AtenCall]:
    yield forward
    given = dict(zip(forward.schema.names, forward.arguments))
    out, lse, *rest = hooks.REFERENCES[forward.key](*forward.arguments)
    seeds = [each for each in rest if isinstance(each, Tensor)] + [None, None]
    backward = call(f"{forward.key}_backward")
    given |= dict(out=out, logsumexp=lse, lse=lse, philox_seed=seeds[0], philox_offset=seeds[1], mask_grad=bias_grad)
    given |= dict(max_q=out.shape[2], max_k=forward.arguments[1].shape[2], grad_input_mask=[True] * 3 + [bias_grad])
    given |= dict(causal=False, grad_lse=t.of(lse.dtype)(*lse.shape) if given.get("sinks") is not None else None)
    if forward.key == EFFICIENT:  # its backward takes the layout of the output for granted
        given["out"] = out.transpose(1, 2).contiguous().transpose(1, 2)
    yield backward.but(arguments=(t(*out.shape), *map(given.get, backward.schema.names[1:])))


def _both(key: str) -> Any:
    return cases(key[1:], f"{key[1:]}_backward")


@_both(FLASH)
def flash(t: Tensors) -> Cases:
    yield from _with_backward(t, call(FLASH, *_operands(t, 2, (2, 2), 5, 9, 16)))
    yield from _with_backward(t, call(FLASH, *_operands(t, 1, (4, 2), 150, 200, 64), 0.0, True))
    yield from _with_backward(t, call(FLASH, *_operands(t, 1, (1, 1), 200, 70, 64), 0.0, True, scale=0.2))
    yield call(FLASH, *_operands(t, 2, (8, 2), 1, 77, 64))
    yield call(FLASH, *_operands(t, 1, (4, 1), 1, 2500, 64))
    yield call(FLASH, *_operands(t, 1, (3, 1), 5, 600, 64), 0.0, True)
    if not t.on_cpu and t.dtype is torch.bfloat16:  # more work items than SMs
        yield from _with_backward(t, call(FLASH, *_operands(t, 3, (24, 8), 1100, 1100, 128), 0.0, True))
        yield from _with_backward(t, call(FLASH, *_operands(t, 3, (24, 8), 700, 1300, 64), 0.0, True))


@_both(EFFICIENT)
def efficient(t: Tensors) -> Cases:
    yield from _with_backward(t, call(EFFICIENT, *_operands(t, 2, (2, 2), 5, 9, 16), None, True))
    bias = _bias(t, 1, 2, 70, 141).expand(2, -1, -1, -1)
    yield from _with_backward(
        t, call(EFFICIENT, *_operands(t, 2, (2, 2), 70, 141, 40, 24), bias, True, 0.0, True), True
    )
    yield call(EFFICIENT, *_operands(t, 1, (1, 1), 1, 700, 64), _bias(t, 1, 1, 1, 700), False)


@_both(CUDNN)
def cudnn(t: Tensors) -> Cases:
    yield from _with_backward(t, call(CUDNN, *_operands(t, 2, (2, 2), 5, 9, 16), None, True))
    yield from _with_backward(t, call(CUDNN, *_operands(t, 1, (2, 1), 140, 200, 128), None, True, 0.0, True))
    yield from _with_backward(t, call(CUDNN, *_operands(t, 2, (1, 1), 72, 136, 64), _bias(t, 2, 1, 1, 136), True))
    yield call(CUDNN, *_operands(t, 2, (4, 1), 1, 136, 64), _bias(t, 2, 1, 1, 136), False)
    yield call(CUDNN, *_operands(t, 1, (2, 2), 40, 72, 192, 128), None, False)
    if not t.on_cpu and t.dtype is torch.bfloat16:  # more work items than SMs
        yield from _with_backward(t, call(CUDNN, *_operands(t, 5, (12, 12), 384, 600, 64), None, True))
        yield from _with_backward(t, call(CUDNN, *_operands(t, 2, (20, 20), 1000, 777, 128), None, True))


@_both(CPU_FLASH)
def cpu_flash(t: Tensors) -> Cases:
    yield from _with_backward(t, call(CPU_FLASH, *_operands(t, 2, (2, 2), 5, 9, 16)))
    if t.on_cpu:
        mask = _bias(t.of(torch.float32), 70, 90)
        yield from _with_backward(t, call(CPU_FLASH, *_operands(t, 1, (2, 1), 70, 90, 20), 0.0, True, attn_mask=mask))
        lowest = t(1, 1, 20, 70).masked_fill_(t.of(torch.bool)(20, 1), torch.finfo(t.dtype).min)
        if t.dtype is not torch.float16:
            yield call(CPU_FLASH, *_operands(t, 1, (1, 1), 20, 70, 16), attn_mask=lowest)


@cases("scaled_dot_product_attention", "scaled_dot_product_attention_backward")
def own(t: Tensors) -> Cases:
    def attention(operands: list[Tensor], mask: Any = None, scale: Any = None, after: Any = None, **rest: Any) -> Any:
        return call(ATTENTION, *operands, mask, 0.0, scale, rest.pop("before", None), after, **rest)

    yield from _with_backward(t, attention(_operands(t, 2, (2, 2), 5, 9, 16)))
    keep = t.of(torch.bool)(70, 45).index_fill_(0, t.indices(70, 2), False)
    yield from _with_backward(t, attention(_operands(t, 1, (2, 1), 70, 45, 13, 5), keep, -0.3))
    yield from _with_backward(t, attention(_operands(t, 1, (1, 1), 40, 70, 256), after=0))
    yield from _with_backward(t, attention(_operands(t, 1, (2, 2), 3, 0, 16)))
    if t.dtype is torch.bfloat16 or t.on_cpu:
        yield from _with_backward(t, attention(_operands(t, 2, (2, 1), 33, 40, 16), _bias(t, 2, 1, 40)), True)
        slopes = t.of(torch.float32)(2).abs() / 8
        window = dict(before=40, after=7, from_end=True)
        operands = _operands(t, 1, (2, 1), 150, 210, 32)
        yield from _with_backward(t, attention(operands, softcap=3.0, slopes=slopes, **window))
        yield attention(_operands(t, 3, (2, 1), 3, 90, 32), key_counts=_integers(t, [90, 0, 31]), **window)
        padding = dict(leftpad=_integers(t, [70, 0]), key_counts=_integers(t, [140, 9]))
        yield from _with_backward(t, attention(_operands(t, 2, (1, 1), 130, 140, 80), after=0, sinks=t(1), **padding))
        packing = dict(query_starts=_integers(t, [0, 9, 70]), key_starts=_integers(t, [0, 20, 90]), from_end=True)
        yield from _with_backward(t, attention(_operands(t, 1, (2, 1), 70, 90, 32), after=0, **packing))


@cases(f"aten{aten_varlen.FORWARD}", f"aten{aten_varlen.BACKWARD}")
def varlen(t: Tensors) -> Cases:
    if not get_backend_state().driver.stock.packs_varlen_lse:
        return
    q, (k, v), starts = t(150, 2, 64), t(2, 150, 1, 64), _integers(t, [0, 9, 140, 150])
    for window in (dict(), dict(window_size_left=20, window_size_right=0)):
        forward = call(aten_varlen.FORWARD, q, k, v, starts, starts, 131, 131, 0.0, False, False, **window)
        out, lse, seed, offset, _ = _varlen(*forward.arguments)
        yield forward
        saved = out, lse, starts, starts, 131, 131, 0.0, False, seed, offset
        yield call(aten_varlen.BACKWARD, t(*q.shape), q, k, v, *saved, **window)


@cases("flash_attn_varlen_func")
def ragged(t: Tensors) -> Cases:
    def attention(queries: list[int], keys: list[int], page: int, before: Any, after: Any, **rest: Any) -> AtenCall:
        starts, key_starts = (_integers(t, [0, *each]).cumsum(0, dtype=torch.int32) for each in (queries, keys))
        lengths: tuple[Any, ...] = key_starts, None, None
        shape: tuple[int, ...] = (sum(keys),)
        if page:
            shape = (len(keys) * -(-max(keys) // page), page)
            lengths = None, _integers(t, keys), torch.randperm(shape[0], device=t.device).int().view(len(keys), -1)
        q, (k, v) = t(sum(queries), 6, 40), t(2, *shape, 2, 40)
        return call(
            RAGGED_ATTENTION,
            q,
            k,
            v,
            t(*q.shape),
            starts,
            *lengths,
            max(queries),
            max(keys),
            None,
            before,
            after,
            **rest,
        )

    yield attention([70, 0, 9, 30], [150, 5, 0, 20], 0, None, 0)
    yield attention([1, 1, 1], [130, 1, 47], 16, None, 0)
    yield attention([2], [700], 24, None, None, sinks=t(6))
    yield attention([40, 3], [200, 90], 16, 50, 0, softcap=2.0, slopes=t.of(torch.float32)(2, 6).abs() / 8)
