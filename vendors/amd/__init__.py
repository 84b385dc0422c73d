"""AMD GPUs, through ROCm."""

from flag_gems.runtime.devices.capabilities import ROCM_STOCK
from flag_gems.runtime.vendor import Limits, Vendor
from flag_gems.vendors.amd.probe import probe

VENDOR = Vendor(
    name="amd",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    status="compiled only: gfx942, gfx950 and gfx1100",
    probe=probe,
    archs={"cdna3": r"gfx94\w", "cdna4": r"gfx95\w", "rdna": r"gfx1[0-2]\w\w", "": r"gfx\d\w{2,3}"},
    fnuz_archs=("cdna3",),
    aliases=("hip", "rocm"),
    stock=ROCM_STOCK,
    device_query_cmd="rocm-smi",
    triton_extra_name="hip",
    limits=Limits(warps=16, programs=2**22 - 1),  # 1,024 threads to a program, and fewer than 2**32 to a launch
    unused_ops=("add", "cos", "cumsum"),
)
