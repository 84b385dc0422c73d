"""Kunlunxin's XPUs, which present themselves as `cuda`."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="kunlunxin",
    package=__name__,
    device_name="cuda",
    dispatch_key="CUDA",
    device_query_cmd="xpu-smi",
    triton_extra_name="xpu",
    support_fp64=False,
    unused_ops=("cummin", "cumsum", "randperm", "sort", "topk", "unique"),
)
