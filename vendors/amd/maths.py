"""The functions of ROCm's math library that Triton's `libdevice` for HIP does not name."""

from __future__ import annotations

from typing import Any

from triton.language import core


def _from_ocml(name: str) -> Any:
    symbols = {(core.dtype(f"fp{bits}"),): (f"__ocml_{name}_f{bits}", core.dtype(f"fp{bits}")) for bits in (32, 64)}

    def function(x: Any, _semantic: Any = None) -> Any:
        return core.extern_elementwise("", "", [x], symbols, is_pure=True, _semantic=_semantic)

    return core.extern(function)


cospi, sinpi, normcdfinv = map(_from_ocml, ("cospi", "sinpi", "ncdfinv"))
