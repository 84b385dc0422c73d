"""Describes transformers' attention masks by a window and lengths, so that no (queries, keys) matrix is built.

transformers composes a mask from functions such as `causal_mask_function`, and hands the result to its mask interface.
Ours takes that composition apart. The model gets a `Mask`, which becomes stock's tensor if other code uses it.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.models.attention.deferred import Deferred
from flag_gems.models.functions import can_edit, edited, with_globals
from flag_gems.models.patching import is_ours
from flag_gems.runtime.adapters.torch_private import is_compiled

HOME = "transformers.masking_utils"
INTERFACE = "ALL_MASK_ATTENTION_FUNCTIONS"
_FEW_QUERIES = 16  # up to this many, stock's mask is small, and the decoding kernel reads it
_maker: ContextVar[nn.Module | None] = ContextVar("the module that is making masks", default=None)


@dataclass
class Pattern:
    """Query i sees the keys from i - left to i + right that are no padding, within its own packed sequence."""

    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None  # (batch, tokens), which never fall
    needs_sequence_ids: bool = False  # the window counts position ids, which step by one only within a sequence
    lengths: dict[str, Any] = field(default_factory=dict)  # keywords of `attend`
    has_empty_rows: bool = False  # some query may see no key

    def narrow(self, left: int | None, right: int | None) -> None:
        pairs = (self.left, left), (self.right, right)
        self.left, self.right = (min((side for side in pair if side is not None), default=None) for pair in pairs)

    def add(self, function: Any) -> bool:
        """Intersect with a mask function. False if it is none that we know."""
        if getattr(function, "__module__", None) != HOME or not inspect.isfunction(function):
            return False
        held = dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in function.__closure__ or ())))
        match function.__qualname__.partition(".")[0], held:
            case "and_masks", {"mask_functions": functions}:
                return all(map(self.add, functions))
            case "remap_positions_for_packed_sequence", {"mask_function": inner}:
                self.needs_sequence_ids = True
                return self.add(inner)
            case "causal_mask_function", _:
                self.narrow(None, 0)
            case "sliding_window_overlay", {"sliding_window": int(size)}:
                self.narrow(size - 1, None)
            case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)}:
                self.narrow(size, size)
            case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if self.sequence_ids is None:
                self.sequence_ids = ids
            case name, _:
                return name == "bidirectional_mask_function"
        return True


class Mask(Deferred):
    pattern: Pattern


class _NeedsMask(Exception):
    pass


def _refuse(*indices: Tensor) -> Tensor:
    raise _NeedsMask


def _is_omitted(stock: Callable[..., Any], given: dict[str, Any]) -> bool:
    """Whether stock gives None, for a mask that `is_causal` can express. It decides before it calls the function."""
    try:
        return stock(**given | dict(mask_function=_refuse)) is None
    except _NeedsMask:
        return False


def _cumulative_lengths(ids: Tensor) -> Tensor:
    """Of the sequences of all batch entries, laid end to end."""
    is_first = torch.diff(ids, prepend=ids[:, :1] - 1).flatten() != 0
    return F.pad(is_first, (0, 1), value=True).nonzero().flatten().int()


def _add_padding(pattern: Pattern, kept: Tensor, queries: int, may_wait: bool) -> None:
    """Where each row's keys start and end. If some row has padding between its keys, the mask's one row instead."""
    pattern.lengths, pattern.has_empty_rows = dict(mask=kept[:, None, None, :]), True
    if may_wait:
        seen = kept.cumsum(1, dtype=torch.int32)
        first, count = (seen == 0).sum(1, dtype=torch.int32), seen[:, -1]
        has_holes = ((seen > 0) & (seen < count[:, None]) & ~kept).any(1)
        end = first + count
        holes, firsts, ends = torch.stack([has_holes.int(), first, end]).tolist()
        if not any(holes):
            pattern.lengths = dict(leftpad_k=first, seqused_k=end)
            starts_late = max(firsts) > min(kept.shape[1] - 1, math.inf if pattern.right is None else pattern.right)
            pattern.has_empty_rows = starts_late or (pattern.left is not None and queries - pattern.left > min(ends))


def _describe(given: dict[str, Any]) -> Pattern | None:
    home, pattern = sys.modules[HOME], Pattern()
    batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    q_offset, k_offset = given.get("q_offset", 0), given.get("kv_offset", 0)
    if not pattern.add(given["mask_function"]) or (pattern.needs_sequence_ids and pattern.sequence_ids is None):
        return None
    shift = q_offset - k_offset
    pattern.left = None if pattern.left is None or pattern.left - shift >= queries else pattern.left - shift
    pattern.right = None if pattern.right is None else pattern.right + shift
    padding = home.prepare_padding_mask(given.get("attention_mask"), keys, k_offset)
    if (ids := pattern.sequence_ids) is not None:
        if padding is not None or q_offset or k_offset or not ids.shape == (batch, queries) == (batch, keys):
            return None
        if home.is_tracing(ids) or not is_ours(ids):
            return None
        pattern.lengths = dict(cu_seqlens=(_cumulative_lengths(ids),) * 2, bottom_right=True)
    elif padding is not None:
        if not is_ours(padding) or padding.dtype is not torch.bool or padding.ndim != 2 or len(padding) != batch:
            return None
        _add_padding(pattern, padding[:, k_offset : k_offset + keys], queries, not home.is_tracing(padding))
    return pattern


def _make_mask(stock: Callable[..., Any], **given: Any) -> Tensor | None:
    sizes = [given.get(name, 0) for name in ("q_length", "kv_length", "q_offset", "kv_offset")]
    if any(type(each) is not int for each in sizes) or sizes[0] <= _FEW_QUERIES or not sizes[1]:
        return stock(**given)
    if _is_omitted(stock, given):
        return None
    maker = _maker.get()
    # A compiled layer takes the mask as an input of its graph, so it needs the real one.
    if maker is None or any(map(is_compiled, maker.modules())) or (pattern := _describe(given)) is None:
        return stock(**given)
    dtype = torch.bool if stock.__name__ == "sdpa_mask" else given["dtype"]
    mask = Mask.of(functools.partial(stock, **given), (given["batch_size"], 1, *sizes[:2]), dtype, given["device"])
    mask.pattern = pattern
    return mask


class _MaskInterface:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        stock = self._original[name]
        home = sys.modules[HOME]
        return functools.partial(_make_mask, stock) if stock in (home.sdpa_mask, home.eager_mask) else stock


def is_mask_maker(value: Any) -> bool:
    """Whether it is `create_causal_mask`, or a function like it."""
    if getattr(value, "__module__", None) != HOME or not can_edit(value):
        return False
    return INTERFACE in inspect.unwrap(value).__code__.co_names


def forward_making_masks(module: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return own(module, *args, **kwargs)
    token = _maker.set(module)
    try:
        return own(module, *args, **kwargs)
    finally:
        _maker.reset(token)


def describing(create: Callable[..., Any]) -> Callable[..., Any]:
    """A function such as `create_causal_mask`, with our mask interface."""
    if not is_mask_maker(create):
        return create
    ours = edited(create, functools.partial(with_globals, makers={INTERFACE: _MaskInterface}))

    def make(*args: Any, **kwargs: Any) -> Any:
        return (create if is_compiling() else ours)(*args, **kwargs)

    return make
