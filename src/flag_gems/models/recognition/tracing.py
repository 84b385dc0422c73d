"""Runs a specimen on small random tensors on the CPU, with random weights and with its children as leaves."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from flag_gems.models.recognition.recording import Recorder, Step, check_gradients, flattened, mapped
from flag_gems.models.recognition.sizes import FreeSize, Unrecognised
from flag_gems.models.recognition.specimen import Leaf, Specimen
from flag_gems.runtime.concurrency import interrupts

T = TypeVar("T")
_TOLERANCE = 2e-9  # constants such as sqrt(2 / pi) are often written with nine digits


class Example(NamedTuple):
    """Stands for a tensor among the arguments of a trace."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    transposed: bool = False  # in memory, dims 1 and 2 have changed places
    values: Tensor | None = None  # if they are not to be random


class Trace(NamedTuple):
    """All tensors but those of `seen` are in float64, and were never rounded."""

    inputs: list[Tensor]  # one for each `Example`
    tensors: dict[str, Tensor]  # the module's own, by name
    calls: list[Step]  # of leaves, which return random tensors. `functional.dropout` is one, with an empty name
    result: Any
    seen: Any  # the result in the dtypes and strides that the code gave it
    steps: list[Step]  # the arithmetic
    kinks: list[Step]  # the steps that are not analytic, which a match must account for
    constants: list[float]  # the numbers in the analytic steps
    roundings: list[Tensor]
    heeds_autocast: bool  # autocast would widen one of the steps


def agree(a: Any, b: Tensor) -> bool:
    """Whether two float64 tensors are equal, to within a small part of each row's largest element."""
    if not isinstance(a, Tensor) or a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool(((a - b).abs() <= _TOLERANCE * b.abs().amax(-1, keepdim=True)).all())


def isolated(function: Callable[..., T], *args: Any) -> T | str:
    """`function(*args)`, or the message of `Unrecognised`.

    It runs on a new thread, which has none of the caller's modes: autocast, no_grad, a default device, fake tensors.
    """
    with interrupts.deferred(), ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(function, *args).result()
        except Unrecognised as reason:
            return str(reason)
        except Exception as error:  # shapes and attributes that no matcher expects
            return f"comparing it with our formulas raised {type(error).__name__}"


def _random(example: Example, generator: torch.Generator, spreads: bool = True) -> Tensor:
    """Rows range from 1e-6, where an epsilon matters, to 100, where a soft cap does."""
    shape, dtype, transposed, given = example
    if given is not None:
        return given
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(5, shape, generator=generator)
    values = torch.randn(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    if spreads and len(shape) > 1:
        values *= torch.logspace(-6, 2, math.prod(shape[:-1]), dtype=torch.float64).view(*shape[:-1], 1)
    elif len(shape) > 1:  # a matmul with it keeps those sizes
        values /= math.sqrt(shape[-1])
    return values.transpose(1, 2).contiguous().transpose(1, 2) if transposed else values


def trace(
    specimen: Specimen,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    training: bool = False,
    tensors: dict[str, Example | None] | None = None,
    answers: dict[str, Callable[..., Any]] | None = None,
    shrunk: dict[int, int] | None = None,
    make_recorder: Callable[[Callable[..., Any]], Recorder] = Recorder,
) -> Trace:
    """Call the specimen with a random tensor for each `Example`. Raises `Unrecognised`: call it inside `isolated`.

    `tensors` replaces the float32 stand-ins for the module's own. A leaf returns one tensor like its first argument,
    with rows of its `out_features`, unless `answers[name](*args, **kwargs)` describes its result in `Example`s.
    An attribute that equals a key of `shrunk` becomes its value, which may size a tensor and do nothing else.
    """
    generator = torch.Generator().manual_seed(0)
    inputs: list[Tensor] = []
    own: dict[str, Tensor] = {}
    calls: list[Step] = []
    given: list[tuple[Tensor, Tensor]] = []

    def make(example: Any, kept: list[Tensor], spreads: bool = True) -> Any:
        if not isinstance(example, Example):
            return example
        kept.append(exact := _random(example, generator, spreads))
        return recorder.introduce(exact, example.dtype)

    def leaf(name: str, width: int | None, /, *args: Any, **kwargs: Any) -> Any:
        check_gradients()
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting():
            raise Unrecognised("it sets autocast for a child")
        with recorder.paused():
            exact = mapped(
                lambda each: each.clone() if isinstance(each, Tensor) else each, mapped(recorder.exact, (args, kwargs))
            )
            if name in (answers or {}):
                answer = (answers or {})[name](*args, **kwargs)
            elif args and isinstance(args[0], Tensor):
                answer = Example((*args[0].shape[:-1], width or args[0].shape[-1]), args[0].dtype)
            else:
                raise Unrecognised(f"it gives {name} no tensor by position")
            result = mapped(lambda each: make(each, []), answer)
            values = mapped(lambda each: recorder.exact(each).clone() if isinstance(each, Tensor) else each, result)
            calls.append(Step(name, exact[0], exact[1], values))
        return result

    def stand_in(blank: Any, path: str) -> Any:
        if isinstance(blank, Tensor):
            example = (tensors or {}).get(path, Example(tuple(blank.shape)))
            if example is None:
                return None
            seen = make(example, kept := [], False)  # type: ignore[var-annotated]
            own[path] = kept[0]
            given.append((seen, kept[0]))
            return seen
        if shrunk and type(blank) is int and blank in shrunk:
            return FreeSize(shrunk[blank])
        if not isinstance(blank, (nn.Module, SimpleNamespace)):
            return blank
        copy = SimpleNamespace() if isinstance(blank, SimpleNamespace) else object.__new__(type(blank))
        for name, value in vars(blank).items():
            is_bound = inspect.ismethod(value)
            vars(copy)[name] = (
                MethodType(value.__func__, copy) if is_bound else stand_in(value, f"{path}.{name}".lstrip("."))
            )
        if isinstance(blank, nn.Module):
            vars(copy).update(training=training, _call_impl=copy.forward)  # without global hooks
        if isinstance(blank, Leaf):
            vars(copy)["answer"] = functools.partial(
                leaf, path, (shrunk or {}).get(width := blank.widths[1] or 0, width)
            )
        return copy

    recorder = make_recorder(leaf)
    specimen.check_pure(recorder.follows_loops)
    function = getattr(stand_in(specimen.blank, ""), specimen.method) if specimen.is_module else specimen.blank
    args, kwargs = mapped(lambda each: make(each, inputs), (args, kwargs or {}))
    given += zip([each for each in flattened((args, kwargs)) if isinstance(each, Tensor)], inputs)
    try:
        with recorder:
            seen = function(*args, **kwargs)
    except Exception as error:  # the code is anyone's, and the examples may not suit it
        raise Unrecognised(f"tracing it raised {type(error).__name__}") from error
    if not all(torch.equal(recorder.exact(each), exact) for each, exact in given):
        raise Unrecognised("it overwrites an argument or a weight")
    found = (recorder.steps, recorder.kinks, recorder.constants, recorder.roundings, recorder.heeds_autocast)
    return Trace(inputs, own, calls, mapped(recorder.exact, seen), seen, *found)
