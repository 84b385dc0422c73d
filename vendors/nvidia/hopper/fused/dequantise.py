"""PTX that turns two quantised weights into a register of two 16-bit floats, with no conversion instruction.

$1 holds the weights' 8 or 16 bits, $2 their scale twice, and $3 their zero point. The result is $0.

An integer becomes the mantissa of a float whose last bit is worth 1, as in Marlin (Frantar et al., 2024), and that
float's own value is subtracted. bfloat16 has room for seven bits, so the eighth gets a float of its own. An E2M1 float
becomes a bfloat16 with the same sign and low exponent, which is 2 ** -126 times its value.
"""

from __future__ import annotations

import torch

from flag_gems.fused.moe.weight_only import Quantised

_E2M1 = """
    mul.lo.u32 low, $1, 0x00040040; mul.lo.u32 top, $1, 0x01001000; and.b32 low, low, 0x01C001C0;
    lop3.b32 pair, top, 0x80008000, low, 0xEA; mov.b32 base, 0x7E807E80; mul.bf16x2 pair, pair, base;"""
_NIBBLES = "mul.lo.u32 pair, $1, 0x1001; lop3.b32 pair, pair, 0x000F000F, {unit}, 0xEA;"
_BYTES_IN_FLOAT16 = "prmt.b32 pair, $1, 0x64, 0x4140;"
_LESS_ZERO = "mad.lo.u32 base, {zero}, 0x00010001, {unit}; sub.{kind} pair, pair, base;"
# A signed byte is 128 + its low bits, less 128 or 256 by its top bit. With that bit flipped, an unsigned one loses 128.
_BYTES_IN_BFLOAT16 = """
    prmt.b32 pair, $1, 0, 0x4140; lop3.b32 low, pair, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 top, pair, 0x00800080, {top}, 0x6A; sub.bf16x2 pair, low, top;"""
_LESS_BYTE_ZERO = """
    mul.lo.u32 base, $3, 0x00010001; lop3.b32 low, base, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 top, base, 0x00800080, 0x43804380, 0x6A; sub.bf16x2 base, low, top; sub.bf16x2 pair, pair, base;"""


def dequantiser(layer: Quantised, dtype: torch.dtype) -> str:
    kind, unit = ("bf16x2", "0x43004300") if dtype is torch.bfloat16 else ("f16x2", "0x64006400")  # 128, and 1024
    is_signed = layer.w.dtype is torch.int8
    less_zero = _LESS_ZERO.format(zero="$3" if layer.zeros else 2 ** (layer.bits - 1), unit=unit, kind=kind)
    if layer.is_mxfp4:
        code = _E2M1
    elif layer.bits == 4:
        code = _NIBBLES.format(unit=unit) + less_zero
    elif dtype is torch.float16:
        code = _BYTES_IN_FLOAT16 + "xor.b32 pair, pair, 0x00800080;" * is_signed + less_zero
    else:
        code = _BYTES_IN_BFLOAT16.format(top=unit if is_signed else "0x43804380") + _LESS_BYTE_ZERO * bool(layer.zeros)
    finish = f"mul.{kind} $0, pair, $2;" if layer.group else "mov.b32 $0, pair;"
    return f"{{ .reg .b32 pair, low, top, base; {' '.join(code.split())} {finish} }}"
