"""Watches the torch functions that code calls, and repeats each in float64 without its casts.

Only functions that move elements, and analytic ones, pass. Code that is made of those equals a formula everywhere if
it does at one random point. A function with a kink, such as a clamp, is listed for the matcher to account for.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flag_gems.models.recognition.sizes import FreeSize, Unrecognised, marked

_PLAIN = frozenset("dtype device ndim dim is_floating_point is_complex promote_types result_type".split())
_CASTS = frozenset("to type type_as float double half bfloat16".split())
_MOVES = frozenset(
    """
    view reshape view_as reshape_as unsqueeze squeeze flatten unflatten transpose permute movedim expand expand_as T
    contiguous clone chunk split narrow unbind cat concat concatenate stack repeat repeat_interleave tile roll flip
    getitem setitem view_as_complex view_as_real real imag complex zeros_like empty_like
    """.split()
)
_ANALYTIC = frozenset(
    """
    add sub rsub mul multiply div truediv rdiv rtruediv divide neg pow square sqrt rsqrt reciprocal mean sum var std
    norm linalg_norm linalg_vector_norm sigmoid tanh erf exp silu gelu softmax layer_norm rms_norm addcmul linear matmul
    """.split()
)
_KINKS = frozenset("relu softplus clamp clip clamp_min clamp_max topk gather scatter masked_fill bool invert".split())
# Autocast runs these in float32.
_WIDENED = frozenset(
    """
    pow square rsqrt reciprocal rdiv rtruediv sum norm linalg_norm linalg_vector_norm exp softmax layer_norm rms_norm
    """.split()
)
_LARGEST_CONSTANT = 1e3  # a smooth step or cap further out would hide from the examples


class Step(NamedTuple):
    """A call of a function or of a child, with its tensors in float64."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    dtype: torch.dtype = torch.float32  # that the code gave the first argument of a function


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """With `function` applied to what its tuples, lists and dicts hold."""
    if isinstance(value, dict):
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, (tuple, list)) and not hasattr(value, "_fields"):
        return (list if isinstance(value, list) else tuple)([mapped(function, each) for each in value])
    return function(value)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from flattened(each)
    else:
        yield value


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def check_gradients() -> None:
    if not torch.is_grad_enabled():
        raise Unrecognised("it stops gradients, or has a backward pass of its own")


def _default_epsilon(dtype: torch.dtype) -> float:
    """Releases differ: that of the input's dtype, or of float32."""
    is_coarse = torch.nn.functional.rms_norm(torch.full((1,), 1e-2, dtype=dtype), (1,)) < 0.9
    return torch.finfo(dtype if is_coarse or dtype.itemsize > 4 else torch.float32).eps


def name_of(func: Any) -> str:
    """The same for a function, its method, its operator and its in-place form."""
    name = (func.__self__.__name__ if func.__name__ == "__get__" else func.__name__).strip("_")
    is_operator = name[1:] in ("add", "sub", "mul", "div", "truediv") and name[0] in "ir" and name not in _ANALYTIC
    return name[1:] if is_operator else name


