"""Reads a call in FlagGems' style as one of aten's overloads.

Its functions take aten's keyword-only arguments by position, have more defaults, and spell some keywords otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flag_gems.runtime.adapters import torch_private

Call = tuple[tuple[Any, ...], dict[str, Any]]

_KEYWORDS = {
    **dict.fromkeys(("input", "inp", "A", "x"), "self"),
    **{"B": "other", "mini": "min", "maxi": "max", "src": "source", "from_": "from", "gen": "generator"},
    **{"n_samples": "num_samples", "with_replacement": "replacement", "pad_list": "pad", "sizes": "repeats"},
}
_NLL = {"reduction": 1, "ignore_index": -100}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "_safe_softmax": {"dim": -1},
    "_upsample_bicubic2d_aa": {"align_corners": False},
    "cumsum": {"dim": 1},
    "embedding_backward": {"padding_idx": -1, "scale_grad_by_freq": False, "sparse": False},
    "glu_backward": {"dim": -1},
    "native_batch_norm": {"training": False, "momentum": 0.1, "eps": 1e-5},
    "native_dropout": {"train": True},
    "native_group_norm": {"eps": 1e-5},
    "native_layer_norm": {"eps": 1e-5},
    "nll_loss2d_forward": _NLL,
    "nll_loss_forward": _NLL,
    "rrelu_with_noise_backward": {"self_is_result": False},
    "upsample_bicubic2d": {"align_corners": False},
}
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_ENUMS = ("dtype", "layout", "device", "memory_format")  # a schema takes any int for these


def _bind(base: str, schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    inputs = [each for each in schema.arguments if not each.is_out]
    names = [each.name for each in inputs]
    keywords = {each if each in names else _KEYWORDS.get(each, each): value for each, value in kwargs.items()}
    given = dict(zip(names, args)) | keywords
    if any(each is not None for each in args[len(names) :]) or len(given) < len(args[: len(names)]) + len(kwargs):
        return None
    if any(isinstance(given.get(each), int) for each in _ENUMS):
        return None
    if isinstance(given.get("reduction"), str):
        given["reduction"] = _REDUCTIONS.get(given["reduction"], given["reduction"])
    for each in inputs:
        if each.N and isinstance(given.get(each.name), int):  # one size for all dims
            given[each.name] = [given[each.name]] * each.N
    given = _DEFAULTS.get(base, {}) | {each: value for each, value in given.items() if value is not None}
    positional = [
        given.pop(each.name, each.default_value if each.has_default_value() else None)
        for each in inputs
        if not each.kwarg_only
    ]
    return tuple(positional), given


def as_aten(base: str, schemas: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """The call as the op `base` takes it, or None. An argument that is None counts as left out."""
    if torch_private.takes_arguments(base, args, kwargs):
        return args, kwargs
    bound = (_bind(base, schema, args, kwargs) for schema in schemas)
    return next((each for each in bound if each and torch_private.takes_arguments(base, *each)), None)
