"""Code that is not transformers' own: where it would notice the fixed buffers, and where a replay would skip it."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from flag_gems.models.generation import wrappers
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import original_class

# transformers leaves these on a model. They do nothing in a step that records no outputs and no gradients.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_OF_THE_CACHE = frozenset({"past_key_values", "cache", "cache_params", "layer_past", "attention_mask"})
_BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_MODULES_OWN = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}


def runs_other_code(module: nn.Module) -> bool:
    attributes = vars(module)
    hooks = (*attributes["_forward_hooks"].values(), *attributes["_forward_pre_hooks"].values())
    if any(getattr(each, "__name__", None) not in _IDLE_HOOKS for each in hooks):
        return True
    forward = attributes.get("forward")
    is_own = forward is None or wrappers.is_own(module, forward)
    is_autocast = "_original_forward" in attributes and "_hf_hook" not in attributes  # Accelerate's mixed precision
    return not (is_own or is_autocast) or attributes.get("_compiled_call_impl") is not None


@functools.lru_cache(1024)
def _about(forward: Any) -> tuple[bool, bool]:
    """Whether it takes the cache or the mask, and whether it is transformers' or PyTorch's."""
    return bool(_OF_THE_CACHE.intersection(inspect.signature(forward).parameters)), is_stock(forward)


def foreign_code(model: Any) -> str | None:
    """Names any other code that gets the cache or the mask. It may take a length from their shapes."""
    culprits = [name for name in _BETWEEN_STEPS if name in vars(model) or not is_stock(getattr(model, name))]
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    homes = set()

    def gets_cache(module: nn.Module) -> bool:
        forward = original_class(module).forward
        takes_it, is_known = _about(forward)
        if takes_it:
            homes.add(forward.__module__)
        gets_it = any([gets_cache(each) for each in module.children()]) or takes_it  # noqa: C419
        if gets_it and not is_known:
            culprits.append(f"{type(module).__name__}.forward")
        return gets_it

    gets_cache(model)
    attends = [functions["sdpa"], *(getattr(sys.modules.get(each), "eager_attention_forward", None) for each in homes)]
    if not all(map(is_stock, attends)):
        culprits.append("the attention function")
    return culprits[0] if culprits else None


class Snapshot:
    """Tells whether a user's callback has changed the model, quickly enough for every step.

    It holds a shallow copy of each dict, list and set that the modules have. Comparing those runs in C.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        found: dict[int, Any] = {}
        for module in modules:
            attributes = vars(module)
            own = [value for name, value in attributes.items() if name not in _MODULES_OWN]
            config = getattr(attributes.get("config"), "__dict__", None)
            found.update({id(each): each for each in (attributes, config, *own) if isinstance(each, (dict, list, set))})
        self._containers = list(found.values())
        self._copies = [each.copy() for each in self._containers]
        weights = [each for module in modules for each in vars(module)["_parameters"].values()]
        self._weights = [each for each in weights if type(each) is nn.Parameter]
        self._marks = self._read_marks()

    def _read_marks(self) -> Any:
        return RemovableHandle.next_id, list(map(Tensor.data_ptr, self._weights))

    def holds(self) -> bool:
        try:
            return self._read_marks() == self._marks and self._containers == self._copies
        except (RuntimeError, ValueError):  # a tensor was replaced, and so compared with the new one
            return False
