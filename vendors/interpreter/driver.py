"""Launching in Triton's interpreter."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private, triton_private
from flag_gems.runtime.devices.capabilities import CPU_CAPABILITIES
from flag_gems.runtime.devices.driver import Driver, Hardware, LoadedKernel
from flag_gems.runtime.planning import plan
from flag_gems.runtime.planning.dtypes import TRITON_NAMES
from flag_gems.runtime.planning.operands import Descriptor
from flag_gems.runtime.planning.plan import Launch
from flag_gems.runtime.planning.variants import Variant, constant
from flag_gems.vendors.interpreter.execute import execute
from flag_gems.vendors.interpreter.native import NativeTable

# Few SMs, so that small tensors reach the paths that split work among them.
HARDWARE = Hardware(sm_count=4, shared_memory=232448)

# Those of NVIDIA's and AMD's backends that a launch may set. They have no effect here.
_COMPILER_OPTIONS = """num_warps num_stages num_ctas maxnreg debug enable_fp_fusion enable_reflect_ftz launch_pdl
launch_cooperative_grid ptx_options waves_per_eu matrix_instr_nonkdim kpack schedule_hint""".split()


def _lower(value: Any, is_constant: bool, flat: list[Any]) -> Any:
    """As `variants.lower`, for real tensors and with Triton's own types for numbers."""
    if is_constant or not isinstance(value, (torch.Tensor, int, float, tuple)):
        return constant(value)
    if isinstance(value, tuple):
        return triton_private.rebuild(value, [_lower(item, False, flat) for item in value])
    if isinstance(value, torch.Tensor):
        flat.append(value.data_ptr())
        return f"*{TRITON_NAMES[value.dtype]}"
    flat.append(value)
    if isinstance(value, (bool, float)):
        return "i1" if isinstance(value, bool) else "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64"


class InterpreterDriver(Driver):
    capabilities = CPU_CAPABILITIES
    native_source = Path(__file__).with_name("launch.cpp")
    prefers_native = False  # it would save nothing here, and only the Python replay checks memory accesses

    def __init__(self) -> None:
        super().__init__()
        self.numbered_kernels: list[LoadedKernel] = []
        self.table = NativeTable(self)

    def hardware(self, index: int) -> Hardware:
        return HARDWARE

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        if unknown := [name for name, _ in variant.options if name not in _COMPILER_OPTIONS]:
            raise TypeError(f"{variant.name} has no parameter or option {unknown[0]!r}")
        return LoadedKernel(variant)

    def launcher(self, launch: Launch) -> tuple[Callable[..., None], tuple[Any, ...]]:
        tensors = [what.tensor if source == plan.DESCRIPTOR else what for source, what in launch.parameters]
        spans = {
            position: tensor.extent * tensor.itemsize
            for position, tensor in enumerate(tensors)
            if launch.parameters[position][0] in (plan.POINTER, plan.DESCRIPTOR)
        }
        return functools.partial(execute, launch.kernel.variant), (launch.grid, spans)

    def launch_as_triton(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        declared = triton_private.parameters_of(kernel)
        named = {each.name: each.default for each in declared if each.default is not inspect.Parameter.empty}
        named |= dict(zip(kernel.arg_names, args), **kwargs)
        if missing := [each.name for each in declared if each.name not in named]:
            raise TypeError(f"{kernel.fn.__name__} lacks the argument {missing[0]!r}")
        flat: list[Any] = []
        signature = tuple(_lower(named[each.name], each.is_constexpr, flat) for each in declared)
        sizes = (*(grid(named) if callable(grid) else grid), 1, 1)[:3]
        if not warmup:
            execute(Variant(kernel, kernel.fn.__name__, signature, ()), sizes, None, *flat, poisons=False)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Filled with NaN or -1, so that an element that no kernel writes shows."""
        tensor = torch_private.empty_strided_cpu(shape, strides, dtype)
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
        return tensor

    def reserve_random(self, generator: torch.Generator, increment: int) -> tuple[int, int, int, int]:
        """The CPU's generator is no Philox generator: each call draws a seed from it."""
        seed = torch_private.empty_strided_cpu((), (), torch.int64)
        _stock_random.call_boxed(torch_private.keyset("CPU"), seed, generator=generator)
        return ctypes.c_int64.from_address(seed.data_ptr()).value, 0, 0, 0

    def native_table(self) -> int:
        return self.table.address

    def native_kernel(self, kernel: LoadedKernel) -> list[int]:
        self.numbered_kernels.append(kernel)
        return [len(self.numbered_kernels) - 1]

    def native_descriptor(self, kernel: LoadedKernel, position: int, descriptor: Descriptor) -> list[int]:
        return [len(descriptor.block), *descriptor.block]


_stock_random = torch.library.get_kernel("aten::random_", "CPU")


def make_driver() -> InterpreterDriver:
    return InterpreterDriver()
