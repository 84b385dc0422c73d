"""Finds all the kernels of a step at once, when its first is missing: a forked process runs the step on stand-ins.

The step is the outermost module call that the thread is in, its backward pass, and its optimizer's update. The process
is confined, so the model's code has no effect there. A wrong guess costs a compilation, and a failure loses the rest.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from flag_gems.runtime.adapters import torch_private, torch_rehearsal
from flag_gems.runtime.adapters.torch_rehearsal import ModuleCall
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background import confinement, messages, starting
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.background.stand_ins import MOST_COMPUTED, StandIns, blank_like
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.dispatch import scopes
from flag_gems.runtime.planning.builder import Call

_MOST_SECONDS = 20
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "deepspeed.")  # they would wait for other ranks
_MASK_ALIGNMENT = 8  # of the memory-efficient backend
_aten = torch.ops.aten


class Step(NamedTuple):
    """What only the process that has the device can find out."""

    calls: list[ModuleCall]  # the outermost first
    trains: bool
    autocast: torch.dtype | None
    values: dict[int, Tensor]  # on the host, of the small integer arguments, by their ids


def current_calls() -> list[ModuleCall]:
    return [each for each in torch_rehearsal.module_calls() if not type(each[0]).__module__.startswith(_WRAPPERS)]


def current_step(calls: list[ModuleCall], trains: bool, driver: Driver) -> Step:
    """This runs only when a kernel is missing, so it must change no state that a result could depend on."""
    values, device_type = {}, driver.device_type
    for each in () if driver.is_capturing() else torch_private.tree_leaves(calls[0][1:]):
        if type(each) is Tensor and not each.is_floating_point() and each.numel():
            extent = 1 + sum((size - 1) * stride for size, stride in zip(each.shape, each.stride()))
            if extent <= MOST_COMPUTED:  # a dense copy needs no kernel
                values[id(each)] = each.as_strided([extent], [1]).cpu().as_strided(each.shape, each.stride())
    autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    return Step(calls, trains, autocast, values)


def shapes_in(call: ModuleCall) -> tuple[torch.Size, ...]:
    return tuple(each.shape for each in torch_private.tree_leaves(call[1:]) if type(each) is Tensor)


def start(step: Step, like: Planned, machine: Machine, outbox: int) -> int:
    """The id of a process that appends the step's calls to `outbox`, with the settings of `like`."""

    def report(key: str, call: Call) -> None:
        if is_own(key) or key in scopes.applied.keys:
            with contextlib.suppress(Exception):  # an argument that cannot be pickled
                os.write(kept, messages.encode(like._replace(key=key, call=call, routes=True, is_rehearsed=True)))

    def confined() -> None:
        with contextlib.suppress(BaseException):
            torch.set_num_threads(1)
            confinement.confine(kept)
            run(step, machine, report)

    def main() -> None:
        starting.die_with_parent()
        signal.alarm(_MOST_SECONDS)
        gc.disable()
        warnings.simplefilter("ignore")  # the program may have made them errors
        with contextlib.suppress(RuntimeError):
            while True:
                LOCK.release()
        thread = threading.Thread(target=confined)  # this one is inside an op, under the user's modes
        thread.start()
        thread.join()

    kept = os.dup(outbox)  # a child closes its parent's outbox
    try:
        return starting.in_fork(main)
    finally:
        os.close(kept)


def run(step: Step, machine: Machine, report: Callable[[str, Call], object]) -> None:
    """This ruins the model and the process. If a module fails, the next one inside it is tried."""
    state = get_backend_state()
    mode = StandIns(state, DryDriver(state.driver, machine), report)
    state.tuning.stores[0] = state.tuning.stores[-1] = Store(machine.store_folder)
    torch_rehearsal.ignore_device(state.device_name)
    state.device_name = "cpu"
    vars(state.driver)["hardware"] = machine.hardware  # a model kernel may choose its ops by the number of SMs
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    attention = functools.partial(_attention, state.driver.attention_backend(machine.arch_target))
    composites: dict[str, Any] = dict(scaled_dot_product_attention=attention, dropout=_dropout)
    kept: list[Any] = [torch_private.register_kernel(*each, "CompositeImplicitAutograd") for each in composites.items()]
    for module in step.calls[0][0].modules():
        for each in (*torch_private.registered_in(module).values(), *vars(module).values()):
            if isinstance(each, Tensor) and not each.is_cpu:
                kept += [each.data, each.grad]  # freeing them could call the device
                with contextlib.suppress(Exception):
                    each.grad, each.data = None, blank_like(each)

    def stand_in(value: Any) -> Any:
        if type(value) is not Tensor:
            return value
        made = step.values[id(value)] if id(value) in step.values else blank_like(value)
        return made.requires_grad_().view_as(made) if value.requires_grad else made

    for module, *arguments in step.calls:
        with contextlib.suppress(Exception):
            args, kwargs = torch_private.tree_map(stand_in, arguments)
            with mode:
                with torch.set_grad_enabled(step.trains), torch.autocast("cpu", step.autocast, bool(step.autocast)):
                    loss = _loss(module(*args, **kwargs))
                if loss is not None:
                    torch_rehearsal.run_backward(loss, torch.ones_like(loss))
                    _update(module)
            return


def _loss(results: Any) -> Tensor | None:
    """The model's own, or else the usual one for such a result."""
    for each in torch_private.tree_leaves(results):
        if isinstance(each, Tensor) and each.requires_grad:
            if each.ndim in (2, 3):
                return F.cross_entropy(rows := each.flatten(0, -2), rows.new_zeros(len(rows), dtype=torch.int64))
            return F.mse_loss(each, torch.empty_like(each)) if each.ndim else each
    return None


def _update(model: nn.Module) -> None:
    """Twice, since a first step may only fill the optimizer's state."""
    for optimizer in gc.get_referrers(*_subclasses(torch.optim.Optimizer)):
        if issubclass(type(optimizer), torch.optim.Optimizer):
            with contextlib.suppress(Exception):
                optimizer.state.clear()
                for group in optimizer.param_groups:
                    group["params"] = [each for each in group["params"] if each.is_cpu]
                    if group.get("foreach") is None and not group.get("fused"):
                        group["foreach"] = True  # as on a GPU
                optimizer.step()
                optimizer.step()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)


def _subclasses(cls: type[object]) -> Iterator[type]:
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)


# These two decompose into other ops on a GPU than on the CPU.


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p else x


def _attention(
    preferred: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    learns_mask = mask is not None and mask.requires_grad
    backend = preferred if q.itemsize == 2 and not learns_mask else SDPBackend.EFFICIENT_ATTENTION
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, q.new_zeros(()), q.new_full((), -torch.inf))
    needs_lse = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if backend == SDPBackend.CUDNN_ATTENTION:
        return _aten._scaled_dot_product_cudnn_attention(q, k, v, mask, needs_lse, dropout_p, is_causal, scale=scale)[0]
    if backend == SDPBackend.FLASH_ATTENTION and mask is None:
        return _aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if q.ndim != 4 or q.shape[1] != k.shape[1] or (mask is not None and mask.stride(-1) != 1):
        options = dict(scale=scale, enable_gqa=enable_gqa)
        return _aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
    if mask is not None:
        keys = k.shape[2]
        if any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
            mask = F.pad(mask, (0, _MASK_ALIGNMENT - keys % _MASK_ALIGNMENT))[..., :keys]
        mask = mask.expand(*q.shape[:3], keys)
    return _aten._scaled_dot_product_efficient_attention(q, k, v, mask, needs_lse, dropout_p, is_causal, scale=scale)[0]
