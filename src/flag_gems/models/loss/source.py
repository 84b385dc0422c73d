"""What lazy logits are computed from, and the proof that it has not changed since the forward pass.

A version counter is no such proof: neither a fused optimizer nor a write through `.data` moves it. So the weight is
checksummed. And since programs do read the logits after `optimizer.step()`, a step first copies the weight for any
logits that are still alive. Those of a training step give the copy up at the layer's next call, before the memory
peaks: a plain training loop still holds its last outputs then.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flag_gems.fused.binding import autocast, needs_grad
from flag_gems.fused.loss.chunks import Head, is_capturing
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


def _must_copy(layer: nn.Module, weight: Tensor) -> bool:
    return torch_private.is_sharded_by_fsdp(layer) or not _has_words(weight)  # FSDP frees a gathered weight's memory


def _is_smaller(x: Tensor, weight: Tensor) -> bool:
    """Whether the logits have fewer elements than the weight."""
    return x.numel() < weight.shape[1] ** 2


def saves_memory(layer: nn.Module, x: Tensor, weight: Tensor) -> bool:
    """An evaluation may keep every batch's outputs, and each would hold a copy of the weight."""
    return needs_grad(x, weight) or not (_must_copy(layer, weight) and _is_smaller(x, weight))


def _in_dtype_of_input(head: Head) -> Head:
    return head._replace(weight=head.weight.to(head.x.dtype))


class Source:
    """The operands of one call of an output layer. Autocast's copy of the weight is made only when it is needed."""

    def __init__(self, layer: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        for other in _alive():
            if other.layer() is layer and other.is_expendable:
                other.head = other.values = None
        self.layer: weakref.ref[nn.Module] = weakref.ref(layer)
        self.is_training = layer.training
        self.in_forward = True  # nothing changes the weights before the model returns
        self.is_expendable: bool = False
        self.has_hook = False
        self.tensors: list[weakref.ref[Tensor]] = []  # the lazy ones that come from it
        self.unread: weakref.WeakSet[object] = weakref.WeakSet()  # those of their contents that are yet to be computed

        x, bias = autocast(x.reshape(-1, x.shape[-1]), None if bias is None else bias.clone())
        x = x if _has_words(x) else x.clone(memory_format=torch.contiguous_format)
        self.has_graph, self._has_copy = needs_grad(x, weight), _must_copy(layer, weight)
        weight = weight.clone() if self._has_copy else weight
        self.head: Head | None = Head(x, weight, bias)  # with their history
        self.values: Head | None = Head(x.detach(), weight.detach(), None if bias is None else bias.detach())
        self._logits: Tensor | None = None  # in place of the operands
        shared = (x,) if self._has_copy else (x, weight)
        self._checksums = {i: _checksum(each.detach()) for i, each in enumerate(shared) if _has_words(each)}
        _watch_optimizers()
        with _lock:
            _ALIVE.add(self)

    def _is_intact(self, values: Any) -> bool:
        """Waits for the device, once the model has returned."""
        return self.in_forward or all(torch.equal(_checksum(values[i]), then) for i, then in self._checksums.items())

    def logits(self) -> Tensor:
        """A new tensor with the layer's result, without history."""
        if self._logits is not None:
            return self._logits.clone()
        if self.values is None or not self._is_intact(self.values):
            raise RuntimeError(_STALE)
        return _in_dtype_of_input(self.values).logits()

    def differentiable(self) -> Head | None:
        """The operands with their history, if they still are those of the forward pass."""
        if self.head is None or self.values is None or self.head.weight.data_ptr() != self.values.weight.data_ptr():
            return None
        return _in_dtype_of_input(self.head) if self._is_intact(self.values) else None

    def is_observed(self) -> bool:
        """Whether somebody wants the gradient of the logits."""
        return self.has_hook or any(getattr(each(), "retains_grad", False) for each in self.tensors)

    def before_step(self, copies: dict[int, Tensor]) -> None:
        """`copies` are shared by all sources, and keyed by the weight's address."""
        values, self.is_expendable = self.values, self.has_graph
        if values is None or self._has_copy or not self.unread:
            return
        if not self.has_graph and _is_smaller(values.x, values.weight):
            self._logits = _in_dtype_of_input(values).logits() if self._is_intact(values) else None
            self.head = self.values = None
            return
        address = values.weight.data_ptr()
        if address not in copies:
            copies[address] = values.weight.clone()
        self.values, self._has_copy = values._replace(weight=copies[address]), True


def _before_step(optimizer: torch.optim.Optimizer, *unused: object) -> None:
    sources = [] if torch.compiler.is_compiling() else _alive()
    if not sources or is_capturing():
        return
    trained = {id(each) for group in optimizer.param_groups for each in group["params"] if each.requires_grad}
    copies: dict[int, Tensor] = {}
    for source in sources:
        layer = source.layer()
        if layer is not None and not trained.isdisjoint(map(id, layer.parameters())):
            source.before_step(copies)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
