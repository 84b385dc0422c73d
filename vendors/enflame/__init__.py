"""Enflame's GCUs."""

from flag_gems.runtime.vendor import Limits, Vendor

VENDOR = Vendor(
    name="enflame",
    package=__name__,
    device_name="gcu",
    dispatch_key="PrivateUse1",
    archs={"gcu300": r"3(\.\d+)?", "gcu400": r"4(\.\d+)?"},
    torch_attribute="gcu",
    torch_extension="torch_gcu",
    triton_extra_name="gcu",
    support_fp64=False,
    support_int64=False,
    limits=Limits(warps=4, processors=12),
    # All but the copies are for gcu300.
    unused_ops=("to_copy", "copy_", "cat", "addmm", "bmm", "gelu", "gelu_backward"),
)
