"""The gated delta rule and KDA, with flash-linear-attention's names and arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.binding import autocast, needs_grad
from flag_gems.fused.recurrence.chunked import chunked_recurrence
from flag_gems.fused.recurrence.flaggems_calls import also_as_in_flaggems
from flag_gems.fused.recurrence.reference import activated_gate
from flag_gems.fused.recurrence.stepwise import stepwise_recurrence
from flag_gems.runtime.dispatch.reference import widened
from flag_gems.runtime.planning.dtypes import compute_type

Maybe = Tensor | None


def in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    if q.dtype is k.dtype is v.dtype:
        return q, k, v
    q, k, v = autocast(q, k, v)
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _gate_parameters(use_gate_in_kernel: bool, A_log: Maybe, dt_bias: Maybe) -> tuple[Maybe, Maybe]:
    if use_gate_in_kernel and A_log is None:
        raise ValueError("use_gate_in_kernel needs A_log")
    return (A_log, dt_bias) if use_gate_in_kernel else (None, None)


@also_as_in_flaggems
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Maybe = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Maybe = None,
    cu_seqlens_cpu: Maybe = None,
    use_gate_in_kernel: bool = False,
    A_log: Maybe = None,
    dt_bias: Maybe = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    safe_gate: bool = False,
    disable_recompute: bool = False,
) -> tuple[Tensor, Maybe]:
    """The output, `(B, T, HV, V)`, and the final state in float32, or None.

    Args:
        q, k: `(B, T, H, K)`. HV is a multiple of H.
        v: `(B, T, HV, V)`.
        g: the log of the decay: `(B, T, HV)`, or `(B, T, HV, K)` for KDA.
        beta: `(B, T, HV)`.
        scale: of q. Defaults to `K ** -0.5`.
        initial_state: `(sequences, HV, K, V)`. With `state_v_first`, both states end in `V, K`.
        cu_seqlens: the bounds of the sequences that are packed in a batch of 1. `cu_seqlens_cpu` is never needed.
        use_gate_in_kernel: the log decay is `-exp(A_log) * softplus(g + dt_bias)`.
            With `lower_bound` it is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        use_beta_sigmoid_in_kernel: beta is a logit. With `allow_neg_eigval`, its sigmoid is doubled.
        safe_gate, disable_recompute: ignored. They choose among FLA's kernels, for the same result.

    A call with `BT` or `head_first` has FlagGems' arguments instead: `q, k, v, beta, g, BT`, with the heads before the
    tokens unless `head_first=False`.
    """
    A_log, dt_bias = _gate_parameters(use_gate_in_kernel, A_log, dt_bias)
    g = g if A_log is None else activated_gate(g, A_log, dt_bias, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = 2 * widened(beta).sigmoid() if allow_neg_eigval else widened(beta).sigmoid()
    initial = initial_state.mT if state_v_first and initial_state is not None else initial_state
    scale = k.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = in_one_dtype(q, k, v)
    out, final = chunked_recurrence(q, k, v, g, beta, initial, cu_seqlens, scale, use_qk_l2norm_in_kernel, True)
    return out, None if not output_final_state else final.mT.contiguous() if state_v_first else final


chunk_in_fla_order = chunk_gated_delta_rule.__wrapped__  # type: ignore[attr-defined]


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Maybe = None,
    *,
    beta: Maybe = None,
    scale: float | None = None,
    initial_state: Maybe = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Maybe = None,
    use_gate_in_kernel: bool = False,
    A_log: Maybe = None,
    dt_bias: Maybe = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    inplace_final_state: bool = False,
    ssm_state_indices: Maybe = None,
) -> tuple[Tensor, Maybe]:
    """As `chunk_gated_delta_rule`, token by token in one launch: for decoding. `g` defaults to 0 and `beta` to 1.

    With `inplace_final_state`, the final state is written over `initial_state`, and `ssm_state_indices` may name each
    sequence's row of it. A call that needs gradients runs in chunks.
    """
    if q.ndim != 4 or v.ndim != 4:
        raise ValueError(f"q and v must be (batch, tokens, heads, dim), not {[*q.shape]} and {[*v.shape]}")
    if inplace_final_state and initial_state is None:
        raise ValueError("inplace_final_state needs an initial_state to write to")
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    A_log, dt_bias = _gate_parameters(use_gate_in_kernel, A_log, dt_bias)
    if A_log is not None and lower_bound is not None:
        g, A_log, dt_bias, use_gate_in_kernel = activated_gate(g, A_log, dt_bias, lower_bound), None, None, False
    if use_beta_sigmoid_in_kernel and allow_neg_eigval:
        beta, use_beta_sigmoid_in_kernel = 2 * widened(beta).sigmoid(), False
    state: Any = initial_state
    is_training = needs_grad(q, k, v, g, beta, state, A_log, dt_bias)
    if ssm_state_indices is not None and (is_training or not inplace_final_state):
        raise ValueError("ssm_state_indices needs inplace_final_state=True, and has no gradients")
    if is_training:
        out, final = chunk_in_fla_order(
            q, k, v, g, beta, scale, state.clone() if inplace_final_state else state, True, use_qk_l2norm_in_kernel,
            cu_seqlens=cu_seqlens, use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias,
            use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, state_v_first=state_v_first,
        )  # fmt: skip
        return out, state.copy_(final) if inplace_final_state else final if output_final_state else None
    q, k, v = in_one_dtype(q, k, v)
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
    dims = (v.shape[3], k.shape[3]) if state_v_first else (k.shape[3], v.shape[3])
    result = state if inplace_final_state else v.new_empty(sequences, v.shape[2], *dims, dtype=compute_type(v.dtype))
    out = stepwise_recurrence(
        q, k, v, g, beta, state.mT if state_v_first and state is not None else state, cu_seqlens,
        k.shape[3] ** -0.5 if scale is None else scale, use_qk_l2norm_in_kernel, A_log, dt_bias,
        use_beta_sigmoid_in_kernel, result.mT if state_v_first else result, ssm_state_indices,
    )  # fmt: skip
    return out, result if output_final_state or inplace_final_state else None


def _check_channel_gate(g: Tensor) -> None:
    if g.ndim != 4:
        raise ValueError(f"KDA's g must be (batch, tokens, heads, dim of k), not {[*g.shape]}")


def chunk_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Kimi Delta Attention: `chunk_gated_delta_rule` with a gate for each channel of k."""
    _check_channel_gate(g)
    return chunk_in_fla_order(q, k, v, g, beta, *args, **kwargs)


def fused_recurrent_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **kwargs: Any) -> Any:
    """Kimi Delta Attention: `fused_recurrent_gated_delta_rule` with a gate for each channel of k."""
    _check_channel_gate(g)
    return fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, **kwargs)
