"""Compiles variants for one target, and declines those that need a dtype or a math function that it lacks."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from flag_gems.runtime.adapters import triton_cache, triton_private
from flag_gems.runtime.concurrency.claims import Claims
from flag_gems.runtime.declines import Unsupported
from flag_gems.runtime.devices.math_library import MathLibrary
from flag_gems.runtime.planning.dtypes import ANY_FP8, TRITON_NAMES, dtype_name
from flag_gems.runtime.planning.variants import Constant, Variant
from flag_gems.runtime.vendor import Vendor

TENSOR_MEMORY_COLUMNS = 512  # of one Blackwell SM. The compiler does not check it, and a launch that exceeds it faults
_PATIENCE = 20.0  # seconds to wait for another process that is compiling the same kernel


class Compiler:
    def __init__(
        self,
        target: Any,
        options: dict[str, Any],
        vendor: Vendor | None,
        on_miss: Callable[[Variant], None] = lambda variant: None,
        waits: bool = True,
    ) -> None:
        """`on_miss` sees each variant that is not in the cache, and may raise. If another process is compiling it
        already, one that `waits` takes that result, and any other raises `BlockingIOError`."""
        self.target = target
        self._on_miss, self._waits = on_miss, waits
        self._options = options
        self._maths = MathLibrary(vendor) if vendor else None
        self._has_fp64 = vendor is None or vendor.support_fp64
        offered = triton_private.default_options(target)
        self.has_tf32 = "tf32" in offered.get("allowed_dot_input_precisions", ())
        self._missing_fp8 = [
            each for each in ANY_FP8 if TRITON_NAMES[each] not in offered.get("supported_fp8_dtypes", ())
        ]
        self._declined: dict[Any, str] = {}  # finding out can take as long as compiling

    def compile(self, variant: Variant, shared_memory: int, tensor_memory: int = TENSOR_MEMORY_COLUMNS) -> Any:
        """A pipeline that does not fit loses stages: the GPUs of one architecture differ in their shared memory."""
        key = (id(variant.kernel), *variant[1:])
        if key in self._declined:
            raise Unsupported(self._declined[key])
        try:
            self.check_dtypes(variant)
            with _declines_unwrapped(), self._compiling_once(variant):
                compiled = triton_private.compile_variant(variant, self.target, self._options, self._maths)
        except Unsupported as decline:
            self._declined[key] = str(decline)
            raise
        needed, options = getattr(compiled.metadata, "shared", 0), dict(variant.options)
        if needed > shared_memory:
            excess = f"{needed} bytes of shared memory of {shared_memory}"
        elif (columns := getattr(compiled.metadata, "tmem_size", 0) or 0) > tensor_memory:
            excess = f"{columns} columns of tensor memory of {tensor_memory}"
        else:
            return compiled
        if options.get("num_stages", 1) == 1:
            raise RuntimeError(f"{variant.name} needs {excess}")
        options["num_stages"] -= 1
        return self.compile(variant._replace(options=tuple(options.items())), shared_memory, tensor_memory)

    @contextmanager
    def _compiling_once(self, variant: Variant) -> Iterator[None]:
        def claim(key: str) -> None:
            self._on_miss(variant)
            if not claims.claim(key, _PATIENCE * self._waits) and not self._waits:
                raise BlockingIOError(f"another process is compiling {variant.name}")

        claims = Claims(Path(triton_cache.folder() or "", "flag_gems.kernels"))
        with closing(claims), triton_cache.managed(claim):
            yield

    def triton_ir(self, variant: Variant) -> str:
        with _declines_unwrapped():
            return triton_private.portable_code(variant, self.target, self._options, self._maths)

    def check_dtypes(self, variant: Variant) -> None:
        for dtype in self._missing_fp8:
            if _mentions(variant.signature, dtype):
                raise Unsupported(f"dtype {dtype_name(dtype)}")
        if not self._has_fp64:  # a compiler that quietly computes in float32 instead would give wrong answers
            code = self.triton_ir(variant)
            if re.search(r"(?:\b|\dx)f64\b", re.sub(r'"[^"]*"', "", code)):
                raise Unsupported("arithmetic in float64")


def _mentions(entry: Any, dtype: Any) -> bool:
    if isinstance(entry, Constant):
        return entry.value is dtype
    return TRITON_NAMES[dtype] in entry if isinstance(entry, str) else any(_mentions(each, dtype) for each in entry)


@contextmanager
def _declines_unwrapped() -> Iterator[None]:
    """Triton wraps what is raised while it reads a kernel, such as a decline for a missing math function."""
    try:
        yield
    except Exception as error:
        decline = next((each for each in _causes(error) if isinstance(each, Unsupported)), None)
        if decline is None:
            raise
        raise Unsupported(str(decline)) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
