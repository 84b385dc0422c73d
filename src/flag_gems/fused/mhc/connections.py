"""The mHC ops around a layer, and before the head. kernels.py has the formulas."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.mhc import kernels, reference
from flag_gems.fused.rows import as_rows, writes
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, HALVES
from flag_gems.runtime.planning.operands import Multiple, Number, Opaque, TensorSpec

Spec = TensorSpec

_MOST_STREAMS = 8
_MOST_SPLITS = 64
_BLOCK = 1024
_DTYPES = (*HALVES, torch.float32)
_DECLARATION: dict[str, Any] = dict(name="mhc", dtypes=_DTYPES, checks_own_dtypes=True, opinfos=[])
_OPERANDS = "Tensor streams, Tensor weight, Tensor scales, Tensor bias, float rms_eps, float pre_eps"


def _sizes_of(streams: Spec) -> tuple[int, ...]:
    valid(streams.ndim == 3 and all(streams.shape[1:]), "the residual must be (tokens, streams, hidden)")
    return streams.shape


def _check_dtypes(streams: Spec, *others: Spec) -> None:
    valid(all(each.dtype in FLOATS for each in (streams, *others)), "the operands must be floating point")
    supported(streams.dtype in _DTYPES, "dtype float64")
    supported(streams.shape[1] <= _MOST_STREAMS, "too many streams")


def _merge(
    p: PlanBuilder, out: Spec, mixes: kernels.Mixes | None, streams: Spec, weight: Spec, scales: Spec, bias: Spec,
    rms_eps: Number, pre_eps: Number,
) -> None:  # fmt: skip
    tokens, count, hidden = streams.shape
    logits = count * (2 + count) if mixes else count
    valid(weight.shape == (logits, count * hidden), "fn needs a row for each logit, as long as all the streams")
    valid(bias.shape == (logits,) and scales.shape == (3 if mixes else 1,), "hc_base or hc_scale has the wrong size")
    _check_dtypes(streams, weight, scales, bias, out)
    if not tokens:
        return
    default = dict(TOKENS=16 if tokens <= 256 else 64, BLOCK=64, num_warps=4, num_stages=3)
    config = p.config("mhc_project", default, tokens=tokens, hidden=hidden, streams=count, dtype=streams.dtype)
    tiles = cdiv(tokens, config["TOKENS"])
    wanted = min(cdiv(4 * p.hardware.sm_count, tiles * count), _MOST_SPLITS // count)
    span = cdiv(hidden, wanted * config["BLOCK"]) * config["BLOCK"]
    splits = count * cdiv(hidden, span)
    parts = p.empty((splits, tokens, logits + 1), torch.float32)
    sizes = kernels.Sizes(Opaque(tokens), hidden, Opaque(logits), Opaque(splits))
    p.launch(
        kernels.gems_mhc_project, (tiles, splits), parts=parts, streams=as_rows(streams), weight=as_rows(weight),
        sizes=sizes, span=Multiple(span, 16), STREAMS=count, LOGITS=max(next_power_of_2(logits), 16), **config,
    )  # fmt: skip
    p.launch(
        kernels.gems_mhc_pre, tokens * (cdiv(hidden, _BLOCK) + bool(mixes)), out=as_rows(out),
        streams=as_rows(streams), parts=parts, scales=Opaque(contiguous(p, scales)), bias=Opaque(contiguous(p, bias)),
        mixes=mixes, rms_eps=rms_eps.as_float(), pre_eps=pre_eps.as_float(), sizes=sizes, STREAMS=count,
        LANES=next_power_of_2(count), SPLITS=8 if splits <= 8 else _MOST_SPLITS, BLOCK=_BLOCK, num_warps=1,
    )  # fmt: skip


@op(
    f"flag_gems::mhc_pre({_OPERANDS}, float sinkhorn_eps, float post_factor, int steps) -> (Tensor, Tensor, Tensor)",
    reference=reference.mhc_pre,
    **_DECLARATION,
)
def plan_pre(
    p: PlanBuilder, streams: Spec, weight: Spec, scales: Spec, bias: Spec, rms_eps: Number, pre_eps: Number,
    sinkhorn_eps: Number, post_factor: Number, steps: int,
) -> tuple[Spec, Spec, Spec]:  # fmt: skip
    tokens, count, hidden = _sizes_of(streams)
    post, mix = p.empty((tokens, count), torch.float32), p.empty((tokens, count, count), torch.float32)
    out = p.empty((tokens, hidden), streams.dtype)
    mixes = kernels.Mixes(post, mix, sinkhorn_eps.as_float(), post_factor.as_float(), Opaque(steps))
    _merge(p, out, mixes, streams, weight, scales, bias, rms_eps, pre_eps)
    return post, mix, out


@op(f"flag_gems::mhc_head({_OPERANDS}, Tensor(a!) result) -> ()", reference=reference.mhc_head, **_DECLARATION)
def plan_head(
    p: PlanBuilder,
    streams: Spec,
    weight: Spec,
    scales: Spec,
    bias: Spec,
    rms_eps: Number,
    pre_eps: Number,
    result: Spec,
) -> None:
    valid(result.shape == _sizes_of(streams)[::2], "the output must be (tokens, hidden)")
    writes(p, result)
    _merge(p, result, None, streams, weight, scales, bias, rms_eps, pre_eps)


@op(
    "flag_gems::mhc_post(Tensor streams, Tensor x, Tensor post, Tensor mix) -> Tensor",
    reference=reference.mhc_post,
    **_DECLARATION,
)
def plan_post(p: PlanBuilder, streams: Spec, x: Spec, post: Spec, mix: Spec) -> Spec:
    tokens, count, hidden = _sizes_of(streams)
    valid(x.shape == (tokens, hidden), "the layer's output must be (tokens, hidden)")
    valid(post.shape == (tokens, count) and mix.shape == (*post.shape, count), "the mixes do not fit the residual")
    _check_dtypes(streams, x, post, mix)
    out = p.empty(streams.shape, streams.dtype)
    p.launch(
        kernels.gems_mhc_post, tokens * cdiv(hidden, _BLOCK), out=out, streams=as_rows(streams), x=as_rows(x),
        post=Opaque(as_rows(post)), mix=Opaque(as_rows(mix)), hidden=hidden, STREAMS=count, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


def _fake_pre(streams: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (tokens, count, hidden), dtype = streams.shape, torch.promote_types(streams.dtype, torch.float32)
    mixes = [streams.new_empty(shape, dtype=dtype) for shape in ((tokens, count), (tokens, count, count))]
    return *mixes, streams.new_empty((tokens, hidden))


_pre = forward_only("mhc_pre", _fake_pre)
_head = forward_only("mhc_head")
_post = forward_only("mhc_post", lambda streams, *rest: streams.new_empty(streams.shape))


def mhc_pre(
    residual: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor, rms_eps: float, hc_pre_eps: float,
    hc_sinkhorn_eps: float, hc_post_mult_value: float, sinkhorn_repeat: int, n_splits: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """From a residual (*, S, H): float32 mixes (*, S, 1) and (*, S, S) for `mhc_post`, and the layer's input (*, H).

    `fn` is (2S + S * S, S * H), `hc_base` has an entry for each of its rows, and `hc_scale` three. `n_splits` changes
    nothing: the split follows from the sizes.
    """
    *outer, count, hidden = residual.shape
    settings = (rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat)
    post, mix, x = _pre(residual.reshape(-1, count, hidden), fn, hc_scale, hc_base, *settings)
    return post.view(*outer, count, 1), mix.view(*outer, count, count), x.view(*outer, hidden)


def mhc_post(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    """The next residual, `post_layer_mix * x + comb_res_mix.mT @ residual`, from the layer's output (*, H)."""
    count, hidden = residual.shape[-2:]
    mixes = post_layer_mix.reshape(-1, count), comb_res_mix.reshape(-1, count, count)
    return _post(residual.reshape(-1, count, hidden), x.reshape(-1, x.shape[-1]), *mixes).view(residual.shape)


def hc_head_fused_kernel(
    hs_flat: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor, out: Tensor, hidden_size: int, rms_eps: float,
    hc_eps: float, hc_mult: int,
) -> Tensor:  # fmt: skip
    """Merge the streams (T, S, H) into `out`, as `mhc_pre` does for a layer. `fn` is (S, S * H), with one scale."""
    if hs_flat.shape[1:] != (hc_mult, hidden_size):
        raise ValueError(f"the residual is {list(hs_flat.shape)}, and not (tokens, {hc_mult}, {hidden_size})")
    _head(hs_flat, fn, hc_scale, hc_base, rms_eps, hc_eps, out)
    return out
