"""Reads what the compiler made of a kernel, for NVIDIA's and AMD's targets."""

from __future__ import annotations

import collections
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

# By target: the matrix instruction that a large matmul should get.
MATRIX = {
    "sm_8": r"mma\.sync",
    "sm_9": r"wgmma\.mma_async",
    "sm_10": r"tcgen05\.mma",
    "sm_12": r"mma\.sync",
    "gfx9": r"v_mfma",
    "gfx1": r"v_wmma",
}
_ANY_MATRIX = "|".join(dict.fromkeys(MATRIX.values()))
_WIDE_LOAD = (
    r"ld\.global(?:\.nc)?\.(?:v4\.b32|v2\.b64|v8\.b32|v4\.b64)|cp\.async\.bulk|cp\.async\.cg"
    r"|(?:global|buffer)_load(?:_lds)?_(?:dwordx4|b128)"
)
_NOTABLE = (
    rf"{_ANY_MATRIX}|(?:ld|st)\.global(?:\.v\d)?\.b\d+|cp\.async\.(?:bulk|c[ag])|bar\.sync|[._]f64"
    r"|(?:global|buffer)_(?:load|store)_\w+|s_barrier"
)
_MOST_THREADS = 1024


def assembly(compiled: Any) -> str:
    return compiled.asm["amdgcn"] if "amdgcn" in compiled.asm else re.sub(r"\.L[12]::\w+", "", compiled.asm["ptx"])


def has_wide_loads(compiled: Any) -> bool:
    """Of 16 bytes or more."""
    return bool(re.search(_WIDE_LOAD, assembly(compiled)))


def multiplies(compiled: Any) -> bool:
    return "tt.dot " in compiled.asm.get("ttir", "") or bool(re.search(_ANY_MATRIX, assembly(compiled)))


def has_matrix_instructions(compiled: Any, target: str) -> bool:
    wanted = next((each for prefix, each in MATRIX.items() if target.startswith(prefix)), _ANY_MATRIX)
    return bool(re.search(wanted, assembly(compiled)))


def excesses(compiled: Any, shared_memory: int) -> list[str]:
    """Why the device would refuse to load it. The compiler checks none of this."""
    from flag_gems.runtime.devices.compiling import TENSOR_MEMORY_COLUMNS  # the caller sets the vendor first

    metadata = compiled.metadata
    needs = (
        ("bytes of shared memory", metadata.shared, shared_memory),
        ("threads", metadata.num_warps * metadata.target.warp_size, _MOST_THREADS),
        ("columns of tensor memory", getattr(metadata, "tmem_size", 0) or 0, TENSOR_MEMORY_COLUMNS),
    )
    return [f"needs {needed} {what}, of {limit}" for what, needed, limit in needs if needed > limit]


def overwritten_operands(compiled: Any) -> list[str]:
    """A miscompilation by ptxas 12.8 and 12.9 in Hopper's attention kernels, which gives wrong gradients."""
    if not re.fullmatch(r"gems_attention_\w+_specialised", compiled.metadata.name):
        return []
    shared = shared_operands(_cuobjdump(compiled.asm["cubin"], "-sass"))
    return [f"ptxas overwrites R{each}, which holds a wgmma operand for the next step" for each in shared]


def shared_operands(sass: str) -> list[str]:
    """Registers that hold an operand of S or dP, and then one of the wgmmas that follow, whose B is transposed."""
    held: set[str] = set()
    shared, follows = [], False
    for register, is_transposed in re.findall(r"HGMMA\S* R\d+, R(\d+), gdesc\[\w+\](\.tnspB)?", sass):
        if not is_transposed:
            held = {register} if follows else held | {register}
        elif register in held:
            shared.append(register)
        follows = bool(is_transposed)
    return shared


def resources(compiled: Any) -> str:
    code = assembly(compiled)
    if "amdgcn" in compiled.asm:
        usage = [f"{name}:{count}" for name, count in re.findall(r"\.(vgpr_count|vgpr_spill_count): +(\d+)", code)]
    else:
        usage = re.findall(r"(?:REG|STACK):[0-9]+", _cuobjdump(compiled.asm["cubin"]))
    counts = sorted(collections.Counter(re.findall(_NOTABLE, code)).items())
    instructions = [f"{name.replace('.global', '')}*{count}" for name, count in counts]
    return " ".join([*usage, f"shared:{compiled.metadata.shared}", *instructions])


def _cuobjdump(cubin: bytes, option: str = "-res-usage") -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, binary.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
