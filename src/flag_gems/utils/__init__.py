"""For kernel authors, under FlagGems' names."""

from flag_gems.engines.maths import libdevice as tl_extra_shim
from flag_gems.engines.pointwise_dynamic import pointwise_dynamic
from flag_gems.utils import triton_lang_extension
from flag_gems.utils.libentry import libentry, libtuner
from flag_gems.utils.shape_utils import broadcastable, broadcastable_to, dim_compress

__all__ = [
    "broadcastable",
    "broadcastable_to",
    "dim_compress",
    "libentry",
    "libtuner",
    "pointwise_dynamic",
    "tl_extra_shim",
    "triton_lang_extension",
]
