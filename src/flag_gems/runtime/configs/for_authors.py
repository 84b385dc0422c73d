"""Search spaces and heuristics for users' own kernels: those in `GEMS_CONFIG_DIR`, and the names that FlagGems shares.

Our ops read none of them, so the folder may be one of FlagGems' vendor folders.
"""

from __future__ import annotations

import functools
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flag_gems.runtime.configs import spaces
from flag_gems.runtime.configs.rules import Config
from flag_gems.runtime.storage.yaml_files import entries_of, read_table

Arguments = Mapping[str, Any]

_GEMM_TILES = ((64, 64, 32, 4), (16, 64, 64, 4), (64, 128, 32, 4), (128, 128, 32, 4), (128, 256, 64, 8))
_REDUCTION_TILES = ((8, 512, 4), (1, 2048, 4), (32, 128, 4), (4, 2048, 8))
_SHARED_SPACES = {  # the names of the constants, and their values followed by the warps
    "mm": (("BLOCK_M", "BLOCK_N", "BLOCK_K"), _GEMM_TILES),
    "addmm": (("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"), _GEMM_TILES),
    "bmm": (("TILE_M", "TILE_N", "TILE_K", "GROUP_M"), [(m, n, k, 2, warps) for m, n, k, warps in _GEMM_TILES]),
    "naive_reduction": (("BLOCK_M", "BLOCK_N"), _REDUCTION_TILES),
}


def _tile(size: int, most: int) -> int:
    return min(1 << max(size - 1, 0).bit_length(), most)


def _divides(size: str, block: str) -> Any:
    return lambda args: args[size] % args[block] == 0


def _row_fits(args: Arguments) -> bool:
    return args["TILE_N"] >= args["N"]


# Each function may use the results of those before it.
SHARED_HEURISTICS: dict[str, dict[str, Any]] = {
    "elementwise_generic": {"BLOCK_SIZE": lambda args: 1024, "num_warps": lambda args: 4},
    "mm": {"EVEN_K": lambda args: args["K"] % (args["BLOCK_K"] * args.get("SPLIT_K", 1)) == 0},
    "bmm": {f"DIVISIBLE_{dim}": _divides(dim, f"TILE_{dim}") for dim in "MNK"},
    "softmax_inner": {
        "TILE_N": lambda args: _tile(args["N"], 8192),
        "ONE_TILE_PER_CTA": _row_fits,
        "num_warps": lambda args: max(args["TILE_N"] // 512, 1),
    },
    "softmax_non_inner": {
        "TILE_K": lambda args: _tile(args["K"], 32),
        "TILE_N": lambda args: _tile(args["N"], 8192 // args["TILE_K"]),
        "ONE_TILE_PER_CTA": _row_fits,
        "num_warps": lambda args: max(args["TILE_N"] * args["TILE_K"] // 512, 1),
    },
}


def shared_space(name: str) -> list[Config]:
    constants, rows = _SHARED_SPACES.get(name, ((), ()))
    return [dict(zip((*constants, "num_warps"), row)) for row in rows]


def _users_file(filename: str) -> Path | None:
    folder = os.environ.get("GEMS_CONFIG_DIR", "").strip()
    if folder and not Path(folder).expanduser().is_dir():
        raise NotADirectoryError(f"GEMS_CONFIG_DIR={folder!r} is no folder")
    file = Path(folder, filename).expanduser()
    return file if folder and file.is_file() else None


_read_table = functools.cache(functools.partial(read_table, folds=False))
_run_file = functools.cache(runpy.run_path)


def users_space(name: str) -> list[Config]:
    table = _read_table(file) if (file := _users_file("tune_configs.yaml")) else None
    key = table.spelling(name) if table else None
    return spaces.expand_space(entries_of(table, key)) if table and key is not None else []


def users_heuristics() -> dict[str, dict[str, Any]]:
    file = _users_file("heuristics_config_utils.py")
    return _run_file(str(file))["HEURISTICS_CONFIGS"] if file else {}
