"""Iluvatar CoreX GPUs, which present themselves as `cuda`."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="iluvatar",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    torch_attribute="corex",
    device_query_cmd="ixsmi",
    triton_extra_name="corex",
    support_fp64=False,
)
