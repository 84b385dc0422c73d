"""Intel GPUs, PyTorch's `xpu` device."""

from flag_gems.runtime.vendor import Vendor
from flag_gems.vendors.intel.probe import probe

VENDOR = Vendor(
    name="intel",
    package=__name__,
    device_name="xpu",
    dispatch_key="XPU",
    probe=probe,
    aliases=("xpu",),
    triton_extra_name="intel",
    support_fp64=False,  # only some of them have it
)
