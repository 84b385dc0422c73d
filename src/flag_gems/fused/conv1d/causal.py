"""The causal depthwise convolution with its activation, with causal-conv1d's names and arguments."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import backward_op, differentiable, forward_only, needs_grad
from flag_gems.fused.conv1d import reference
from flag_gems.fused.conv1d.kernels import (
    WIDEST,
    Signal,
    Sizes,
    gems_causal_conv1d,
    gems_causal_conv1d_backward,
    gems_causal_conv1d_tiled,
    gems_causal_conv1d_update,
)
from flag_gems.fused.rows import writes
from flag_gems.fused.state_pool import as_pool
from flag_gems.ops.normalization.rowwise import column_totals
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
Maybe = Tensor | None
LONGEST_STATE = 16
ACTIVATIONS = (None, "silu", "swish")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ARGUMENTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, bool silu"
_DECLARATION: dict[str, Any] = dict(
    name="causal_conv1d",
    dtypes=_DTYPES,
    opinfos=[],
    declines=f"float64, widths above {WIDEST}, and states longer than {LONGEST_STATE}",
    checks_own_dtypes=True,
)


def _checked(p: PlanBuilder, x: Spec, weight: Spec, bias: Spec | None, seq_idx: Spec | None) -> dict[str, Any]:
    """The arguments that all the kernels take."""
    valid(x.ndim == 3, "x must be (batch, channels, tokens)")
    batch, channels, length = x.shape
    valid(weight.ndim == 2 and weight.shape[0] == channels and weight.shape[1], "the weight must be (channels, width)")
    valid(not bias or bias.shape == (channels,), "the bias must have one value for each channel")
    valid(not seq_idx or seq_idx.shape == (batch, length), "seq_idx must be (batch, tokens)")
    valid(all(each.dtype in FLOATS for each in (x, weight, bias) if each), "operands must be floating point")
    supported(x.dtype in _DTYPES and weight.shape[1] <= WIDEST, "float64, or the filter is too wide")
    supported(max(length, weight.numel) < 2**30, "too many tokens or channels")
    sizes = Sizes(channels, Opaque(length))
    return dict(weight=contiguous(p, weight), bias=bias and contiguous(p, bias), sizes=sizes, WIDTH=weight.shape[1])


def _signal(x: Spec) -> Signal:
    return Signal(x, *(stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)))


def _channels_last(p: PlanBuilder, x: Spec) -> Spec:
    return x if x.strides[1] == 1 else contiguous(p, x.transpose(1, 2)).transpose(1, 2)


def _empty_channels_last(p: PlanBuilder, like: Spec) -> Spec:
    _, channels, length = like.shape
    return p.empty(like.shape, like.dtype, (max(length, 1) * max(channels, 1), 1, max(channels, 1)))


@op(f"flag_gems::causal_conv1d({_ARGUMENTS}) -> Tensor", reference=reference.causal_conv1d, **_DECLARATION)
def plan_forward(p: PlanBuilder, x: Spec, weight: Spec, bias: Spec | None, seq_idx: Spec | None, silu: bool) -> Spec:
    shared = _checked(p, x, weight, bias, seq_idx)
    (batch, channels, length), is_last = x.shape, x.strides[1] == 1
    out = _empty_channels_last(p, x) if is_last else p.empty(x.shape, x.dtype)
    if is_last:
        config = p.config("causal_conv1d", dict(TOKENS=128, CHANNELS=128, STAGES=4, num_warps=1), dtype=x.dtype)
    else:
        config = p.config("causal_conv1d_tiled", dict(TOKENS=128, CHANNELS=16, num_warps=4), dtype=x.dtype)
    p.launch(
        gems_causal_conv1d if is_last else gems_causal_conv1d_tiled,
        batch * cdiv(length, config["TOKENS"]) * cdiv(channels, config["CHANNELS"]),
        out=_signal(out), x=_signal(x), seq_idx=seq_idx and Opaque(contiguous(p, seq_idx)), SILU=silu,
        **shared, **config,
    )  # fmt: skip
    return out


@op(
    f"flag_gems::causal_conv1d_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    reference=reference.causal_conv1d_backward,
    **_DECLARATION,
)
def plan_backward(
    p: PlanBuilder, grad: Spec, x: Spec, weight: Spec, bias: Spec | None, seq_idx: Spec | None, silu: bool
) -> tuple[Spec, ...]:
    """The gradients of x, the weight and the bias. That of a missing bias is empty."""
    valid(grad.shape == x.shape, "the gradient must have the shape of x")
    shared = _checked(p, x, weight, bias, seq_idx)
    batch, channels, length = x.shape
    grad_x, grad_weight = _empty_channels_last(p, x), p.empty(weight.shape, weight.dtype)
    grad_bias = p.empty(bias.shape, bias.dtype) if bias else p.empty((0,), x.dtype)
    config = p.config("causal_conv1d_backward", dict(TOKENS=128, CHANNELS=128, STAGES=3, num_warps=1), dtype=x.dtype)
    parts = batch * cdiv(length, config["TOKENS"])
    weight_parts, bias_parts = (p.empty((parts, each.numel), torch.float32) for each in (grad_weight, grad_bias))
    p.launch(
        gems_causal_conv1d_backward, parts * cdiv(channels, config["CHANNELS"]),
        grad_x=_signal(grad_x), weight_parts=weight_parts, bias_parts=bias and bias_parts,
        grad=_signal(_channels_last(p, grad)), x=_signal(_channels_last(p, x)),
        seq_idx=seq_idx and Opaque(contiguous(p, seq_idx)), SILU=silu, **shared, **config,
    )  # fmt: skip
    for total, sums in ((grad_weight, weight_parts), (grad_bias, bias_parts)):
        p.launch(
            column_totals, cdiv(total.numel, 64),
            dweight=total, dbias=None, weight_sums=sums, bias_sums=None, parts=Opaque(parts), length=total.numel,
            PARTS=64, BLOCK=64, label="causal_conv1d",
        )  # fmt: skip
    return grad_x, grad_weight, grad_bias


@op(
    "flag_gems::causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu, "
    "Tensor? indices=None) -> Tensor",
    reference=reference.causal_conv1d_update,
    **_DECLARATION,
)
def plan_update(
    p: PlanBuilder, x: Spec, state: Spec, weight: Spec, bias: Spec | None, silu: bool, indices: Spec | None
) -> Spec:
    valid(state.ndim == 3 and state.shape[1:2] == x.shape[1:2], "the state must be (batch, channels, tokens kept)")
    valid(state.dtype in FLOATS, "the state must be floating point")
    valid(weight.ndim and state.shape[2] >= weight.shape[-1] - 1, "the state must keep at least width - 1 tokens")
    shared = _checked(p, x, weight, bias, None)
    batch, (channels, kept), out = x.shape[0], state.shape[1:], _empty_channels_last(p, x)
    pool = as_pool(indices, state, batch)
    supported(0 < kept <= LONGEST_STATE, "the state is empty or too long")
    writes(p, state)
    if x.shape[2] == 1:  # without the loop, all of a program's loads are in flight together
        shared["sizes"] = Sizes(channels, constant(1))
    window = _signal(state)
    if window.channel_stride == kept:  # as a constant, it lets one load take a channel's whole state
        window = window._replace(channel_stride=constant(kept))  # type: ignore[arg-type]
    config = p.config("causal_conv1d_update", dict(CHANNELS=256, num_warps=1), rows=batch * channels)
    p.launch(
        gems_causal_conv1d_update, batch * cdiv(channels, config["CHANNELS"]),
        out=_signal(out), state=window, x=_signal(x), SILU=silu, KEPT=kept, BLOCK=next_power_of_2(kept),
        pool=pool, **shared, **config,
    )  # fmt: skip
    return out


def _fake_channels_last(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.mT.shape).mT


def _fake(x: Tensor, *others: Any) -> Tensor:
    return _fake_channels_last(x) if x.stride(1) == 1 else x.new_empty(x.shape)


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Maybe, *others: Any) -> Any:
    grad_bias = x.new_empty(0) if bias is None else bias.new_empty(bias.shape)
    return _fake_channels_last(x), weight.new_empty(weight.shape), grad_bias


def _save(ctx: Any, result: Tensor, x: Tensor, weight: Tensor, bias: Maybe, seq_idx: Maybe, silu: bool) -> None:
    ctx.save_for_backward(x, weight, bias, seq_idx)
    ctx.silu = silu


def _backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    grads = (*_conv_backward(grad, *ctx.saved_tensors, ctx.silu), None, None)
    return tuple([each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)])


_conv = differentiable("causal_conv1d", _fake, _save, _backward)
_conv_backward = backward_op("causal_conv1d_backward", _fake_backward)
_update = forward_only("causal_conv1d_update", _fake_channels_last)


def _is_silu(activation: str | None) -> bool:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be None, 'silu' or 'swish', not {activation!r}")
    return activation is not None


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    seq_idx: Maybe = None,
    initial_states: Maybe = None,
    return_final_states: bool = False,
    final_states_out: Maybe = None,
    activation: str | None = None,
) -> Any:
    """The output, like x. With `return_final_states`, also the last `width - 1` inputs.

    Args:
        x: `(B, D, T)`. It is fastest as the transpose of a `(B, T, D)` tensor, and the output is then one too.
        weight: `(D, width)`. bias: `(D,)`.
        seq_idx: `(B, T)`, each token's sequence. A token sees only its own.
        initial_states: `(B, D, width - 1)`, the inputs before each row's first token.
    """
    kept, skipped = weight.shape[-1] - 1, 0
    if initial_states is not None:
        if initial_states.shape != (*x.shape[:2], kept):
            raise ValueError(f"initial_states must be {[*x.shape[:2], kept]}, not {[*initial_states.shape]}")
        x, skipped = torch.cat([initial_states.mT.to(x.dtype), x.mT], 1).mT, kept
        seq_idx = None if seq_idx is None else torch.cat([seq_idx[:, :1].expand(-1, kept), seq_idx], 1)
    out = _conv(x, weight, bias, seq_idx, _is_silu(activation))
    out = out[..., skipped:] if skipped else out
    if not return_final_states:
        return out
    first = max(x.shape[2] - kept, 0)
    last = (
        x[..., first:] if seq_idx is None else x[..., first:].where((seq_idx[:, first:] == seq_idx[:, -1:])[:, None], 0)
    )
    last = F.pad(last, (kept - last.shape[2], 0))
    return out, last if final_states_out is None else final_states_out.copy_(last)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Maybe = None, activation: str | None = None,
    *, conv_state_indices: Maybe = None,
) -> Tensor:  # fmt: skip
    """The output for the next token, `(B, D)`, or the next few, `(B, D, T)`.

    `conv_state` is `(B, D, L)`: the last L inputs, at least `width - 1`. It is shifted in place to take in x.
    `conv_state_indices` names each sequence's row of it.
    """
    if x.ndim == 2:
        x = x.unsqueeze(2)
        return causal_conv1d_update(x, conv_state, weight, bias, activation, conv_state_indices=conv_state_indices)[
            ..., 0
        ]
    if not needs_grad(x, conv_state, weight, bias):
        return _update(x, conv_state, weight, bias, _is_silu(activation), conv_state_indices)
    if conv_state_indices is not None:
        raise ValueError("conv_state_indices has no gradients: call it under torch.no_grad()")
    joined = torch.cat([conv_state.to(x.dtype), x], 2)
    conv_state.copy_(joined[..., x.shape[2] :])
    return _conv(joined, weight, bias, None, _is_silu(activation))[..., conv_state.shape[2] :]
