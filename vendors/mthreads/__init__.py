"""Moore Threads GPUs."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="mthreads",
    package=__name__,
    device_name="musa",
    dispatch_key="MUSA",
    torch_attribute="musa",
    torch_extension="torch_musa",
    device_query_cmd="mthreads-gmi",
    triton_extra_name="musa",
    support_fp64=False,
)
