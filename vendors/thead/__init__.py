"""T-Head's PPUs, which present themselves as `cuda`."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="thead",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    variable="PPU_SDK",
    device_query_cmd="ppu-smi",
    triton_extra_name="cuda",
)
