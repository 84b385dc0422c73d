"""SpacemiT's RISC-V CPUs. Detected only with their own Triton and their own tool."""

from flag_gems.runtime.vendor import Limits, Vendor


def _activate() -> None:
    """Triton does not choose this driver itself."""
    from flag_gems.runtime.adapters.triton_private import activate_driver

    activate_driver("spine_triton", "CPUDriver")


VENDOR = Vendor(
    name="spacemit",
    package=__name__,
    device_name="cpu",
    dispatch_key="CPU",
    activate=_activate,
    device_query_cmd="spacemit-tcm-smi",
    triton_extra_name="cpu",
    support_fp64=False,
    support_bf16=False,
    support_int64=False,
    limits=Limits(warps=16, processors=8),
)
