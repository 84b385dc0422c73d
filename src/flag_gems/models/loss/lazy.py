"""`LazyLogits`: the result of an output layer, computed when it is first read.

The tensor has a shape, a dtype and a place in the autograd graph, but no memory. Views of it, casts, a scale and a
softcap give further such tensors. A cross entropy runs fused, from the layer's operands. Any other op computes the
values, and runs on those. All that happens below autograd, so the graph is the one that the model's own code builds.
"""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.binding import autograd_function
from flag_gems.models.loss.cross_entropy import lazy_cross_entropy
from flag_gems.models.loss.recipe import Layout, Step, replay, step_for
from flag_gems.models.loss.source import Source
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.adapters.torch_private import hidden_from_compiler, tree_leaves, tree_map

aten = torch.ops.aten
# These reach the memory without the dispatcher.
_READERS = frozenset(
    getattr(Tensor, name)
    for name in """
    __array__ __deepcopy__ __dlpack__ __format__ __reduce_ex__ __repr__ as_subclass data_ptr is_shared numpy
    share_memory_ storage tolist untyped_storage
    """.split()
) | {Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]
# With these a program says that it keeps the values. An autograd function, such as DDP's, only passes them on.
_KEEPERS = frozenset({Tensor.clone, Tensor.detach, torch.clone, torch.detach})
_OBSERVERS = frozenset({Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad})


@dataclass(eq=False)
class _Contents:
    """Stands for the storage: views share it. It has a source until it has values."""

    source: Source | None
    steps: tuple[Step, ...]
    values: Tensor | None = None
    origin: Source | None = None  # the former source: somebody may yet ask for the gradient of these logits


def _mode_of(tensor: Tensor) -> Any:
    """A view is an inference tensor if its base is one, whatever the present mode."""
    is_same = tensor.is_inference() == torch.is_inference_mode_enabled()
    return contextlib.nullcontext() if is_same else torch.inference_mode(tensor.is_inference())


class LazyLogits(Tensor):
    contents: _Contents

    @classmethod
    def like(cls, meta: Tensor, device: torch.device, contents: _Contents) -> LazyLogits:
        tensor = torch_private.tensor_without_storage(cls, meta, device)
        tensor.contents = contents
        if contents.source is not None:
            contents.source.tensors.append(weakref.ref(tensor))
            contents.source.unread.add(contents)
        return tensor

    def compute(self) -> Tensor:
        """The contiguous tensor of which this is a view, without history."""
        contents = self.contents
        if contents.source is not None:
            with _mode_of(self), torch.no_grad():
                contents.values = replay(contents.source.logits(), contents.steps).detach()
            contents.source.unread.discard(contents)
            contents.origin, contents.source = contents.source if contents.source.has_graph else None, None
        assert contents.values is not None
        return contents.values

    def defer(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The op's result as lazy logits, or NotImplemented."""
        contents, layout = self.contents, Layout.of(self)
        if op.is_view and torch_private.has_kernel(torch_private.key_of(op), "CompositeImplicitAutograd"):
            return op.decompose(self, *args, **kwargs)  # `reshape` and `to` arrive whole in inference mode
        if (op.is_view and op is not aten.view.dtype) or op is aten._unsafe_view.default:
            extent = layout.offset + sum((size - 1) * stride for size, stride in zip(*layout[:2])) + 1
            views = op(layout.view(torch.empty(max(extent, 0), dtype=self.dtype, device="meta")), *args, **kwargs)
            with _mode_of(self):
                return tree_map(lambda meta: LazyLogits.like(meta, self.device, contents), views)
        step = step_for(self, op, args, kwargs)
        if step is None:
            return NotImplemented
        meta = torch.empty(self.shape, dtype=kwargs.get("dtype") or self.dtype, device="meta")
        device = kwargs.get("device") or self.device
        return LazyLogits.like(meta, device, _Contents(contents.source, (*contents.steps, step)))

    @classmethod
    @hidden_from_compiler
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, LazyLogits):
            if op in _RESHAPES_IN_PLACE:
                with torch_private.without_subclass_dispatch():
                    return op(*args, **kwargs)
            if op in (aten.resize_.default, aten.resize_as_.default, aten.as_strided_.default):
                raise RuntimeError(f"lazy logits cannot be given another layout by {op}: use `logits.clone()`")
            result = NotImplemented if first.contents.source is None else first.defer(op, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        wrappers = {}

        def unwrap(value: Any) -> Any:
            if not isinstance(value, LazyLogits):
                return value
            with _mode_of(value):
                plain = Layout.of(value).view(value.compute())
            wrappers[id(plain)] = value
            return plain

        args, kwargs = tree_map(unwrap, (args, kwargs))
        result = op(*args, **kwargs)
        return tree_map(lambda each: wrappers.get(id(each), each), result)  # an in-place op returns its argument

    @classmethod
    @hidden_from_compiler
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        with torch_private.without_subclass_functions():
            if function in _OBSERVERS:
                _observe(function, args, kwargs)
            elif isinstance(first, LazyLogits) and _reads(function):
                first.compute()
                args = (first.view_as(first), *args[1:])
            elif isinstance(first, LazyLogits) and function is torch.nn.functional.cross_entropy:
                source, steps = first.contents.source, first.contents.steps
                loss = None if source is None else lazy_cross_entropy(first, source, steps, args[1], kwargs)
                if loss is not None:
                    return loss
            return function(*args, **kwargs)


_RESHAPES_IN_PLACE = frozenset(
    getattr(packet, name)
    for packet in (aten.squeeze_, aten.unsqueeze_, aten.t_, aten.transpose_)
    for name in packet.overloads()
)


def _reads(function: Any) -> bool:
    return function in _READERS or (function in _KEEPERS and not torch_private.is_in_autograd_function())


def _observe(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Has the loss send its gradient through the logits, for somebody who asks for it there."""
    if function is Tensor.register_hook:
        hook = getattr(args[1], "func", args[1])
        if str(getattr(hook, "__module__", "")).startswith("torch.distributed."):
            return  # FSDP only wants to know that the backward pass has come this far
    for each in tree_leaves((args, kwargs)):
        node: Any = each.grad_fn if isinstance(each, LazyLogits) else None
        while node is not None and not isinstance(getattr(node, "source", None), weakref.ref):
            node = node.next_functions[0][0] if node.next_functions else None
        if node is not None and (source := node.source()) is not None:
            source.has_hook, node.observed = True, source  # which keeps it for the backward pass


def _linear_forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, source: Source, shape: Any) -> Tensor:
    ctx.source = weakref.ref(source)
    ctx.save_for_backward(x, weight)
    ctx.set_materialize_grads(False)
    meta = torch.empty((*shape, len(weight)), dtype=x.dtype, device="meta")
    return LazyLogits.like(meta, x.device, _Contents(source, ()))


def _linear_backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    (x, weight), needed, grad = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
    grad_x = grad @ weight.to(x.dtype) if needed[0] else None
    return grad_x, grad.t() @ x if needed[1] else None, grad.sum(0) if needed[2] else None, None, None


_linear = autograd_function("lazy_linear", _linear_forward, _linear_backward)


def lazy_linear(source: Source, tokens: torch.Size) -> Tensor:
    assert source.head is not None
    return _linear(*source.head, source, tokens)
