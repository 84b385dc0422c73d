"""What lazy logits are computed from, and the proof that it has not changed since the forward pass.

A version counter is no such proof: neither a fused optimizer nor a write through `.data` moves it. So the weight is
checksummed. And since programs do read the logits after `optimizer.step()`, a step first copies the weight for any
logits that are still alive. The copy goes at the layer's next call, before the memory peaks.
"""

from __future__ import annotations

import functools
import threading
import weakref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flag_gems.fused.binding import autocast
from flag_gems.fused.loss.chunks import Head
from flag_gems.runtime.adapters import torch_private

_STALE = (
    "these logits were not computed, because nothing had read them, and the output layer's weights have changed since."
    " Read them earlier, as with `logits.detach()`, or use apply_kernels(model, exclude=KernelType.LOSS)"
)
_ALIVE: weakref.WeakSet[Source] = weakref.WeakSet()
_lock = threading.Lock()


def _alive() -> list[Source]:
    with _lock:
        return list(_ALIVE)


def _has_words(matrix: Tensor) -> bool:
    """Whether its rows can be read as 64-bit words."""
    return matrix.is_contiguous() and not (matrix.shape[1] * matrix.itemsize % 8 or matrix.data_ptr() % 8)


def _checksum(matrix: Tensor) -> Tensor:
    return matrix.view(torch.int64).sum(1)


class Source:
    """The operands of one call of an output layer, after autocast."""

    def __init__(self, layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        for other in _alive():
            if other.layer() is layer and other.is_stepped:
                other.head = other.values = None
        self.layer: weakref.ref[nn.Module] = weakref.ref(layer)
        self.is_training = layer.training
        self.in_forward = True  # nothing changes the weights before the model returns
        self.is_observed = False  # somebody wants the gradient of the logits
        self.is_stepped: bool = False  # an optimizer has stepped, and the weight here is a copy

        x, cast, bias = autocast(x.reshape(-1, x.shape[-1]), weight, bias)
        if not _has_words(x):
            x = x.clone(memory_format=torch.contiguous_format)
        if cast is weight and (torch_private.is_sharded_by_fsdp(layer) or not _has_words(weight)):
            cast = weight.clone()  # FSDP frees the memory of a gathered weight
        bias = None if bias is None else bias.clone()
        self.head: Head | None = Head(x, cast, bias)  # with their history
        self.values: Head | None = Head(x.detach(), cast.detach(), None if bias is None else bias.detach())
        shared = self.values[: 1 + (cast is weight)]
        self._checksums = [_checksum(each) for each in shared if each is not None and _has_words(each)]
        self._has_copy, self._trains = cast is not weight, weight.requires_grad
        _watch_optimizers()
        with _lock:
            _ALIVE.add(self)

    def checked_values(self) -> Head:
        """Raises unless they are those of the forward pass. Waits for the device, once the model has returned."""
        if self.values is None:
            raise RuntimeError(_STALE)
        if not self.in_forward:
            shared = [each for each in self.values[:2] if each is not None and _has_words(each)]
            if not all(torch.equal(_checksum(each), then) for each, then in zip(shared, self._checksums)):
                raise RuntimeError(_STALE)
        return self.values

    def differentiable(self) -> Head | None:
        """The operands with their history, unless the weight's memory is no longer that of the forward pass."""
        values = self.checked_values()
        return self.head if self.head and self.head.weight.data_ptr() == values.weight.data_ptr() else None

    def before_step(self) -> None:
        if self.values is not None and self._trains and not self._has_copy:
            self.values, self._has_copy = self.values._replace(weight=self.values.weight.clone()), True
        self.is_stepped = self._has_copy


def _before_step(*unused: object) -> None:
    if not torch.compiler.is_compiling():
        for source in _alive():
            source.before_step()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
