"""Cambricon's MLUs."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="cambricon",
    package=__name__,
    device_name="mlu",
    dispatch_key="PrivateUse1",
    torch_attribute="mlu",
    torch_extension="torch_mlu",
    device_query_cmd="cnmon",
    triton_extra_name="mlu",
    support_fp64=False,
    limits=Limits(programs=65535),
)
