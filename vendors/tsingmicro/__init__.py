"""Tsingmicro's accelerators."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="tsingmicro",
    package=__name__,
    device_name="txda",
    dispatch_key="PrivateUse1",
    torch_attribute="txda",
    torch_extension="torch_txda",
    device_query_cmd="tsm_smi",
    triton_extra_name="txda",
    support_fp64=False,
    support_int64=False,
    limits=Limits(warps=1, processors=16),
    unused_ops=("clone", "sort", "pow", "pow_", "lt", "le", "masked_fill", "masked_fill_", "scatter", "scatter_"),
)
