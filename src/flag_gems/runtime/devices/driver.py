"""How plans reach a device. `generic_driver` serves any vendor that does not subclass one of the drivers here."""

from __future__ import annotations

import atexit
import functools
import json
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from flag_gems.runtime.adapters import torch_private, triton_cache, triton_private
from flag_gems.runtime.background.client import BACKGROUND
from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.devices.capabilities import (
    CPU_CAPABILITIES,
    CPU_STOCK,
    CUDA_STOCK,
    GPU_CAPABILITIES,
    Capabilities,
    StockConventions,
)
from flag_gems.runtime.devices.compiling import Compiler
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.operands import Descriptor
from flag_gems.runtime.planning.plan import Launch
from flag_gems.runtime.planning.variants import Variant
from flag_gems.runtime.vendor import Vendor

STREAM = object()  # stands for the current stream among a launcher's leading arguments
_USUAL_SHARED_MEMORY = 65536  # to size tiles by, where Triton reports none


@dataclass(frozen=True)
class Hardware:
    """What planners may know about the device."""

    sm_count: int  # streaming multiprocessors, or compute units or cores
    shared_memory: int  # bytes for one program
    threads_per_sm: int = 2048
    warp_size: int = 32
    has_tf32: bool = True
    has_int64: bool = True  # in memory


@dataclass(eq=False)
class LoadedKernel:
    """A variant that is ready to launch on one device. Kernels are never unloaded."""

    variant: Variant
    compiled: Any = None
    function: int = 0
    scratch_per_program: int = 0
    launcher: Any = None  # made by the first Python replay
    native_words: Sequence[int] = ()  # set by the first native replay


class Driver:
    device_type = "cpu"
    native_source: Path | None = None  # implements native/driver.h; without it only the Python replay runs
    prefers_native = True
    has_random = True  # whether `reserve_random` ever succeeds
    compiles_ahead = False  # whether a process without the device can compile for it
    has_stocks_bits = False  # whether the ops of background/same_bits.py were checked on such a device
    awaits_native = False  # set while the Python replay stands in for a native one that is being built
    vendor: Vendor | None = None

    def __init__(self) -> None:
        self.kernels: dict[Any, LoadedKernel] = {}

    def serve(self, vendor: Vendor) -> None:
        """Called once, before anything is planned."""
        self.vendor = vendor
        if not (vendor.support_fp64 and vendor.support_int64):
            self.native_source = None  # the native replay passes numbers in 64 bits

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        return CPU_CAPABILITIES if self.device_type == "cpu" else GPU_CAPABILITIES

    @functools.cached_property
    def stock(self) -> StockConventions:
        return (self.vendor and self.vendor.stock) or (CPU_STOCK if self.device_type == "cpu" else CUDA_STOCK)

    def preparations(self) -> list[Callable[[], object]]:
        """What the first compilation would do, for threads that run while the ops load. They leave the device alone."""
        return []

    def attention_backend(self, target: str | None) -> SDPBackend:
        """A guess at stock's choice for half types. Asking PyTorch would fix its order of preference from then on."""
        return SDPBackend.FLASH_ATTENTION

    def hardware(self, index: int) -> Hardware:
        raise NotImplementedError

    def target(self, index: int) -> str | None:
        """The device's architecture, spelled as `Vendor.archs` expects."""
        return None

    def triton_target(self, index: int) -> Any:
        """None where kernels are not compiled."""
        return None

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        raise NotImplementedError

    def launcher(self, launch: Launch) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The function to call for `launch`, and the arguments that precede the flat parameters."""
        raise NotImplementedError

    def launch_as_triton(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """A user's `kernel[grid](*args)`, by Triton's own rules. `kwargs` holds the grid."""
        return kernel.run(*args, **kwargs)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor on the current device."""
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device_type)

    def current_device(self) -> int:
        return -1

    def current_stream(self, index: int) -> int:
        return 0

    def is_capturing(self) -> bool:
        """Whether the current stream is being recorded into a graph."""
        return getattr(getattr(self, "device_module", None), "is_current_stream_capturing", bool)()

    def device_guard(self, index: int) -> AbstractContextManager[Any]:
        return nullcontext()

    def default_generator(self, index: int) -> torch.Generator:
        return torch.default_generator

    def reserve_random(self, generator: torch.Generator, increment: int) -> tuple[int, int, int, int] | None:
        """Advance the generator and return the words of a `RandomState`, or None if that cannot be done now."""
        return None

    def native_kernel(self, kernel: LoadedKernel) -> list[int]:
        """The words that tell `native_source` how to launch `kernel`."""
        raise NotImplementedError

    def native_descriptor(self, kernel: LoadedKernel, position: int, descriptor: Descriptor) -> list[int]:
        """The words that tell `native_source` how to encode the kernel's descriptor number `position`."""
        raise Unsupported("tensor descriptors in the native replay")

    def native_table(self) -> int | None:
        """The address of a `GemsDriver` whose entries, `reserve_random` aside, replace those of `native_source`."""
        return None


