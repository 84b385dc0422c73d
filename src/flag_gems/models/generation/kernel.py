"""The model kernel that takes over greedy and sampled decoding, and the calls that it leaves to transformers."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from flag_gems.models.generation import guards, store
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.patching import Patch, is_opaque, is_ours, original_class
from flag_gems.runtime.adapters.torch_private import has_hooks, is_under_dispatch_mode
from flag_gems.runtime.observe import watch

_RECURRENT = frozenset({"linear_attention", "hybrid"})


def _stock() -> Any:
    """transformers' `GenerationMixin`, if anything has imported it."""
    return getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)


def _obstacle(model: Any, modules: list[nn.Module], input_ids: Tensor, config: Any, synced_gpus: bool) -> str | None:
    if synced_gpus:
        return "synced_gpus is set"
    if not config.use_cache:
        return "use_cache is off"
    if config.output_attentions or config.output_hidden_states:
        return "attentions or hidden states are returned"
    if config.is_assistant:
        return "the model is drafting for assisted decoding"
    if not is_ours(input_ids) or input_ids.device != model.device or not len(input_ids):
        return f"the prompt is on {input_ids.device} and the model on {model.device}, or the batch is empty"
    if input_ids.device.type not in ("cuda", "cpu"):  # a CPU runs the steps uncaptured, to test them
        return f"{input_ids.device.type} has no CUDA graphs"
    if is_compiling() or is_under_dispatch_mode() or watch.observers or has_hooks(nn.Module()):
        return "the call is being traced or observed"
    opaque = next(filter(is_opaque, modules), None)
    if opaque is not None:
        return f"a {type(opaque).__name__} is scripted, lazy or has a finaliser"
    hooked = next(filter(guards.runs_other_code, modules), None)
    if hooked is not None:
        return f"a {type(hooked).__name__} has hooks, or is offloaded or compiled"
    foreign = guards.foreign_code(model)
    return foreign and f"{foreign} is not transformers' own, and may rely on a cache that grows"


def _sample(
    self: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    from flag_gems.models.generation import loop

    modules, call = list(self.modules()), (input_ids, logits_processor, stopping_criteria, generation_config)
    reason = _obstacle(self, modules, input_ids, generation_config, synced_gpus) or loop.unfit_cache(model_kwargs)
    if reason is None:
        return loop.generate(self, modules, *call, streamer, model_kwargs)
    store.reasons[self] = reason
    return _stock()._sample(self, *call, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)


def _validate_generation_mode(self: Any, generation_mode: Any, *args: Any, **kwargs: Any) -> None:
    """Every call passes here, also those that never reach `_sample`."""
    if generation_mode.value not in ("greedy_search", "sample"):
        store.reasons[self] = f"the last call used {generation_mode.value.replace('_', ' ')}"
    original_class(self)._validate_generation_mode(self, generation_mode, *args, **kwargs)


class GenerationKernel(ModuleKernel):
    type = KernelType.GENERATION

    @classmethod
    def examine(cls, module: Any) -> Patch | str | None:
        stock = _stock()
        if stock is None or not isinstance(module, stock):
            return None
        if not hasattr(stock, "_prefill") or "next_sequence_length" not in (
            inspect.signature(stock.prepare_inputs_for_generation).parameters
        ):
            return "this release of transformers is too old"
        if original_class(module)._sample not in (stock._sample, _sample):
            return "the model has a decoding loop of its own"
        if module.config.is_encoder_decoder:
            return "the model is an encoder-decoder"
        # Some attention takes its window or its bias from the number of keys. Hybrids only lack a `StaticCache`.
        layer_types = getattr(module.config.get_text_config(decoder=True), "layer_types", None) or ()
        if not (getattr(module, "_can_compile_fullgraph", False) or _RECURRENT.intersection(layer_types)):
            return "the model does not support a cache of fixed size"
        return store.reasons.get(module) or dict(_sample=_sample, _validate_generation_mode=_validate_generation_mode)
