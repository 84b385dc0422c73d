"""The recurrence in plain PyTorch: token by token, which defines it, and in chunks, which trains in less memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.fused.state_pool import on_rows
from flag_gems.runtime.dispatch.reference import gradients, widened

Maybe = Tensor | None


def chunk_size(v: Any, g: Any) -> int:
    """Smaller where a chunk would not fit in registers: with a gate for each channel, and in float32."""
    return 16 if v.dtype.itemsize > 2 else 32 if g.ndim == 4 else 64


def slot_count(v: Any, cu_seqlens: Any, chunk: int) -> int:
    """The chunks that a call has room for. tiles.py says which is whose."""
    batch, length = v.shape[:2]
    return batch * ((length + chunk - 1) // chunk) if cu_seqlens is None else length // chunk + cu_seqlens.shape[0] - 1


def _operands(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, l2norm: bool) -> list[Tensor]:
    """Each as [batch, heads of v, tokens, dim], with q and k normalised and scaled."""
    q, k, v = map(widened, (q, k, v))
    if l2norm:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * scale, k))
    return [x.to(v.dtype).transpose(1, 2) for x in (q, k, v, g if g.ndim == 4 else g[..., None], beta[..., None])]


def _sequences(k: Tensor, v: Tensor, initial: Maybe, cu_seqlens: Maybe) -> Iterator[tuple[int, int, Tensor]]:
    """The first token, the end and the initial state of each packed sequence, or of the whole batch at once."""
    batch, heads, length, _ = v.shape
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != length or bounds != sorted(bounds):
        raise ValueError("cu_seqlens must rise from 0 to the number of tokens")
    for n, (start, end) in enumerate(itertools.pairwise(bounds)):
        given = initial if initial is None or cu_seqlens is None else initial[n : n + 1]
        yield start, end, v.new_zeros(batch, heads, k.shape[-1], v.shape[-1]) if given is None else given.to(v.dtype)


def _by_token(parts: list[Tensor], like: Tensor) -> Tensor:
    """[batch, heads, tokens, V] pieces as one tensor like v."""
    return torch.cat(parts, 2).transpose(1, 2).to(like.dtype).contiguous() if parts else like * 0


def stepwise(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Maybe, cu_seqlens: Maybe,
    scale: float, l2norm: bool, delta: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    operands = _operands(q, k, v, g, beta, scale, l2norm)
    outs, finals = [], []
    for start, end, state in _sequences(operands[1], operands[2], initial, cu_seqlens):
        for query, key, value, gate, strength in list(zip(*(x.split(1, 2) for x in operands)))[start:end]:
            state = state * gate.mT.exp()
            state = state + (strength * key).mT * (value - key @ state if delta else value)
            outs.append(query @ state)
        finals.append(state)
    return _by_token(outs, v), torch.cat(finals)


def _pair_products(x: Tensor, y: Tensor, decay: Tensor) -> Tensor:
    """sum_c x[i, c] * y[j, c] * decay[i, j, c]."""
    return x @ y.mT * decay[..., 0] if decay.shape[-1] == 1 else (x[..., None, :] * y[..., None, :, :] * decay).sum(-1)


def _one_chunk(delta: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
    """The output, the values written, and the next state."""
    log_decay = g.clamp(min=-750.0 if g.dtype is torch.float64 else -110.0).cumsum(2)  # exp() of either is 0
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)[..., None]
    decay = (log_decay[..., None, :] - log_decay[..., None, :, :]).masked_fill(future, -torch.inf).exp()
    if delta:
        lower, residual = _pair_products(k, beta * k, decay).tril(-1), v - (k * log_decay.exp()) @ state
        v = torch.linalg.solve_triangular(lower, residual, upper=False, unitriangular=True)
    out = (q * log_decay.exp()) @ state + _pair_products(q, beta * k, decay) @ v
    return out, v, state * log_decay[:, :, -1:].mT.exp() + (beta * k * decay[:, :, -1]).mT @ v


def chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Maybe, cu_seqlens: Maybe,
    scale: float, l2norm: bool, delta: bool, saves: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output and the final state. Then, if `saves` is a chunk size, what the backward kernels need: the transposed
    state before each chunk and, with the delta rule, each token's v less the state's prediction of it."""
    operands, chunk = _operands(q, k, v, g, beta, scale, l2norm), saves or 64
    outs, errors, states, finals = [], [], [], []
    for start, end, state in _sequences(operands[1], operands[2], initial, cu_seqlens):
        slots = -(end // -chunk) if cu_seqlens is None else end // chunk - start // chunk + 1
        for first in range(start, start + slots * chunk, chunk):
            states += [state.mT.to(v.dtype)] if saves else []
            if first < end:
                tokens = [x[:, :, first : min(first + chunk, end)] for x in operands]
                out, error, state = _one_chunk(delta, state, *tokens)
                outs.append(out)
                errors.append(error)
        finals.append(state)
    kept = torch.stack(states, 1).flatten(0, 1) if states else v.new_empty(0, v.shape[2], v.shape[3], k.shape[3])
    return _by_token(outs, v), torch.cat(finals), kept, _by_token(errors, v) if saves and delta else v.new_empty(0)


def chunked_backward(
    grad_out: Tensor, grad_final: Maybe, states: Tensor, errors: Tensor,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Maybe, cu_seqlens: Maybe,
    scale: float, l2norm: bool, delta: bool, saves: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
        start = None if initial is None else state
        out, final, _, _ = chunked(q, k, v, g, beta, start, cu_seqlens, scale, l2norm, delta, 0)
        return out if grad_final is None else torch.cat([out.flatten(), final.flatten()])

    inputs = [q, k, v, g, beta, v.new_empty(0) if initial is None else initial]
    grad = grad_out if grad_final is None else torch.cat([widened(grad_out).flatten(), grad_final.flatten()])
    return tuple(each.to(like.dtype) for each, like in zip(gradients(forward, inputs, grad), inputs))


def activated_gate(g: Tensor, A_log: Tensor, dt_bias: Maybe, lower_bound: float | None = None) -> Tensor:
    """The log decay of a raw gate: as Mamba-2 parametrises it, or else between `lower_bound` and 0."""
    g = widened(g) if dt_bias is None else widened(g) + dt_bias.reshape(g.shape[2:])
    rate = widened(A_log).exp().reshape(-1, *[1] * (g.ndim - 3))
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)


def stepwise_into(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Maybe, cu_seqlens: Maybe,
    scale: float, l2norm: bool, A_log: Maybe, dt_bias: Maybe, sigmoid_beta: bool, final: Tensor,
    indices: Maybe = None,
) -> Tensor:  # fmt: skip
    g = g if A_log is None else activated_gate(g, A_log, dt_bias)
    beta = widened(beta).sigmoid() if sigmoid_beta else beta

    def update(states: Tensor) -> Tensor:
        out, last = stepwise(q, k, v, g, beta, initial if indices is None else states, cu_seqlens, scale, l2norm)
        states.copy_(last)
        return out

    return update(final) if indices is None else on_rows(update, final, indices)


def selective_state_update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Maybe, z: Maybe, dt_bias: Maybe,
    dt_softplus: bool, indices: Maybe = None,
) -> Tensor:  # fmt: skip
    if indices is not None:
        return on_rows(
            lambda rows: selective_state_update(rows, x, dt, A, B, C, D, z, dt_bias, dt_softplus), state, indices
        )
    dt = widened(dt) if dt_bias is None else widened(dt) + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    B, C = (widened(each).repeat_interleave(x.shape[1] // each.shape[1], 1)[:, :, None] for each in (B, C))
    updated = state.clone() * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    state.copy_(updated)
    out = (updated * C).sum(-1) if D is None else (updated * C).sum(-1) + D * widened(x)
    return (out if z is None else out * F.silu(widened(z))).to(x.dtype).contiguous()
