"""The Hugging Face families whose maths we know, and the check that a module still computes it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from flag_gems.models.origins import is_stock
from flag_gems.models.patching import original_class
from flag_gems.runtime.adapters.torch_private import has_hooks


class Family(NamedTuple):
    norm_style: str = "llama"
    sandwich: bool = False  # a norm after attention and after the MLP, as well as before
    attention_options: tuple[str, ...] = ()  # further keywords of the attention function
    softcaps: bool = False
    norms_heads_first: bool = False  # q_norm and k_norm receive (batch, head, token, feature)


_WINDOWED = Family(attention_options=("sliding_window",))

FAMILIES = {
    "llama": Family(),
    "mistral": _WINDOWED,
    "mixtral": _WINDOWED,
    "qwen2": _WINDOWED,
    "qwen3": _WINDOWED,
    "qwen3_moe": _WINDOWED,
    "gemma2": Family("gemma", True, ("sliding_window", "softcap"), True),
    "gemma3": Family("gemma", True, ("sliding_window",), True, True),
}
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}

# A replacement would pass an argument of any other name on unused, as if it were an option of the attention function.
_PARAMETERS = """
    self x hidden_state hidden_states position_embeddings attention_mask position_ids past_key_values cache use_cache
    input_ids inputs_embeds labels logits_to_keep output_router_logits top_k_index top_k_weights kwargs
""".split()

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names_in(each) for each in code.co_consts if isinstance(each, CodeType)])


def _parameters_of(module: nn.Module) -> set[str]:
    return set(inspect.signature(original_class(module).forward).parameters)


def cache_name(module: nn.Module) -> str:
    """What the module calls the KV cache. Releases of transformers differ."""
    return "cache" if "cache" in _parameters_of(module) else "past_key_values"


def recognise(module: nn.Module, vocabulary: Iterable[str]) -> Family | str:
    """The module's family, or why we do not know what it computes.

    `vocabulary` holds every attribute and global that its `forward` may use. Another one means that a later release of
    transformers has added a step, which our replacement would leave out.
    """
    cls = original_class(module)
    family = _BY_MODULE.get(cls.__module__)
    if family is None:
        return f"{cls.__module__}.{cls.__name__} is of no family that we know"
    if "forward" in vars(module) or not is_stock(cls.forward):
        return "something else has replaced its forward"
    unknown = sorted(_names_in(inspect.unwrap(cls.forward).__code__).difference(vocabulary))
    unknown += sorted(_parameters_of(module).difference(_PARAMETERS))
    return f"its forward does more than we know of: it uses {', '.join(unknown)}" if unknown else family


def activation_of(module: Any) -> str | None:
    """The fused ops' name for an activation module, if calling it does nothing else."""
    is_known = type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation")
    return _ACTIVATIONS.get(type(module).__name__) if is_known and not has_hooks(module) else None
