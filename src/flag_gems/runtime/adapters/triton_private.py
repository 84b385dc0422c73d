"""Every use of the Triton compiler's private API. test_private_api.py fails when a release moves a piece."""

from __future__ import annotations

import copy
import importlib
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton._C.libtriton import ir
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from flag_gems.runtime.adapters import triton_backports, triton_cache
from flag_gems.runtime.planning.dtypes import TRITON_NAMES
from flag_gems.runtime.planning.variants import Constant, Variant, runtime_types, split_type

__all__ = ["GPUTarget"]

VERSION = Version(triton.__version__).release[:2]

# Releases whose compiled kernels take their parameters as the native replay passes them: the run-time arguments,
# a descriptor as its tensor map, sizes and strides, and then two scratch pointers.
KNOWN_CONVENTIONS = ((3, 6), (3, 7), (3, 8), (3, 9))

NEEDS_BACKPORTS = VERSION < (3, 6)

_LIBDEVICE = "triton.language.extra.libdevice"
# Up to Triton 3.9 `a * b + c` becomes an FMA by default, as it does in stock's kernels. Later releases stop that.
_FP_FUSION = {"enable_fp_fusion": True}

constexpr_function: Any = triton.constexpr_function if VERSION >= (3, 5) else triton_backports.ConstexprFunction


class KernelParameter(NamedTuple):
    name: str
    is_constexpr: bool
    specialise: bool
    default: Any


def as_jit(kernel: Any) -> Any:
    """`@triton.jit` returns an interpreted function instead when the user has set TRITON_INTERPRET."""
    return kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)


def parameters_of(kernel: Any) -> tuple[KernelParameter, ...]:
    return tuple(
        KernelParameter(p.name, p.is_constexpr, not p.do_not_specialize, p.default) for p in as_jit(kernel).params
    )


def python_function(kernel: Any) -> Callable[..., Any]:
    return kernel.fn


def function_in(constant: Any, **_: Any) -> Any:
    """For device code: the jit function in a constexpr argument, which `tl.reduce` does not unwrap itself."""
    return getattr(constant, "value", constant)


function_in.__triton_builtin__ = True  # type: ignore[attr-defined]  # the compiler then leaves its result unwrapped


def triton_type(name: str) -> Any:
    return tl.str_to_ty(name, None) if VERSION >= (3, 5) else tl.str_to_ty(name)


def constant_value(value: Any) -> Any:
    """A compile-time constant as the kernel sees it."""
    if isinstance(value, torch.dtype):
        return triton_type(TRITON_NAMES[value])
    if isinstance(value, tuple):
        return tuple(constant_value(item) for item in value)
    return value


def rebuild(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(like), items)


class _SourceWithMaths(ASTSource):
    """Has `libdevice` stand for the vendor's `MathLibrary`."""

    maths: Any

    def make_ir(self, *arguments: Any) -> Any:
        *leading, module_map, context = arguments  # Triton 3.5 added one in front
        module_map = {**module_map, _LIBDEVICE: self.maths.over(module_map.get(_LIBDEVICE))}
        return super().make_ir(*leading, module_map, context)


def source_hash(kernel: Any) -> str:
    with triton_cache.callees_hashed_first():
        return as_jit(kernel).cache_key


def _source(variant: Variant, maths: Any = None) -> Any:
    constants: dict[tuple[int, ...], Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def describe(entry: Any, path: tuple[int, ...]) -> Any:
        if isinstance(entry, Constant):
            constants[path] = constant_value(entry.value)
            return "constexpr"
        if isinstance(entry, tuple):
            return rebuild(entry, [describe(item, (*path, i)) for i, item in enumerate(entry)])
        name, divisor = split_type(entry)
        if divisor > 1:
            attributes[path] = [["tt.divisibility", divisor]]
        return name

    # A renamed copy: the name is what a profile shows, and has to be part of the cache key.
    kernel = copy.copy(variant.kernel)
    kernel.hash = source_hash(variant.kernel) + variant.name + (maths.digest if maths else "")
    kernel._repr = lambda _: variant.name
    signature = {
        name: describe(entry, (i,)) for i, (name, entry) in enumerate(zip(kernel.arg_names, variant.signature))
    }
    if not NEEDS_BACKPORTS and kernel.is_gluon():
        from flag_gems.runtime.adapters.gluon import GluonASTSource

        return GluonASTSource(kernel, signature, constants, attributes)
    source = (_SourceWithMaths if maths else ASTSource)(kernel, signature, constants, attributes)
    source.maths = maths
    return source


def default_options(target: Any) -> dict[str, Any]:
    """Among them, the float8 types and the precisions of `tl.dot` that the target has."""
    return vars(make_backend(target).parse_options(dict(_FP_FUSION)))


def _options(variant: Variant, target: Any, vendor_options: dict[str, Any]) -> dict[str, Any]:
    known = {*default_options(target), *(triton_backports.OPTIONS if NEEDS_BACKPORTS else ())}
    unknown = [name for name, _ in variant.options if name not in known]
    if unknown:
        raise TypeError(f"{variant.name} has no parameter or option {unknown[0]!r}")
    # Kernels rely on wrapping integer arithmetic, which `debug=True` would otherwise trap.
    checks = {"debug": bool(variant.kernel.debug), "sanitize_overflow": False}
    return {**checks, **_FP_FUSION, **vendor_options, **dict(variant.options)}


def _backports(options: dict[str, Any]) -> AbstractContextManager[None]:
    return triton_backports.applied(options) if NEEDS_BACKPORTS else nullcontext()


def compile_variant(variant: Variant, target: Any, vendor_options: dict[str, Any], maths: Any = None) -> Any:
    """Compile, or fetch from Triton's disk cache. Needs no device."""
    options = _options(variant, target, vendor_options)
    with _backports(options), triton_cache.callees_hashed_first():
        return triton.compile(_source(variant, maths), target=target, options=options)


def portable_code(variant: Variant, target: Any, vendor_options: dict[str, Any], maths: Any = None) -> str:
    """The variant in Triton's own IR, simplified, and before anything that is particular to the target."""
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(_options(variant, target, vendor_options))
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
    with _backports({}), triton_cache.callees_hashed_first():
        source = _source(variant, maths)
        module = source.make_ir(*([target] if VERSION >= (3, 5) else []), options, functions, modules, context)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, *([source.language] if VERSION >= (3, 4) else []))
    return str(stages["ttir"](module, {}) if "ttir" in stages else module)


