"""NVIDIA GPUs."""

from flag_gems.runtime.vendor import Vendor
from flag_gems.vendors.nvidia.probe import probe

VENDOR = Vendor(
    name="nvidia",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    status="run on hardware: H100 and H200 (hopper). sm_80 (ampere) and sm_100 (blackwell) are compiled only",
    probe=probe,
    archs={"ampere": r"sm_8\d", "hopper": r"sm_9\d", "blackwell": r"sm_1[0-2]\d", "": r"sm_\d+"},
    arch_triton={"hopper": (3, 6)},
    triton_extra_name="cuda",
    aliases=("cuda",),
    matches_stock_random=True,
)
