"""A KV cache whose buffers keep their addresses and shapes from step to step, with its length on the device.

Token `t` lies in slot `t % capacity`. Only a sliding window's buffer wraps, and then its capacity is the window.
The prompt runs on transformers' own cache. Its contents are moved here, and back when the caller will see them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from flag_gems.models.generation.attention import mask_dtype
from flag_gems.models.generation.errors import require

_ATTENTION = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HYBRID = ("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")
_INDEXED = ("DynamicIndexedLayer", "DynamicCompressedLayer")  # the second, in later releases, has counts for a mask
_KNOWN = (*_ATTENTION, *_HYBRID, *_INDEXED, "LinearAttentionLayer", "DummyLayer")
_STATES = ("conv_states", "recurrent_states")


class Layout(NamedTuple):
    """What decides the buffers of a `FixedCache`, apart from its capacity."""

    layers: tuple[Any, ...]
    batch: int
    window: int  # of the sliding layers; 0 if there are none
    is_padded: bool
    mask_dtype: torch.dtype


def _has_keys(layer: Any) -> bool:
    return isinstance(getattr(layer, "keys", None), Tensor)


def _window(layer: Any) -> int:
    return layer.sliding_window if getattr(layer, "is_sliding", False) else 0


def recurrent_states(layer: Any) -> list[Tensor]:
    """The tensors that a linear attention or state space layer updates in place."""
    states = [each for name in _STATES for each in getattr(layer, name, {}).values()]
    return [each for each in (*states, getattr(layer, "cumulative_length_linear", None)) if each is not None]


def _indexer_keys(layer: Any) -> Tensor | None:
    """Of sparse attention, as (batch, tokens, size)."""
    return getattr(layer, "compressed_states", {}).get("indexer", getattr(layer, "indexer_keys", None))


def _set_indexer_keys(layer: Any, keys: Tensor) -> None:
    if hasattr(layer, "compressed_states"):
        layer.compressed_states["indexer"] = keys
    else:
        layer.indexer_keys = keys


def cached_length(cache: Any) -> int | None:
    """None if no layer has keys."""
    return next((layer.get_seq_length() for layer in cache.layers if _has_keys(layer)), None)


def layout_of(cache: Any, model: Any, batch: int, is_padded: bool) -> Layout:
    """Raises `NotCapturable` for a cache that `FixedCache` cannot stand for."""
    require(type(cache) is cache_utils.DynamicCache, f"the cache is a {type(cache).__name__}")
    require(any(_has_keys(each) or recurrent_states(each) for each in cache.layers), "the model left the cache empty")
    config = model.config.get_text_config(decoder=True)
    length, kinds = cached_length(cache), getattr(config, "layer_types", None)
    require(not getattr(config, "attention_chunk_size", None), "the model's attention is chunked")
    layers = []
    for index, layer in enumerate(cache.layers):
        name = type(layer).__name__
        require(name in _KNOWN and type(layer) is getattr(cache_utils, name), f"the cache holds a {name}")
        require(not getattr(layer, "record_past", False), "the cache records its past")
        keys = (layer.keys, layer.values) if _has_keys(layer) else ()
        if keys:
            slides = "sliding" in kinds[index] if kinds else bool(getattr(config, "sliding_window", None))
            require(slides == bool(_window(layer)), "the cache was made without the model's config")
            require(layer.keys.ndim == 4 and layer.get_seq_length() == length, "the cache's layers differ in length")
        shapes = [(*each.shape[:2], each.shape[3], each.dtype) for each in keys]
        streams = {*getattr(layer, "compressed_states", ())}
        is_per_token = streams <= {"indexer"} and not getattr(layer, "compression_tails", None)
        if (indexed := _indexer_keys(layer)) is not None:
            is_per_token = is_per_token and bool(keys) and indexed.shape[1:-1] == (length,)
            shapes.append((indexed.shape[-1], indexed.dtype))
        require(is_per_token, "the cache compresses groups of tokens")
        layers.append((name, *shapes, *[(each.shape, each.dtype) for each in recurrent_states(layer)]))
    windows = {_window(each) for each in cache.layers} - {0}
    require(len(windows) <= 1 and windows != {1}, f"the sliding windows are {sorted(windows)}")
    dtype = torch.bool if length is None else mask_dtype(model, config)
    return Layout(tuple(layers), batch, max(windows, default=0), is_padded, dtype)


def bytes_for(cache: Any, capacity: int) -> int:
    """The size of a `FixedCache` that takes over `cache`."""
    total = sum(each.nbytes for layer in cache.layers for each in recurrent_states(layer))
    for layer in filter(_has_keys, cache.layers):
        tensors = (layer.keys, layer.values, _indexer_keys(layer))
        per_token = sum(each.nbytes for each in tensors if each is not None) // layer.keys.shape[2]
        total += per_token * min(capacity, _window(layer) or capacity)
    return total


def _runs(first: int, end: int, capacity: int) -> Iterator[tuple[slice, slice]]:
    """Tokens `first` to `end` as at most two runs, each by its place among those tokens and by its slots."""
    start, count = first % capacity, end - first
    head = min(count, capacity - start)
    yield slice(0, head), slice(start, start + head)
    if head < count:
        yield slice(head, count), slice(0, count - head)


class _FixedLayer:
    """Takes the place of the growing keys and values in a layer's class."""

    is_compileable = True
    keys: Tensor
    values: Tensor
    indexer_keys: Tensor
    position: Tensor
    slot: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.slot, keys.to(self.keys.dtype))  # under autocast the dtypes may differ
        self.values.index_copy_(2, self.slot, values.to(self.values.dtype))
        return self.keys, self.values

    def update_indexer(self, keys: Tensor) -> Tensor:
        return self.indexer_keys.index_copy_(1, self.slot, keys.to(self.indexer_keys.dtype))

    def get_seq_length(self) -> Tensor:
        return self.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


