"""Linear attention and state spaces: the gated delta rule, KDA, Mamba-2, and the causal convolution before them.

transformers has each as a function that FLA, mamba-ssm or causal-conv1d may stand in for. Ours stand in for the same
functions, so the module's own `forward`, with its projections and its cache, always runs.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.fused.conv1d.causal import ACTIVATIONS, causal_conv1d_fn, causal_conv1d_update
from flag_gems.fused.recurrence.delta_rule import chunk_in_fla_order, fused_recurrent_gated_delta_rule
from flag_gems.fused.recurrence.mamba2 import mamba_chunk_scan_combined, selective_state_update
from flag_gems.models import patching
from flag_gems.models.functions import can_edit, edited, globals_of, with_globals
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.origins import is_stock

Function = Callable[..., Any]
Maybe = Tensor | None


def _sequence_ids(shape: Sequence[int], seq_idx: Maybe, cu_seqlens: Maybe) -> Maybe:
    """Each token's sequence, if a collator has packed several into a row."""
    batch, length = shape
    if seq_idx is not None and seq_idx.shape == (batch, length):
        return seq_idx
    if cu_seqlens is None or batch != 1 or length == 1:
        return None
    tokens = torch.arange(length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:-1], tokens, right=True, out_int32=True)[None]


# These take transformers' arguments, and return NotImplemented for a call that is not theirs.


def _convolve(
    hidden_states: Tensor, weight: Tensor, bias: Maybe = None, activation: str | None = None,
    seq_idx: Maybe = None, cu_seq_lens_q: Maybe = None,
) -> Any:  # fmt: skip
    if activation not in ACTIVATIONS:
        return NotImplemented
    seq_idx = _sequence_ids(hidden_states.shape[::2], seq_idx, cu_seq_lens_q)
    return causal_conv1d_fn(hidden_states, weight, bias, seq_idx, activation=activation)


def _convolve_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Maybe = None, activation: str | None = None
) -> Any:
    if activation not in ACTIVATIONS or conv_state.shape[-1] < weight.shape[-1] - 1:
        return NotImplemented
    return causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Maybe = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    seq_idx: Maybe = None, cu_seqlens: Maybe = None, cu_seq_lens_q: Maybe = None,
) -> Any:  # fmt: skip
    """The cache has a state for each row, so a packed sequence starts with a closed gate, not with its own state."""
    seq_idx = _sequence_ids(value.shape[:2], seq_idx, cu_seq_lens_q if cu_seqlens is None else cu_seqlens)
    if seq_idx is not None:
        starts = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
        g = g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -math.inf)
    out, state = chunk_in_fla_order(
        query, key, value, g, beta, None, initial_state, output_final_state, use_qk_l2norm_in_kernel
    )
    return out.to(query.dtype), state


def _delta_rule_step(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    initial_state: Maybe = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
) -> Any:  # fmt: skip
    out, state = fused_recurrent_gated_delta_rule(
        query, key, value, g, beta=beta, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )  # fmt: skip
    return out.to(query.dtype), state


def _scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Maybe = None,
    dt_bias: Maybe = None, initial_states: Maybe = None, dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf), return_final_states: bool = False,
    seq_idx: Maybe = None, cu_seq_lens_q: Maybe = None,
) -> Any:  # fmt: skip
    seq_idx = _sequence_ids(hidden_states.shape[:2], seq_idx, cu_seq_lens_q)
    return mamba_chunk_scan_combined(
        hidden_states, dt, A, B, C, chunk_size, D, None, dt_bias, initial_states, seq_idx, None, dt_softplus, dt_limit,
        return_final_states,
    )  # fmt: skip


def _scan_step(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Maybe = None,
    dt_bias: Maybe = None, dt_softplus: bool = False, z: Maybe = None,
) -> Tensor:  # fmt: skip
    return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def _whole_mixer(zxbcdt: Tensor) -> Any:
    """None makes the module go on to the functions above. So would the original without mamba-ssm, but it warns
    that they are slow, and refuses packed sequences."""
    return NotImplemented if "mamba_ssm" in sys.modules else None


_OURS: dict[str, Function] = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": _convolve_step,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule_step,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule_step,
    "mamba2_split_conv1d_scan_combined": _whole_mixer,
    "mamba2_chunk_scan": _scan,
    "mamba2_selective_state_update": _scan_step,
}


def _plain(value: Any) -> Any:
    """The `kernels` package, where it is installed, wraps transformers' functions in modules."""
    is_wrapper = isinstance(value, nn.Module) and type(value).forward.__module__.startswith("kernels.")
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value) if is_wrapper else value


def _named_parameters(function: Any) -> dict[str, Any]:
    """With their defaults."""
    parameters = inspect.signature(_plain(function)).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}


def _stand_in(name: str, original: Function) -> Function:
    """`original` runs for other tensors, and where a parameter that only it has, such as a dilation, is in use."""
    ours, declared = _OURS[name], _named_parameters(original)
    known, positional = tuple(_named_parameters(ours)), tuple(declared)
    others = {key: default for key, default in declared.items() if key not in known and ours is not _whole_mixer}

    def call(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(positional, args)), **kwargs}
        taken = {key: given[key] for key in known if key in given}
        fits = len(args) <= len(positional) and all(given.get(key, value) is value for key, value in others.items())
        fits = fits and all(patching.is_ours(each) for each in taken.values() if isinstance(each, Tensor))
        result = ours(**taken) if fits else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


def _through(helper: Function) -> Function:
    """A copy of a function of transformers that calls some of `_OURS` on a module's behalf."""
    makers = {name: swap.make for name, swap in _swaps(globals_of(_plain(helper))).items()}
    return edited(_plain(helper), functools.partial(with_globals, makers=makers))


_SWAPS = {name: patching.Swap(functools.partial(_stand_in, name)) for name in _OURS}


def _swaps(names: dict[str, Any]) -> dict[str, patching.Swap]:
    swaps = {}
    for name, value in zip(names, map(_plain, names.values())):
        if not (inspect.isfunction(value) and is_stock(value)):
            continue
        if name in _OURS:
            swaps[name] = _SWAPS[name]
        elif can_edit(value) and _OURS.keys() & globals_of(value):
            swaps[name] = patching.Swap(_through)
    return swaps


def in_torch(function: Any) -> Function:
    """A copy of transformers' `function` that runs the torch form of each of `_OURS`, whatever is installed."""
    names = _swaps(globals_of(_plain(function)))
    makers = {name: (lambda each: inspect.unwrap(_plain(each))) if name in _OURS else in_torch for name in names}
    return edited(_plain(function), functools.partial(with_globals, makers=makers))


class LinearAttentionKernel(ModuleKernel):
    type = KernelType.LINEAR_ATTENTION

    @classmethod
    def examine(cls, module: nn.Module) -> patching.Patch | str | None:
        names = patching.globals_used(module)
        if swaps := _swaps(names):
            return dict(swaps)
        return "its recurrence or convolution is not that of transformers" if _OURS.keys() & names else None
