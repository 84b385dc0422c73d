"""Hygon's DCUs, which present themselves as ROCm's `cuda`."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="hygon",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    torch_attribute="__hcu_version__",
    device_query_cmd="hy-smi",
    triton_extra_name="hip",
    limits=Limits(warps=16),
)
