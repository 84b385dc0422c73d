"""PTX that turns two quantised weights into a register of two 16-bit floats, with no conversion instruction.

$1 has a weight in the low bits of each half, $2 their scale twice, and $3 their zero point. The result is $0.

An integer becomes the mantissa of a float whose last bit is worth 1, as in Marlin (Frantar et al., 2024), and that
float's own value is subtracted. bfloat16 has room for seven bits, so the eighth gets a float of its own. An E2M1 float
becomes a bfloat16 with the same sign and low exponent, which is 2 ** -126 times its value.
"""

from __future__ import annotations

import torch

from flag_gems.fused.moe.weight_only import Quantised

# lop3's table 0x6A is (a & b) ^ c.
_E2M1 = """
    and.b32 pair, $1, 0x000F000F; mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81C081C0;
    mov.b32 base, 0x7E807E80; mul.bf16x2 pair, pair, base;"""
_MANTISSA = (
    "lop3.b32 pair, $1, {mask}, {flip}, 0x6A; mad.lo.u32 base, {zero}, 0x00010001, {unit}; sub.{kind} pair, pair, base;"
)
# A signed byte is 128 + its low bits, less 128 or 256 by its top bit. With that bit flipped, an unsigned one loses 128.
_BYTES_IN_BFLOAT16 = """
    lop3.b32 low, $1, 0x007F007F, 0x43004300, 0x6A; lop3.b32 top, $1, 0x00800080, {top}, 0x6A;
    sub.bf16x2 pair, low, top;"""
_LESS_BYTE_ZERO = """
    mul.lo.u32 base, $3, 0x00010001; lop3.b32 low, base, 0x007F007F, 0x43004300, 0x6A;
    lop3.b32 top, base, 0x00800080, 0x43804380, 0x6A; sub.bf16x2 base, low, top; sub.bf16x2 pair, pair, base;"""


def dequantiser(layer: Quantised, dtype: torch.dtype) -> str:
    kind, unit = ("bf16x2", 0x43004300) if dtype is torch.bfloat16 else ("f16x2", 0x64006400)  # 128, and 1024
    is_signed = layer.w.dtype is torch.int8
    if layer.is_mxfp4:
        code = _E2M1
    elif layer.bits == 4 or dtype is torch.float16:
        mask, zero = (2**layer.bits - 1) * 0x00010001, "$3" if layer.zeros else 2 ** (layer.bits - 1)
        code = _MANTISSA.format(mask=mask, flip=unit | 0x00800080 * is_signed, zero=zero, unit=unit, kind=kind)
    else:
        code = _BYTES_IN_BFLOAT16.format(top=unit if is_signed else 0x43804380) + _LESS_BYTE_ZERO * bool(layer.zeros)
    finish = f"mul.{kind} $0, pair, $2;" if layer.group else "mov.b32 $0, pair;"
    return f"{{ .reg .b32 pair, low, top, base; {' '.join(code.split())} {finish} }}"