class Recorder(TorchFunctionMode):
    moves, analytic = _MOVES, _ANALYTIC
    follows_loops = False

    def __init__(self, leaf: Callable[..., Tensor]) -> None:
        super().__init__()
        self._leaf = leaf
        self._exact: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the tensor that the code sees
        self._dtypes = {torch.float32, torch.float64, torch.complex64, torch.complex128}
        self._widths: set[float] = set()
        self.steps: list[Step] = []
        self.kinks: list[Step] = []
        self.constants: list[float] = []
        self.roundings: list[Tensor] = []  # the values that are cast to fewer bits
        self.heeds_autocast = False
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def introduce(self, exact: Tensor, dtype: torch.dtype) -> Tensor:
        """A tensor for the code, which stands for `exact`."""
        seen = exact.to(dtype, copy=True)
        self._exact[id(seen)] = seen, exact.clone()
        self._dtypes.add(dtype)
        self._widths.update(exact.shape[-1:])
        return seen

    def exact(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._exact:
                raise Unrecognised("it uses a tensor that is neither an argument nor an attribute")
            return self._exact[id(value)][1]
        return operator.index(value) if isinstance(value, FreeSize) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _PLAIN or self._is_paused:
            return func(*args, **kwargs)
        if name in ("shape", "size", "numel", "len"):
            return self._size(name, *args, **kwargs)
        if name == "dropout":
            return self._dropout(*args, **kwargs)
        is_move = name in self.moves
        if not (is_move or name in self.analytic or name in _CASTS or name in _KINKS) or func.__name__ == "__bool__":
            raise Unrecognised(f"it uses {name}")
        check_gradients()
        if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
            kwargs = {**kwargs, "eps": _default_epsilon(args[0].dtype)}
        exact_args, exact_kwargs = mapped(self.exact, args), mapped(self.exact, kwargs)
        self._inspect(name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _CASTS:
            return self._cast(args[0], result)
        before = () if is_move else mapped(lambda each: each.clone() if isinstance(each, Tensor) else each, exact_args)
        if exact_kwargs.get("dtype") is not None:
            self._check_dtype(exact_kwargs["dtype"])
            exact_kwargs["dtype"] = torch.float64
        exact = func(*exact_args, **exact_kwargs)
        for seen, value in zip(flattened(result), flattened(exact)):
            if isinstance(seen, Tensor):
                self._exact[id(seen)] = seen, value
        if not is_move:
            self.steps.append(step := Step(name, before, exact_kwargs, exact, getattr(args[0], "dtype", torch.float32)))
            self.kinks += [step] if name in _KINKS else []
        return result

    def _inspect(self, name: str, args: Any, kwargs: Any) -> None:
        operands = list(flattened((args, kwargs)))
        if name in self.analytic:
            numbers = [each for each in operands if type(each) is int or isinstance(each, float)]
            if any(abs(each) > _LARGEST_CONSTANT and each not in self._widths for each in numbers):
                raise Unrecognised("it has a constant that only large values would show")
            self.constants += numbers
            self.heeds_autocast |= name in _WIDENED and any(getattr(each, "itemsize", 0) == 2 for each in operands[:1])
        elif name in ("split", "narrow"):
            dim = kwargs.get("dim", (*args, 0)[2 if name == "split" else 1])
            if dim not in (-1, args[0].ndim - 1):
                raise Unrecognised("it treats some tokens differently from others")
        elif name in ("getitem", "setitem"):
            _check_slices(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in self._dtypes or not (dtype.is_floating_point or dtype.is_complex):
            raise Unrecognised(f"it rounds to {dtype}")

    def _cast(self, source: Tensor, result: Tensor) -> Tensor:
        if result is not source:
            self._check_dtype(result.dtype)
            self._exact[id(result)] = result, _widened(self.exact(source))
            self.roundings += [self.exact(source).clone()] if result.itemsize < source.itemsize else []
        return result

    def _size(self, name: str, x: Tensor, dim: int | None = None) -> Any:
        if name == "len":
            raise Unrecognised("what it computes depends on the size of its input")
        if name == "numel":
            return x.numel() if x.ndim < 2 else FreeSize(x.numel())
        return torch.Size(marked(x.shape)) if dim is None else marked(x.shape)[dim]

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._leaf("", None, input, p=p) if training and p else input


def _check_slices(x: Tensor, index: tuple[Any, ...]) -> None:
    """`x[:, :4096]` changes nothing in a short example."""
    dims = [each for each in index if each is not None]
    reaches_last = dims and (len(dims) == x.ndim or any(each is Ellipsis for each in dims[:-1]))
    for each in dims[:-1] if reaches_last else dims:
        bounds = (each.start, each.stop) if isinstance(each, slice) else ()
        if any(type(bound) is int and bound for bound in bounds):
            raise Unrecognised("it treats some tokens differently from others")