@functools.cache
def _fixed_class(layer_class: type) -> type:
    return type(f"Fixed{layer_class.__name__}", (_FixedLayer, layer_class), {})


class LayerCache(NamedTuple):
    """As `decode_attention` takes them."""

    keys: Tensor
    values: Tensor
    position: Tensor
    padding: Tensor | None
    window: int


class FixedCache(cache_utils.DynamicCache):
    """`position` is a 0-d tensor: the number of tokens cached. The step's owner advances it."""

    def __init__(self, layout: Layout, capacity: int, position: Tensor) -> None:
        super().__init__()
        self.layer_class_to_replicate = None
        self.capacity, self.position, self.layout = capacity, position, layout
        self.ring_slot = position.new_zeros(1)
        self.wraps = 0 < layout.window < capacity
        self.padding = position.new_ones((layout.batch, capacity), dtype=torch.bool) if layout.is_padded else None
        self.masks: dict[int, Tensor] = {}  # (B, 1, 1, slots) by window
        self._taken = 0  # layers whose contents are here, and not in transformers' cache

    def _add_layer(self, stock: Any) -> None:
        kind: Any = type(stock)
        layer: Any = object.__new__(_fixed_class(kind) if _has_keys(stock) else kind)
        vars(layer).update(vars(stock))
        for name, value in vars(stock).items():
            if name in _STATES:
                vars(layer)[name] = {key: None if each is None else each.clone() for key, each in value.items()}
            elif name not in ("keys", "values", "indexer_keys") and isinstance(value, (dict, Tensor)):
                vars(layer)[name] = value.clone() if isinstance(value, Tensor) else dict(value)
        if _has_keys(stock):
            window = _window(stock)
            slots = min(self.capacity, window or self.capacity)
            layer.keys, layer.values = (
                each.new_empty(*each.shape[:2], slots, each.shape[3]) for each in (stock.keys, stock.values)
            )
            if (indexed := _indexer_keys(stock)) is not None:
                _set_indexer_keys(layer, indexed.new_empty(len(indexed), slots, indexed.shape[2]))
            layer.position = self.position
            layer.slot = self.ring_slot if window and self.wraps else self.position.view(1)
            if window not in self.masks:
                self.masks[window] = layer.keys.new_empty(self.layout.batch, 1, 1, slots, dtype=self.layout.mask_dtype)
        self.layers.append(layer)

    def take(self, cache: Any, length: int, attention_mask: Tensor | None) -> None:
        """Move the contents of transformers' cache here, one layer at a time, so that they are never held twice."""
        self._taken = 0
        for index, stock in enumerate(cache.layers):
            if index == len(self.layers):
                self._add_layer(stock)
            layer = self.layers[index]
            for ours, theirs in zip(recurrent_states(layer), recurrent_states(stock), strict=True):
                ours.copy_(theirs)
            if _has_keys(stock):
                for ours, theirs in ((layer.keys, stock.keys), (layer.values, stock.values)):
                    ours[:, :, length if length == theirs.shape[2] else 0 :].zero_()  # masked slots must be finite
                    for tokens, slots in _runs(length - theirs.shape[2], length, ours.shape[2]):
                        ours[:, :, slots] = theirs[:, :, tokens]
                stock.keys, stock.values = layer.keys, layer.values
                if (indexed := _indexer_keys(layer)) is not None:
                    indexed[:, length:].zero_()
                    indexed[:, :length] = _indexer_keys(stock)  # type: ignore[assignment]  # the layers are alike
                    _set_indexer_keys(stock, indexed)
            self._taken += 1
        self._reset_masks(length, attention_mask)

    def _reset_masks(self, length: int, attention_mask: Tensor | None) -> None:
        if self.padding is not None and attention_mask is not None:
            self.padding.fill_(True)[:, : attention_mask.shape[1]] = attention_mask
        for window, mask in self.masks.items():
            first = max(0, length + 1 - window) if window else 0
            visible = mask.new_zeros(mask.shape, dtype=torch.bool)
            for tokens, slots in _runs(first, length, mask.shape[-1]):
                visible[:, 0, 0, slots] = True if self.padding is None else self.padding[:, first:][:, tokens]
            if mask.dtype is torch.bool:
                mask.copy_(visible)
            else:
                mask.fill_(torch.finfo(mask.dtype).min).masked_fill_(visible, 0)

    def give_back(self, cache: Any, length: int, *, shares_memory: bool, with_states: bool = True) -> None:
        """Put the first `length` tokens into transformers' cache. Unless `shares_memory`, this cache stays usable."""
        for index, stock in enumerate(cache.layers[: self._taken]):
            layer = self.layers[index]
            if with_states:
                for ours, theirs in zip(recurrent_states(layer), recurrent_states(stock), strict=True):
                    theirs.copy_(ours)
            if _has_keys(stock):
                window = _window(stock)
                first = max(0, length + 1 - window) if window else 0
                for name in ("keys", "values"):
                    buffer = getattr(layer, name)
                    runs = [buffer[:, :, slots] for _, slots in _runs(first, length, buffer.shape[2])]
                    setattr(stock, name, runs[0] if shares_memory and len(runs) == 1 else torch.cat(runs, 2))
                if (indexed := _indexer_keys(layer)) is not None:
                    _set_indexer_keys(stock, indexed[:, :length] if shares_memory else indexed[:, :length].clone())
                if window:
                    stock.cumulative_length = length
                if shares_memory:
                    layer.keys = layer.values = None
        self._taken = 0

    def gems_layer(self, index: int, mask: Any) -> LayerCache | None:
        """For a fused layer, which does without `update` and the mask. None unless `mask` is this cache's own."""
        layer = self.layers[index]
        if not _has_keys(layer) or mask is not self.masks[_window(layer)]:
            return None
        return LayerCache(layer.keys, layer.values, self.position, self.padding, _window(layer))

    def open_slot(self) -> None:
        """On the device: find the new token's slot, and unmask it."""
        if self.wraps:
            torch.remainder(self.position.view(1), self.layout.window, out=self.ring_slot)
        for window, mask in self.masks.items():
            slot = self.ring_slot if window and self.wraps else self.position.view(1)
            mask.index_fill_(3, slot, mask.dtype is torch.bool)

    def attention_mask(self) -> Any:
        """As a model's `forward` takes it: one 4-d mask, or one for each type of layer."""
        if any(hasattr(each, "compressed_states") for each in self.layers):  # the model counts the tokens itself
            return self.padding
        if len(self.masks) < 2:
            return next(iter(self.masks.values()), None)
        full, sliding = self.masks[0], self.masks[self.layout.window]
        return dict(full_attention=full, sliding_attention=sliding, linear_attention=None)
