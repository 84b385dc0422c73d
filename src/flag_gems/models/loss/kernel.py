"""`LossKernel`: while a model runs with labels, its output layer returns lazy logits.

The model's own `forward` runs, so whatever it does with them stays as it is: a scale, a softcap, a shift, an auxiliary
loss. Nothing has to be recognised in advance, because the logits see each op that is applied to them.
"""

from __future__ import annotations

import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flag_gems.fused.loss.chunks import is_capturing
from flag_gems.models.kernel import KernelType, ModuleKernel
from flag_gems.models.loss import trl
from flag_gems.models.loss.lazy import lazy_linear
from flag_gems.models.loss.source import Source, saves_memory
from flag_gems.models.patching import Patch, is_ours, original_class
from flag_gems.runtime.adapters.dynamo import between_graphs, can_run_eagerly
from flag_gems.runtime.adapters.torch_private import hidden_from_compiler, saved_tensors_hooks
from flag_gems.runtime.planning.dtypes import FLOATS

_LABELS = ("labels", "targets", "target", "y")


class _Deferral(TorchFunctionMode):
    """Active inside the output layer, for one call of the model. Hooks that move or gather the weight have run then."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.thread, self.is_active = layer, threading.get_ident(), False
        self.saving = saved_tensors_hooks()
        self.sources: list[Source] = []

    @hidden_from_compiler
    def start(self, *unused: Any) -> None:
        if can_run_eagerly():
            self._start()

    @between_graphs
    def _start(self) -> None:
        if threading.get_ident() == self.thread and not self.is_active:
            self.__enter__()
            self.is_active = True

    @hidden_from_compiler
    def stop(self, *unused: Any) -> None:
        if self.is_active and threading.get_ident() == self.thread:
            self.is_active = False
            self.__exit__(None, None, None)

    @hidden_from_compiler
    @between_graphs
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint inside the model runs the layer again in the backward pass, and must find the same ops.
        is_linear = function is nn.functional.linear and not kwargs
        fits = is_linear and saved_tensors_hooks() == self.saving and _can_defer(*args)
        if not (fits and saves_memory(self.layer, *args[:2])):
            return function(*args, **kwargs or {})
        self.sources.append(Source(self.layer, *args))
        return lazy_linear(self.sources[-1], args[0].shape[:-1])


def _can_defer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whatever is invalid gets PyTorch's own error."""
    operands = [each for each in (x, weight, bias) if each is not None]
    if not all(is_ours(each) and each.dtype in FLOATS and each.device == x.device for each in operands):
        return False
    dtypes = {each.dtype for each in operands}
    is_cast = torch.is_autocast_enabled(x.device.type) and torch.float64 not in dtypes
    if not (len(dtypes) == 1 or is_cast) or x.is_nested or weight.ndim != 2 or not (x.numel() and weight.numel()):
        return False
    return x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


def _likely_output_layer(model: nn.Module) -> str | None:
    """The name of the last linear layer that has a class for each row of an embedding."""
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    return next((name for name, each in reversed(layers) if each.out_features in sizes), None)


def _output_layer(model: Any, name: str | None) -> Any:
    """Without a name, as transformers finds it. It is looked up for each call, since it may have been replaced."""
    try:
        return model.get_submodule(name) if name else original_class(model).get_output_embeddings(model)
    except (AttributeError, NotImplementedError):
        return None


def _obstacle(layer: Any) -> str | None:
    if hasattr(layer, "modules_to_save"):  # PEFT trains a copy
        layer = layer.original_module
    if not isinstance(layer, nn.Linear):
        return f"its output layer is no nn.Linear but a {type(layer).__name__}, as with an adapter"
    if type(layer.weight) not in (nn.Parameter, Tensor) and not layer.weight.is_floating_point():
        return "its output layer is quantised"
    return "DeepSpeed partitions its output layer" if hasattr(layer.weight, "ds_id") else None


@hidden_from_compiler
def _deferral_for(model: Any) -> _Deferral | None:
    layer = _output_layer(model, model.gems_output_layer)
    return None if is_capturing() or _obstacle(layer) else _Deferral(layer)


@between_graphs
def _with_lazy_logits(self: Any, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    deferral = _deferral_for(self)
    if deferral is None:
        return own(self, *args, **kwargs)
    layer = deferral.layer
    with layer.register_forward_pre_hook(deferral.start), layer.register_forward_hook(deferral.stop, prepend=True):
        try:
            return own(self, *args, **kwargs)
        finally:
            deferral.stop()
            for source in deferral.sources:
                source.in_forward = False


def _forward(self: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    name, position = self.gems_labels
    labels = args[position] if position is not None and position < len(args) else kwargs.get(name)
    # Whatever leaves a graph has to be in memory. So a compiled graph ends before the output layer, if it may.
    if labels is None or torch.jit.is_tracing() or not can_run_eagerly():
        return own(self, *args, **kwargs)
    return _with_lazy_logits(self, own, args, kwargs)


def _get_output_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL's trainers ask for the layer just before they compute their own loss from its weight."""
    if not torch.compiler.is_compiling():
        trl.serve(self)
    return original_class(self).get_output_embeddings(self, *args, **kwargs)


def _labels_parameter(module: nn.Module) -> tuple[str, int | None] | None:
    """Its name, and its position if it has one."""
    parameters = list(inspect.signature(original_class(module).forward).parameters.values())[1:]
    for position, each in enumerate(parameters):
        if each.name in _LABELS:
            return each.name, None if each.kind is each.KEYWORD_ONLY else position
    return None


class LossKernel(ModuleKernel):
    type = KernelType.LOSS

    @classmethod
    def examine(cls, module: nn.Module) -> Patch | str | None:
        labels = next(module.children(), None) is not None and _labels_parameter(module)
        if not labels or type(module).__module__.startswith("peft."):  # PEFT passes the labels on to its base model
            return None
        if hasattr(type(module), "get_output_embeddings"):
            patch: Patch = dict(gems_output_layer=None, get_output_embeddings=_get_output_embeddings)
        else:
            patch = dict(gems_output_layer=_likely_output_layer(module))
        layer = _output_layer(module, patch["gems_output_layer"])
        return None if layer is None else _obstacle(layer) or dict(patch, gems_forward=_forward, gems_labels=labels)
