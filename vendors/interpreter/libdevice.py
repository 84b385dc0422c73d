"""libdevice for the interpreter, which has none: by NumPy, or else by PyTorch's own CPU kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from flag_gems.runtime.adapters import torch_private


def _by_stock(name: str) -> Callable[..., Any]:
    """Captures the kernel now, before anything is overridden."""
    kernel, keyset = torch.library.get_kernel(f"aten::{name}", "CPU"), torch_private.keyset("CPU")

    def compute(x: Any) -> Any:
        result = kernel.call_boxed(keyset, torch.from_numpy(np.array(x, dtype=np.float64)))
        return np.from_dlpack(result).astype(x.dtype)

    return compute


_SAME_NAME = """ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p log2 nextafter rint
signbit sin sinh sqrt tan tanh trunc cbrt ldexp""".split()
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh")},
    **{name: _by_stock(name) for name in ("erf", "erfc", "erfinv", "lgamma")},
    **{name: _by_stock(f"special_bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": _by_stock("i0"),
    "cyl_bessel_i1": _by_stock("special_i1"),
    "erfcx": _by_stock("special_erfcx"),
    "normcdfinv": _by_stock("special_ndtri"),
    "div_rn": np.divide,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "finitef": np.isfinite,
    "isfinited": np.isfinite,
    "abs": np.abs,
    "exp10": lambda x: np.power(10, x),
    "round": lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]),
    "sqrt_rn": np.sqrt,
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x.astype(np.float64), 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x.astype(np.float64), 2)),
}


def _number(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _interpreted(compute: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        first = next(each for each in args if isinstance(each, tl.tensor))
        assert first.dtype in (tl.float32, tl.float64), f"libdevice takes float32 or float64, not {first.dtype}"
        data = compute(*(each.handle.data if isinstance(each, tl.tensor) else _number(each) for each in args))
        dtype = tl.int1 if data.dtype == bool else first.dtype
        data = data if data.dtype == bool else data.astype(first.handle.data.dtype)
        is_block = any(isinstance(each, tl.tensor) and each.type.is_block() for each in args)
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)) if is_block else dtype)

    return function


def _forward(*args: Any, to: Callable[..., Any]) -> Any:
    return to(*args)


def apply() -> None:
    for name, compute in _FUNCTIONS.items():
        # The stub itself changes, for good, since a module may hold it as `erf = libdevice.erf`. It has no body to
        # lose: the compiler finds the target's function by the stub's name.
        stub = getattr(libdevice, name)
        stub.__code__, stub.__kwdefaults__ = _forward.__code__, {"to": _interpreted(compute)}
