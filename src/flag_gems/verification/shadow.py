"""Repeats one call of a workload in stock, on copies, and says how our result disagrees."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Iterator
from typing import Any

import torch

from flag_gems.accuracy import agreement, compare
from flag_gems.accuracy.agreement import Allowance, pieces
from flag_gems.harness.calls import AtenCall, tensors_in
from flag_gems.harness.workers import is_out_of_memory
from flag_gems.runtime import device
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import DECLARED, is_own
from flag_gems.runtime.planning import ambient
from flag_gems.runtime.planning.dtypes import HALVES
from flag_gems.testing import hooks
from flag_gems.verification import copies

MOST_TO_COPY = 2**30  # bytes; beyond it, large operands that the call only reads are shared with stock
MOST_IN_FLOAT64 = 2**31  # bytes; beyond it, stock's own precision has to do
_SMALL = 2**20
_DEFAULT_RTOL = {torch.float32: 2**-14, torch.float64: 2**-36}
_ROUND_ON_THE_WAY = ("attention", "fused")  # families whose kernels keep intermediate values in half precision
_HAVE_STEPS = ("pointwise", "foreach", "spatial")  # such as floor, where a perturbed input may change a result wholly
_USE_TF32 = {"attention": "matmul_tf32", "fused": "matmul_tf32", "matmul": "matmul_tf32", "conv": "conv_tf32"}


class Unchecked(Exception):
    """The call cannot be checked. The reason is counted, so it holds no size."""


class Shadow:
    """Made before the call. Both that and `check` must run on a thread that uses stock."""

    def __init__(self, call: AtenCall, rtol: float | None, atol: float) -> None:
        self._call, self._rtol, self._atol = call, rtol, atol
        self._family = DECLARED[call.key].family
        self._has_stock = not is_own(call.key) and torch_private.has_stock_kernel(call.key, device.dispatch_key)
        self._narrowest = max((each.dtype for each in call.tensors if each.dtype in HALVES), key=_eps, default=None)
        if not self._has_stock and call.key not in hooks.REFERENCES:
            raise Unchecked("it has neither a stock kernel nor a reference")
        if "dropout_p" in call.schema.names and call.arguments[call.schema.names.index("dropout_p")]:
            raise Unchecked("stock cannot draw the same dropout mask")
        regions, room = copies.regions(call), copies.room()
        copies_all = sum(each.size for each in regions) <= min(MOST_TO_COPY, room // 8)
        if sum(each.size for each in regions if each.is_written) > room // 4:
            raise Unchecked("there is no memory for a copy")
        self.before = copies.copy(call, lambda each: copies_all or each.is_written or each.size <= _SMALL)
        self._generator = self._find_generator()
        self._random_state: Any = self._generator and self._generator.get_state()

    def _find_generator(self) -> torch.Generator | None:
        if torch.Tag.nondeterministic_seeded not in self._call.schema.overload.tags or self._family == "attention":
            return None
        driver = get_backend_state().driver
        given = [each for each in self._call.arguments if isinstance(each, torch.Generator)]
        return given[0] if given else driver.default_generator(driver.current_device())

    def check(self, returned: Any) -> str | None:
        """What is wrong with the call that returned `returned`, if anything."""
        if overwritten := self._overwritten():
            return f"it overwrote its input `{overwritten}`"
        try:
            theirs, stock = self._run_stock()
        except Exception as error:
            if not self._has_stock or is_out_of_memory(error) or isinstance(error, NotImplementedError):
                raise
            return f"it returned a result, but stock raises {type(error).__name__}: {first_line(error)}"
        mine, theirs = torch_private.tree_leaves(returned), torch_private.tree_leaves(theirs)
        if [each is None for each in mine] != [each is None for each in theirs]:
            return "other results are None than stock's"
        if any(a != b for a, b in zip(mine, theirs) if not isinstance(a, torch.Tensor)):
            return "it returned other numbers than stock"
        ours = self._call.outputs(returned)
        for position, (a, b) in enumerate(zip(ours, stock)):
            try:
                compare.assert_same_layout(a, b, strides=self._has_stock)
            except AssertionError as failure:
                return f"result {position}: {failure}"
        return self._check_values(ours, stock)

    def _overwritten(self) -> str | None:
        """The name of an argument that has changed, and shares no memory with one that may."""
        only_read = {
            id(each) for region in copies.regions(self._call) if not region.is_written for each in region.tensors
        }
        for name, now, then in zip(self._call.schema.names, self._call.arguments, self.before.arguments):
            for a, b in zip(tensors_in(now), tensors_in(then)):
                if id(a) in only_read and a.data_ptr() != b.data_ptr():
                    if not all(compare.same_bits(a[index], b[index]) for index in pieces(a.shape)):
                        return name
        return None

    def _run_stock(self) -> tuple[Any, list[torch.Tensor]]:
        try:
            return self._run(copies.copy(self.before, lambda region: region.is_written))
        except NotImplementedError:  # stock's CPU kernels lack some dtypes
            if not self._has_stock or self._call.key not in hooks.REFERENCES:
                raise
        self._has_stock = False
        return self._run_stock()

    def _run(self, call: AtenCall, by_reference: bool = False) -> tuple[Any, list[torch.Tensor]]:
        with self._same_random_numbers(call) as call:
            returned = hooks.REFERENCES[call.key](*call.arguments) if by_reference or not self._has_stock else call()
        return returned, call.outputs(returned)

    @contextlib.contextmanager
    def _same_random_numbers(self, call: AtenCall) -> Iterator[AtenCall]:
        generator, names = self._generator, call.schema.names
        if generator is None:
            yield call
        elif "generator" in names:
            private = torch.Generator(generator.device).set_state(self._random_state)
            yield call.but(arguments=tuple(private if n == "generator" else a for n, a in zip(names, call.arguments)))
        else:
            present = generator.get_state()
            generator.set_state(self._random_state)
            try:
                yield call
            finally:
                generator.set_state(present)

    def _check_values(self, ours: list[torch.Tensor], stock: list[torch.Tensor]) -> str | None:
        """From the cheapest test to the most expensive: most results pass the first."""
        doubtful = [
            position
            for position, (a, b) in enumerate(zip(ours, stock))
            if a.is_floating_point() or self._family != "attention"  # its integers are unused seeds
            if not agreement.is_close(a, b, self._allowance(a.dtype))
        ]
        if not doubtful:
            return None
        if self._generator is not None:
            return self._by_own_comparison(ours, stock, stock)
        exact, perturbed = self._references(stock)
        for position in doubtful:
            a, b, c, d = (each[position] for each in (ours, stock, exact, perturbed))
            step = self._arithmetic_error(a.dtype)
            # For what cancels inside a function, as in 1 + erf(x). Without float64, stock's own share of it is unknown.
            allowed = self._allowance(a.dtype, step * agreement.typical_size(c, 1.0 if exact is stock else 0.5))
            jump = 1024 * step * self._largest_input() if self._family in _HAVE_STEPS else math.inf
            if problem := agreement.disagreement(a, b, c, d, allowed, jump if exact is not stock else math.inf):
                # These two families' comparisons only add an absolute tolerance, which would hide small gradients.
                has_own = self._call.key in hooks.COMPARISONS and self._family not in ("attention", "softmax")
                if has_own and not self._by_own_comparison(ours, stock, exact):
                    return None
                return f"result {position}: {problem}"
        return None

    def _by_own_comparison(self, *results: list[torch.Tensor]) -> str | None:
        """The suite's, for an op with several right answers: ties, or random numbers."""
        if self._call.key not in hooks.COMPARISONS:
            raise Unchecked("its random numbers are not stock's")
        if 100 * sum(each.numel() for each in (*results[0], *self._call.tensors)) > max(copies.room() // 2, _SMALL):
            raise Unchecked("there is no memory for the comparison")
        try:
            hooks.COMPARISONS[self._call.key](self.before, *results)
        except AssertionError as failure:
            return " ".join(str(failure).split())
        return None

    def _references(self, stock: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The exact results, and those for inputs that are off by a rounding error."""
        tensors = self._call.tensors
        size = 8 * sum(each.numel() for each in (*tensors, *stock, *stock))
        if self._family == "attention":  # the reference holds several tensors of scores
            size += 8 * 5 * math.prod(tensors[0].shape[:-1]) * max(each.shape[-2] for each in tensors[:3])
        if device.support_fp64 and size <= min(MOST_IN_FLOAT64, copies.room() // 4):
            by_reference = self._call.key in hooks.REFERENCES
            with contextlib.suppress(Exception):  # the op has no float64 form, or that runs out of memory
                exact = self._run(self.before.in_float64(), by_reference)[1]
                if [each.shape for each in exact] == [each.shape for each in stock]:
                    return exact, self._run(self._perturbed(self.before.in_float64()), by_reference)[1]
        return stock, self._run(self._perturbed(copies.copy(self.before)))[1]

    def _perturbed(self, call: AtenCall) -> AtenCall:
        """Moves each float of `call`, in place, by as much as a right kernel's roundings may."""
        generator = torch.Generator(device.name).manual_seed(0)
        for tensor, original in zip(call.tensors, self.before.tensors):
            if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.device.type != device.name:
                continue
            share = max(self._perturbation(original.dtype), _eps(tensor.dtype))
            distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
            for part in (distinct[index] for index in pieces(distinct.shape)):
                moved = torch.empty_like(part).uniform_(-share, share, generator=generator).mul_(part)
                part += moved.masked_fill_(~(part.abs() < min(1e30, torch.finfo(part.dtype).max)), 0)  # masks stay
        if any(each.dtype is torch.float64 for each in self.before.tensors):
            return call
        # Kernels hold numbers in float32, which shows in 1 - beta.
        return call.but(arguments=tuple(_in_float32(each) if type(each) is float else each for each in call.arguments))

    def _perturbation(self, dtype: torch.dtype) -> float:
        if dtype.itemsize == 1:
            return 2**-10  # tensor cores keep about 14 bits of a sum of fp8 products
        if dtype in HALVES and self._family in _ROUND_ON_THE_WAY:
            return _eps(dtype) / 2
        return max(self._bits_lost(dtype), self._arithmetic_error(dtype))

    def _arithmetic_error(self, dtype: torch.dtype) -> float:
        """Some steps of arithmetic in the type that `dtype` is computed in."""
        return 2**-48 if dtype is torch.float64 else 2**-18 if dtype is torch.float32 else 2**-16

    def _bits_lost(self, dtype: torch.dtype) -> float:
        """The relative error of a kernel that may keep less than float32's precision, as stock's does on a GPU."""
        if dtype is not torch.float32 or self._narrowest:
            return 0.0
        if device.name != "cpu" and self._family in _USE_TF32 and ambient.READERS[_USE_TF32[self._family]]():
            return 2**-10
        return 2**-14 if self._call.key.startswith("_fused_adam") else 0.0  # in 1 - beta**step

    def _allowance(self, dtype: torch.dtype, floor: float = 0.0) -> Allowance:
        if dtype not in compare.ROUNDING:
            return Allowance(0, 0)
        relative = max(2 * compare.ROUNDING[dtype], _DEFAULT_RTOL.get(dtype, 0) if self._rtol is None else self._rtol)
        if self._narrowest and self._family in _ROUND_ON_THE_WAY:
            relative = max(relative, 2 * _eps(self._narrowest))
        relative = max(relative, 4 * self._bits_lost(dtype))
        limits = torch.finfo(dtype)
        # A GPU may flush float32's subnormal numbers, which are also bfloat16's.
        underflow = limits.tiny if limits.tiny < 1e-30 else 2 * limits.tiny * limits.eps
        return Allowance(relative, self._atol + underflow + floor)

    def _largest_input(self) -> float:
        floats = [each for each in self.before.tensors if each.is_floating_point()]
        parts = (each[index].double().abs().nan_to_num(0, 0) for each in floats for index in pieces(each.shape))
        return max((part.max().item() for part in parts), default=math.inf)


def _in_float32(value: float) -> float:
    return ctypes.c_float(value).value


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
