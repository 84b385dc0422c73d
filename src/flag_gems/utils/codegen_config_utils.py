"""The `config` of `pointwise_dynamic`. It changes nothing, since block sizes come from the tuning data."""

from dataclasses import dataclass


@dataclass
class CodeGenConfig:
    max_tile_size: int = 512
    max_grid_size: tuple[int, int, int] = (65535, 65535, 65535)
    max_num_warps_per_cta: int = 32
    prefer_block_pointer: bool = False
    prefer_1d_tile: bool = False


def get_codegen_config() -> CodeGenConfig:
    return CodeGenConfig()
