"""The `forward` that TRL and Accelerate store on a model in training, and when a decoding step can do without it.

It is bound to the model itself, so the model's twin would never run under it.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn

from flag_gems.models.patching import original_class
from flag_gems.runtime.adapters.torch_private import shallow_copy

_MIXED_PRECISION = ("accelerate.utils.operations", "forward")
_TRL = ("trl.trainer.utils", "_fused_forward")  # without `fused_lm_head=True`, it passes the call on


def _origin(method: Any) -> tuple[str, str] | None:
    code = getattr(method, "__code__", None)
    return code and (method.__globals__.get("__name__"), code.co_name)


def is_own(module: nn.Module, forward: Any) -> bool:
    """Whether it only calls the `forward` of the module's class."""
    while _origin(forward) == _TRL:
        forward = inspect.getclosurevars(forward).nonlocals.get("original_forward")
    function = getattr(forward, "__func__", None)
    return function in (type(module).forward, original_class(module).forward) and forward.__self__ is module


def _needs_no_autocast(model: nn.Module, cache: Any) -> bool:
    """The prompt ran under autocast, so its keys and values say which dtype that casts to."""
    cached = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    dtypes = {each.dtype for each in cached if isinstance(each, Tensor)}
    is_half = len(dtypes) == 1 and all(each.itemsize == 2 for each in dtypes)
    return is_half and all(each.dtype in dtypes for each in model.parameters())


def without_wrappers(model: nn.Module, cache: Any) -> nn.Module:
    """The model, or a copy that shares its weights and runs its class's `forward`. `cache` holds the prompt."""
    forward = vars(model).get("forward")
    if _origin(forward) == _MIXED_PRECISION and _needs_no_autocast(model, cache):
        forward = vars(model).get("_original_forward")
    if not is_own(model, forward):
        return model
    bare = shallow_copy(model, {})
    del bare.forward
    return bare
