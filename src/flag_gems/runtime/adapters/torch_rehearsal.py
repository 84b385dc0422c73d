"""The private API of PyTorch that a rehearsal needs, in a process that was forked from the user's."""

from __future__ import annotations

import heapq
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flag_gems.runtime.adapters.torch_private import OpOverload, has_kernel, key_of, schema_of

ModuleCall = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]

_C: Any = torch._C
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def module_calls() -> list[ModuleCall]:
    """Those that this thread is inside, the outermost first."""
    calls, frame = [], sys._getframe().f_back
    while frame:
        if frame.f_code is _MODULE_CALL:
            calls.append((frame.f_locals["self"], frame.f_locals["args"], frame.f_locals["kwargs"]))
        frame = frame.f_back
    return calls[::-1]


def inner_calls(overload: OpOverload, dispatch_key: str) -> Callable[..., Any] | None:
    """The op's kernel, if on that device it only calls other ops."""
    key = key_of(overload)
    for name in () if has_kernel(key, dispatch_key) else ("CompositeImplicitAutograd", "CompositeExplicitAutograd"):
        if has_kernel(key, name):
            return lambda *args, **kwargs: overload._op_dk(getattr(_C.DispatchKey, name), *args, **kwargs)
    return None


def changes_only_metadata(overload: OpOverload) -> bool:
    is_alias = schema_of(overload).name in ("aten::_unsafe_view", "aten::unsafe_split", "aten::set_")
    return is_alias or overload.is_view or torch.Tag.inplace_view in overload.tags


def ignore_device(device_type: str) -> None:
    """For good. The questions that a step asks of a device raise in a forked process, so they get usual answers."""
    module: Any = torch.get_device_module(device_type)
    module._lazy_init = module.synchronize = lambda *_: None
    module.is_current_stream_capturing = lambda: False
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, name, lambda self: None)
    setattr(Tensor, f"is_{device_type}", True)


def run_backward(result: Tensor, gradient: Tensor) -> None:
    """`result.backward(gradient)` without hooks. Autograd's engine refuses a fork of a process that has used it."""
    arrived: dict[Any, list[Any]] = {}
    ready: list[tuple[int, int, Any]] = []  # the newest node first, which is after all that pass it a gradient

    def pass_on(node: Any, position: int, grad: Tensor) -> None:
        if node not in arrived:
            arrived[node] = [None] * len(node._input_metadata)
            is_leaf = hasattr(node, "variable")
            heapq.heappush(ready, (1 if is_leaf else -node._sequence_nr(), id(node), node))
        expected, earlier = node._input_metadata[position], arrived[node][position]
        grad = grad.sum_to_size(expected.shape).to(expected.dtype)
        arrived[node][position] = grad if earlier is None else earlier + grad

    with torch.no_grad():
        pass_on(result.grad_fn, result.output_nr, gradient)
        while ready:
            node = heapq.heappop(ready)[2]
            for (following, position), grad in _apply(node, arrived.pop(node)):
                if following is not None and grad is not None:
                    pass_on(following, position, grad)


def _apply(node: Any, grads: list[Any]) -> list[tuple[tuple[Any, int], Any]]:
    """Each of the node's edges, with its gradient."""
    if hasattr(node, "variable"):
        node.variable.grad = torch.empty_like(node.variable)
        return []
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return list(zip(node.next_functions, _as_tuple(node(*grads))))
    try:
        results = node.apply(*grads)
    except (TypeError, AttributeError, RuntimeError):  # whether it wants zeros for None cannot be read
        inputs = node._input_metadata  # type: ignore[attr-defined]
        zeros = [torch.zeros(each.shape, dtype=each.dtype) for each in inputs]
        results = node.apply(*(zero if grad is None else grad for grad, zero in zip(grads, zeros)))
    needed = [grad for grad, is_needed in zip(_as_tuple(results), node.needs_input_grad) if is_needed]
    return list(zip((edge for edge in node.next_functions if edge[0] is not None), needed))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)