class TritonDriver(Driver):
    """Compiles with Triton, and launches through Triton's launcher for the active backend."""

    compile_options: dict[str, Any] = {}
    has_stock_triton = False  # whether the backend is one of Triton's own, whose inner steps are known

    def __init__(self, device_type: str | None = None) -> None:
        super().__init__()
        self.device_type = device_type or self.device_type
        self.device_module = torch.get_device_module(self.device_type)
        self.has_random = hasattr(self.device_module, "default_generators")
        self._hardware: dict[int, Hardware] = {}
        self._compilers: dict[int, Compiler] = {}
        self._random_lock = threading.Lock()

    def _properties(self, index: int) -> Any:
        read = getattr(self.device_module, "get_device_properties", None)
        return read(index) if read else None

    def preparations(self) -> list[Callable[[], object]]:
        return [triton_cache.hash_installation] if self.has_stock_triton else []

    def compiler(self, index: int) -> Compiler:
        if index not in self._compilers:
            with self.device_guard(index):
                target = triton_private.current_target()
            self._compilers[index] = Compiler(target, self.compile_options, self.vendor, BACKGROUND.kernel_is_missing)
        return self._compilers[index]

    def triton_target(self, index: int) -> Any:
        return self.compiler(index).target

    def hardware(self, index: int) -> Hardware:
        if index not in self._hardware:
            with self.device_guard(index):
                sm_count, shared_memory = triton_private.device_limits(index)
            compiler = self.compiler(index)
            self._hardware[index] = Hardware(
                sm_count or (self.vendor and self.vendor.limits.processors) or torch.get_num_threads(),
                shared_memory or _USUAL_SHARED_MEMORY,
                getattr(self._properties(index), "max_threads_per_multi_processor", 2048),
                compiler.target.warp_size or 32,
                compiler.has_tf32 and self.device_type == "cuda",  # PyTorch's TF32 settings are about no other device
            )
        return self._hardware[index]

    def target(self, index: int) -> str | None:
        properties = self._properties(index)
        if getattr(properties, "gcnArchName", "").startswith("gfx"):
            return properties.gcnArchName
        return f"{properties.major}.{properties.minor}" if hasattr(properties, "major") else None

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        with self.device_guard(index):
            try:
                return self._compile_and_load(variant, index)
            except (OSError, json.JSONDecodeError, UnicodeDecodeError, _DamagedBinary) as error:
                notices.warn_once("triton cache", f"Triton's cache is unusable ({error}); using a temporary one")
                with triton_cache.moved_to(_temporary_cache()):
                    return self._compile_and_load(variant, index)

    def _compile_and_load(self, variant: Variant, index: int) -> LoadedKernel:
        compiled = self.compiler(index).compile(variant, self.hardware(index).shared_memory)
        if not _is_whole(compiled.kernel):
            raise _DamagedBinary(f"{variant.name} is truncated")
        kernel = _describe_compiled(variant, compiled)
        load = triton_private.load_function if self.has_stock_triton else triton_private.load_with_launcher
        kernel.function = load(compiled, index)
        compiled.asm.clear()  # the intermediate forms are a hundred times the size of what a launch needs
        return kernel

    def launcher(self, launch: Launch) -> tuple[Callable[..., None], tuple[Any, ...]]:
        kernel = launch.kernel
        if kernel.launcher is None:
            kernel.launcher = triton_private.make_launcher(kernel.compiled, kernel.variant)
        return triton_private.launcher_call(
            kernel.compiled, kernel.launcher, kernel.function, launch.grid, STREAM, self.has_stock_triton
        )

    def current_device(self) -> int:
        return -1 if self.device_type == "cpu" else self.device_module.current_device()

    def current_stream(self, index: int) -> int:
        return triton_private.current_stream(index)

    def device_guard(self, index: int) -> AbstractContextManager[Any]:
        return self.device_module.device(index) if index >= 0 else nullcontext()

    def default_generator(self, index: int) -> torch.Generator:
        return self.device_module.default_generators[index]

    def reserve_random(self, generator: torch.Generator, increment: int) -> tuple[int, int, int, int] | None:
        if self.is_capturing():
            return None
        with self._random_lock:
            try:
                seed, offset = generator.initial_seed(), generator.get_offset()
            except RuntimeError:  # it is no Philox generator
                return None
            generator.set_offset(offset + increment)
        return seed - 2**64 if seed >= 2**63 else seed, offset, 0, 0


