"""Arm China's AIPU."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="aipu",
    package=__name__,
    device_name="aipu",
    dispatch_key="PrivateUse1",
    torch_attribute="aipu",
    device_query_cmd="aipu",
    triton_extra_name="aipu",
    support_fp64=False,
    support_bf16=False,
    support_int64=False,
)
