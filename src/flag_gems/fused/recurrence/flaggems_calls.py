"""FlagGems and flash-linear-attention (FLA) each have a `chunk_gated_delta_rule`. This tells their calls apart.

    FLA:       (q, k, v, g, beta, scale, initial_state, ...)      tokens before heads
    FlagGems:  (q, k, v, beta, g, BT, initial_state, ...)         heads before tokens, unless head_first=False

Only FlagGems has `BT` and `head_first`, so a call with either is read as FlagGems', and any other as FLA's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from flag_gems.runtime.adapters.torch_private import assert_on_device

F = TypeVar("F", bound=Callable[..., Any])
_CHUNKS = (16, 32, 64, 128, 256)  # no `scale` is one of these integers
_MOST_HEADS = 32  # of a call with fewer tokens than heads that is still taken for FLA's


def _as_flaggems(
    function: Any, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, BT: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False, cu_seqlens: Tensor | None = None,
    head_first: bool = True, scale: float | None = None, **options: Any,
) -> Any:  # fmt: skip
    """`BT`, the length of a chunk, does not change the result."""
    if head_first:
        q, k, v, g, beta = (each.transpose(1, 2) for each in (q, k, v, g, beta))
    out, final = function(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **options)
    return out.transpose(1, 2) if head_first else out, final


def _refuse_if_flaggems(
    by_position: bool, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: Any = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> None:  # fmt: skip
    """A call that relies on FlagGems' defaults shows in its operands: g is not positive, nor beta negative."""
    if use_qk_l2norm_in_kernel or options.keys() - {"cu_seqlens"} or v.ndim != 4:
        return
    if initial_state is None and not options and v.shape[2] > max(v.shape[1], _MOST_HEADS):
        raise ValueError(
            f"v of shape {[*v.shape]} has more heads than tokens. Pass head_first=True if its heads come first, as in"
            " FlagGems, or else head_first=False, with g and beta by name"
        )
    if by_position and g.shape == beta.shape:
        message = "g comes before beta: for FlagGems' order pass head_first too"
        assert_on_device(~((g > 0) & (beta < 0)).any(), message)


def also_as_in_flaggems(function: F) -> F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        has_chunk = len(args) > 5 and isinstance(args[5], int) and args[5] in _CHUNKS
        if has_chunk or "BT" in kwargs or "head_first" in kwargs:
            return _as_flaggems(function, *args, **kwargs)
        _refuse_if_flaggems(len(args) > 4, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