class TorchCudaDriver(TritonDriver):
    """With the shortcuts of PyTorch's own `cuda` device, and of Triton's own backends for it."""

    device_type = "cuda"
    has_stock_triton = compiles_ahead = not triton_private.NEEDS_BACKPORTS

    def __init__(self) -> None:
        super().__init__()
        shortcuts = torch_private.cuda_shortcuts()
        self.current_device, self.current_stream, self.allocate = shortcuts  # type: ignore[method-assign,assignment]


def generic_driver(vendor: Vendor) -> TritonDriver:
    """For a vendor without a `driver` module."""
    device = vendor.device_name
    if not hasattr(torch, device) or (device == "cuda" and not torch.backends.cuda.is_built()):
        hint = f". Install {vendor.torch_extension}" if vendor.torch_extension else ""
        raise RuntimeError(f"the vendor is {vendor.name}, but this PyTorch has no {device!r} device{hint}")
    if device == "cpu" and not triton_private.has_backend("cpu"):
        raise RuntimeError(f"the vendor is {vendor.name}, but this Triton has no backend for the CPU")
    return TritonDriver(device)


class CompileOnlyDriver(Driver):
    """Compiles for a device that need not be present, to check kernels or to warm Triton's cache."""

    def __init__(
        self, device_type: str, target: Any, hardware: Hardware, options: dict[str, Any], vendor: Vendor | None = None
    ) -> None:
        super().__init__()
        self.device_type, self.vendor = device_type, vendor
        self.compiler = Compiler(target, options, vendor)
        self._hardware = replace(hardware, has_tf32=self.compiler.has_tf32)

    def hardware(self, index: int) -> Hardware:
        return self._hardware

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        return _describe_compiled(variant, self.compiler.compile(variant, self._hardware.shared_memory))


def _describe_compiled(variant: Variant, compiled: Any) -> LoadedKernel:
    metadata = compiled.metadata
    scratch = getattr(metadata, "global_scratch_size", 0) * getattr(metadata, "num_ctas", 1)
    return LoadedKernel(variant, compiled, scratch_per_program=scratch)


class _DamagedBinary(Exception):
    pass


def _is_whole(binary: bytes) -> bool:
    """Whether an ELF image reaches the end of its header tables. A GPU driver may crash on one that does not."""
    if not binary.startswith(b"\x7fELF"):
        return len(binary) >= 4

    def field(start: int, size: int) -> int:
        return int.from_bytes(binary[start : start + size], "little")

    programs_end = field(0x20, 8) + field(0x36, 2) * field(0x38, 2)
    sections_end = field(0x28, 8) + field(0x3A, 2) * field(0x3C, 2)
    return len(binary) >= max(64, programs_end, sections_end)


@functools.cache
def _temporary_cache() -> str:
    path = tempfile.mkdtemp(prefix="flag_gems_triton_")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
