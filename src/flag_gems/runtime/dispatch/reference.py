"""The plain PyTorch form of an op that aten lacks, which `op(..., reference=fn)` declares.

It is to such an op what stock is to an aten op: the oracle of its tests, and the kernel for a valid call that no
planner takes. Autograd can differentiate it, so it also gives the derivatives that have no kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.schema import Schema

REFERENCES: dict[str, Callable[..., Any]] = {}  # by key
SECOND_DERIVATIVE = "no kernel for the second derivative"


def install_reference(library: torch.library.Library, schema: Schema, reference: Callable[..., Any]) -> None:
    """Register `reference` beneath the op's override, which is where both replays look for stock's kernel."""
    REFERENCES[schema.key] = reference
    library.impl(schema.overload, reference_kernel(schema), "CompositeExplicitAutograd")


def reference_kernel(schema: Schema) -> Callable[..., Any]:
    """An op's reference, as a kernel for the dispatcher."""
    reference = REFERENCES[schema.key]

    @torch_private.hidden_from_compiler
    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = schema.bind(args, kwargs)
        tensors = _tensors_in(arguments)
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            results = reference(*arguments)
            if schema.written:
                torch_private.bump_versions(_tensors_in([arguments[position] for position in schema.written]))
                return results
            return _in_declared_layout(schema, arguments, results)

    return kernel


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in torch_private.tree_leaves(value) if isinstance(each, Tensor)]


def _in_declared_layout(schema: Schema, arguments: Sequence[Any], results: Any) -> Any:
    """torch.compile relies on the strides that the op's fake kernel gives, and on results that alias no input."""
    if not torch_private.has_kernel(schema.key, "Meta"):
        return results
    inputs = {each.untyped_storage().data_ptr() for each in _tensors_in(arguments)}

    def allocate(like: Any, device: Any = "meta") -> Any:
        is_tensor = isinstance(like, Tensor)
        return like.new_empty_strided(like.shape, like.stride(), device=device) if is_tensor else like

    def conform(result: Any, fake: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        fits = (result.dtype, result.stride(), result.storage_offset()) == (fake.dtype, fake.stride(), 0)
        is_new = result.untyped_storage().data_ptr() not in inputs
        return result if fits and is_new else allocate(fake, result.device).copy_(result)

    args, kwargs = schema.unbind(torch_private.tree_map(allocate, arguments))
    return torch_private.tree_map(conform, results, schema.overload(*args, **kwargs))


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that kernels compute in: float32 for the half types."""
    if not x.is_floating_point():
        raise TypeError(f"expected a floating-point tensor, not {x.dtype}")
    return x.to(compute_type(x.dtype))


def gradients(fn: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The vector-Jacobian product of `fn` at the widened `inputs`: the body of a backward op's reference.

    In grad mode, the results can be differentiated again.
    """
    keeps_graph = torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, grad))
    # Leaving inference mode also turns autograd back on inside a kernel. The hooks mask those of checkpointing.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        inputs = inputs if keeps_graph else [each.detach() for each in inputs]
        leaves = [each.to(compute_type(each.dtype), copy=True).requires_grad_() for each in inputs]
        result = fn(*leaves)
        grad = grad.to(result.dtype).expand_as(result)
        return list(torch.autograd.grad(result, leaves, grad, create_graph=keeps_graph, materialize_grads=True))
