"""Checks one aten call against stock: values, layout, errors, and what it may and may not write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.accuracy import compare
from flag_gems.accuracy.configs import poison_free_memory
from flag_gems.harness.calls import AtenCall, quietly, tensors_in
from flag_gems.harness.tensors import seed
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.dispatch import direct
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices
from flag_gems.testing import hooks

_LARGEST_TO_REPEAT = 2048  # elements, in the interpreter


class Outcome(NamedTuple):
    is_valid: bool  # stock accepts the call
    decline: str | None  # why it did not run in Triton
    is_rejected: bool = False  # stock raises, and so do we


@dataclass
class _Run:
    call: AtenCall  # with its arguments as the run left them
    returned: Any = None
    error: Exception | None = None
    bumped: tuple[bool, ...] = ()

    @property
    def outputs(self) -> list[torch.Tensor]:
        return self.call.outputs(self.returned)


def _run(call: AtenCall, how: Callable[[AtenCall], Any]) -> _Run:
    run = _Run(call.copy())
    versions = [torch_private.version_of(each) for each in run.call.written]
    seed(0)
    for each in call.arguments:
        if isinstance(each, torch.Generator):
            each.manual_seed(1)
    try:
        run.returned = quietly(lambda: how(run.call))
    except Exception as error:
        run.error = error
    run.bumped = tuple(torch_private.version_of(each) != was for each, was in zip(run.call.written, versions))
    return run


def _by_reference(call: AtenCall) -> Any:
    return hooks.REFERENCES[call.key](*call.arguments)


def _enabled(like: list[torch.Tensor]) -> Callable[[AtenCall], Any]:
    def how(call: AtenCall) -> Any:
        poison_free_memory(each for each in like if not each.is_cpu)
        flag_gems.reset_stats()
        name = call.key if "." in call.key else f"{call.key}.default"
        with flag_gems.only_enable(include=[] if is_own(call.key) else [name], policy="triton"):
            return call()

    return how


def _by_python_replay(call: AtenCall) -> Any:
    args, kwargs = call.schema.unbind(call.arguments)
    return direct.kernel_for(call.key)(*args, **kwargs)


def _has_stock(call: AtenCall) -> bool:
    return not is_own(call.key) and torch_private.has_stock_kernel(call.key, get_overrides().dispatch_key)


def stock_error(call: AtenCall) -> Exception | None:
    """What stock raises, or the reference where stock has no kernel."""
    return _run(call, AtenCall.__call__ if _has_stock(call) else _by_reference).error


def check_call(call: AtenCall, reference_device: str | None = None) -> Outcome:
    """Raises AssertionError, naming the call, unless our kernel does what stock does. The library must be off."""
    try:
        return _check(call, reference_device)
    except AssertionError as failure:
        raise AssertionError(f"{call}: {failure}") from failure.__cause__


def _check(call: AtenCall, reference_device: str | None) -> Outcome:
    has_stock = _has_stock(call)
    stock = _run(call, AtenCall.__call__ if has_stock else _by_reference)
    lacks_dtype = flag_gems.device == "cpu" and "not implemented for" in str(stock.error)
    if lacks_dtype and call.key in hooks.REFERENCES:
        stock, has_stock, lacks_dtype = _run(call, _by_reference), False, False
    ours = _run(call, _enabled(stock.outputs))
    counts = flag_gems.stats().get(call.key)
    decline = "never reached" if counts is None else next(iter(counts.reasons), None)
    if isinstance(ours.error, notices.KernelFailureWarning):
        raise AssertionError(str(ours.error)) from ours.error
    if stock.error is not None:
        # Stock's CPU kernels lack some dtypes that its GPU kernels have, and a planner follows the GPU.
        assert ours.error is not None or lacks_dtype, f"we returned a result, but stock raises {stock.error!r}"
        return Outcome(False, decline, is_rejected=ours.error is not None)
    if ours.error is not None:
        is_documented = decline in hooks.EXPECTED_DECLINES.get(DECLARED[call.key].name, ())
        if (call.declined or is_documented) and not has_stock:
            return Outcome(True, decline)
        raise AssertionError(f"we raised {ours.error!r}") from ours.error
    _check_effects(call, ours, stock, has_stock)
    if decline is None:
        _check_memory(call, ours)  # not of a declined call: some stock kernels give an `out=` new strides
        _check_values(call, ours, stock, reference_device)
        _check_replays(call, ours)
    return Outcome(True, decline)


def _check_effects(call: AtenCall, ours: _Run, stock: _Run, has_stock: bool) -> None:
    mine, theirs = torch_private.tree_leaves(ours.returned), torch_private.tree_leaves(stock.returned)
    assert [each is None for each in mine] == [each is None for each in theirs], "results are defined unlike stock's"
    assert all(a == b for a, b in zip(mine, theirs) if not isinstance(a, torch.Tensor)), f"returned {mine}"
    for position, (a, b) in enumerate(zip(ours.outputs, stock.outputs)):
        try:
            compare.assert_same_layout(a, b, strides=has_stock)
        except AssertionError as failure:
            raise AssertionError(f"result {position}: {failure}") from None
    assert all(a or not b for a, b in zip(ours.bumped, stock.bumped)), "a written tensor's version did not move"


def _check_memory(call: AtenCall, ours: _Run) -> None:
    # Put what we wrote into fresh copies. Then the storages must be equal: inputs, and the gaps in strided outputs.
    expected = call.copy()
    for before, after in zip(expected.written, ours.call.written):
        if before.shape == after.shape and before.numel():
            distinct = tuple(slice(None) if stride else slice(1) for stride in before.stride())
            before[distinct] = after[distinct]
    pairs = [
        (a, b) for a, b in zip(expected.tensors, ours.call.tensors) if a.shape == b.shape and a.numel() and a.data_ptr()
    ]
    storages = [[each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage()) for each in pair] for pair in pairs]
    assert all(torch.equal(*pair) for pair in compare.fetch(storages)), (
        "an input, or memory beside an output, was overwritten"
    )


def _check_values(call: AtenCall, ours: _Run, stock: _Run, reference_device: str | None) -> None:
    how = _by_reference if call.key in hooks.REFERENCES else AtenCall.__call__
    exact = _run(call.in_float64(reference_device), how)
    has_exact = exact.error is None and [t.shape for t in exact.outputs] == [t.shape for t in stock.outputs]
    exacts = exact.outputs if has_exact else stock.outputs
    if call.key in hooks.COMPARISONS:
        return hooks.COMPARISONS[call.key](call, ours.outputs, stock.outputs, exacts)
    inputs = tensors_in(call.arguments[: call.schema.inputs])
    fetched, *results = compare.fetch([inputs, ours.outputs, stock.outputs, exacts])
    for position, (a, b, c) in enumerate(zip(*results)):
        try:
            compare.assert_accurate(a, b, c, compare.cancellation(fetched, a), call.tolerance)
        except AssertionError as failure:
            raise AssertionError(f"result {position}: {failure}") from None


def _check_replays(call: AtenCall, first: _Run) -> None:
    """The cached plan, and the Python replay beside the native one, must give the first call's bits."""
    interpreted = flag_gems.device == "cpu"
    if interpreted and any(each.numel() > _LARGEST_TO_REPEAT for each in (*call.tensors, *first.outputs)):
        return
    ways = {"replayed": _enabled(first.outputs)}
    if get_overrides().launcher.name == "native" and not DECLARED[call.key].composed:
        ways["the Python replay"] = _by_python_replay
    for name, how in ways.items():
        again = _run(call, how)
        if again.error is not None:
            raise AssertionError(f"{name}: raised {again.error!r}") from again.error
        if interpreted or call.key not in hooks.NONDETERMINISTIC:
            # What lies in CPU memory beside a GPU result, such as attention's unused seed, is not ours to fill.
            pairs = [[a, b] for a, b in zip(first.outputs, again.outputs) if a.device.type == flag_gems.device]
            assert all(compare.same_bits(a, b) for a, b in compare.fetch(pairs)), (
                f"{name}: other bits than the first call's"
            )
