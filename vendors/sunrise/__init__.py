"""Sunrise's PTPUs."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="sunrise",
    package=__name__,
    device_name="ptpu",
    dispatch_key="PrivateUse1",
    torch_attribute="ptpu",
    torch_extension="torch_ptpu",
    device_query_cmd="pt_smi",
    triton_extra_name="ptpu",
    support_fp64=False,
    support_bf16=False,
    support_int64=False,
)
