"""For kernel authors, under FlagGems' names and in its modules."""

from flag_gems.utils import triton_lang_extension
from flag_gems.utils.device_info import get_device_properties
from flag_gems.utils.libentry import libentry, libtuner
from flag_gems.utils.pointwise_dynamic import pointwise_dynamic
from flag_gems.utils.shape_utils import broadcastable, broadcastable_to, dim_compress, restride_dim
from flag_gems.utils.triton_lang_helper import tl_extra_shim
from flag_gems.utils.triton_version_utils import HAS_TLE, has_triton_tle

__all__ = [
    "HAS_TLE",
    "broadcastable",
    "broadcastable_to",
    "dim_compress",
    "get_device_properties",
    "has_triton_tle",
    "libentry",
    "libtuner",
    "pointwise_dynamic",
    "restride_dim",
    "tl_extra_shim",
    "triton_lang_extension",
]
