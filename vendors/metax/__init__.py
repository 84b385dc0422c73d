"""MetaX GPUs, which present themselves as `cuda`."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="metax",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    device_query_cmd="mx-smi",
    triton_extra_name="cuda",
    limits=Limits(warps=16),
)
