"""The 8-bit formats, and the one that "fp8" means on this GPU."""

from __future__ import annotations

import torch

from flag_gems.runtime.adapters.torch_private import constant_for_compiler
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.planning.dtypes import ANY_FP8

LARGEST = {**{dtype: torch.finfo(dtype).max for dtype in ANY_FP8}, torch.int8: 127.0}
QUANTISED = tuple(LARGEST)
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


@constant_for_compiler
def platform_fp8() -> torch.dtype:
    """The e4m3 format of this GPU's matrix instructions, as vLLM chooses it: `float8_e4m3fnuz` on gfx94x."""
    state = get_backend_state()
    if state.arch_source != "ARCH":
        state.ask_device()
    return torch.float8_e4m3fnuz if state.uses_fnuz else torch.float8_e4m3fn
