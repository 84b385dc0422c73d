"""Huawei's Ascend NPUs."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="ascend",
    package=__name__,
    device_name="npu",
    dispatch_key="PrivateUse1",
    torch_attribute="npu",
    torch_extension="torch_npu",
    device_query_cmd="npu-smi info",
    triton_extra_name="cann",
    support_fp64=False,
    limits=Limits(programs=65535, processors=48),
    unused_ops=("to_copy", "copy_", "cat", "sort", "topk", "exponential_"),
)