def build_cuda_utilities() -> None:
    """Triton's own C module for NVIDIA's driver, into its cache. Loading it does not initialise the GPU."""
    from triton.backends.nvidia.driver import CudaUtils

    CudaUtils()


def has_backend(name: str) -> bool:
    return any(each.compiler.supports_target(GPUTarget(name, "", 0)) for each in backends.values())


def activate_driver(backend: str | None = None, name: str = "") -> None:
    """Makes the class `name` of a backend the active driver. Without one, has Triton find and load its own."""
    if backend is None:
        driver.active.get_active_torch_device()
    else:
        driver.set_active(getattr(importlib.import_module(f"triton.backends.{backend}.driver"), name)())


def current_target() -> Any:
    return driver.active.get_current_target()


def current_stream(index: int) -> int:
    return driver.active.get_current_stream(index)


def device_limits(index: int) -> tuple[int, int]:
    """The number of SMs, and the bytes of shared memory that one program may use. 0 if unknown."""
    properties = driver.active.utils.get_device_properties(index)
    return properties.get("multiprocessor_count", 0), properties.get("max_shared_mem", 0)


def load_with_launcher(compiled: Any, index: int) -> int:
    """As `load_function`, by the steps of the installed Triton, whose backends differ in how they load."""
    compiled._init_handles()
    return compiled.function


def load_function(compiled: Any, index: int) -> int:
    """Load onto the current device. `compiled.run` would also build a launcher, which the native replay never uses."""
    metadata = compiled.metadata
    _, function, _, _, max_threads = driver.active.utils.load_binary(
        compiled.name, compiled.kernel, metadata.shared, index
    )
    if metadata.num_warps * metadata.target.warp_size > max_threads:
        raise RuntimeError(f"{compiled.name} uses too many registers for {metadata.num_warps} warps")
    return function


def make_launcher(compiled: Any, variant: Variant) -> Any:
    """Triton's launcher for the flat parameters. Kernels with the same parameter types share its compiled stub."""
    signature = {f"p{i}": name for i, name in enumerate(runtime_types(variant.signature))}
    source = types.SimpleNamespace(signature=signature, constants={}, fn=types.SimpleNamespace(arg_names=[*signature]))
    return driver.active.launcher_cls(source, compiled.metadata)


def launcher_call(
    compiled: Any, launcher: Any, function: int, grid: tuple[int, ...], stream: object, is_stock: bool = True
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What to call for a launch, and the arguments that precede the kernel's own."""
    metadata = compiled.metadata
    tail = (compiled.packed_metadata, None, None, None)
    if getattr(metadata, "global_scratch_size", 0):
        return _with_scratch_allocator(launcher), (*grid, stream, function, *tail)
    if is_stock and VERSION == (3, 6) and metadata.target.backend == "cuda" and not metadata.profile_scratch_size:
        flags = (metadata.launch_cooperative_grid, metadata.launch_pdl)
        return launcher.launch, (*grid, stream, function, *flags, None, None, *tail)  # skips a microsecond of Python
    return launcher, (*grid, stream, function, *tail)


def _with_scratch_allocator(launcher: Any) -> Callable[..., None]:
    from triton.runtime import _allocation  # here, so that a Triton that is too old can still import this module

    def allocate(size: int, alignment: int, stream: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=driver.active.get_active_torch_device())

    def launch(*args: Any) -> None:
        token = _allocation._allocator.set(allocate)
        try:
            launcher(*args)
        finally:
            _allocation._allocator.reset(token)

    return launch


class Address(int):
    """A pointer that passes for a tensor with Triton's launchers."""

    def data_ptr(self) -> int:
        return int(self)


class HostDescriptor:
    """What Triton's launchers read of a `TensorDescriptor`, without its checks on every call."""

    __slots__ = ("base", "shape", "strides", "block_shape")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, address: int, shape: list[int], strides: list[int], block: list[int]) -> None:
        self.base = Address(address)
        self.shape = shape
        self.strides = strides
        self.block_shape = block
