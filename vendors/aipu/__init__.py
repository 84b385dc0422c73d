"""Arm China's AIPU."""

from flag_gems.runtime.vendor import Vendor


def _activate() -> None:
    """PyTorch has no `aipu` device until Triton's driver for it is loaded."""
    from flag_gems.runtime.adapters.triton_private import activate_driver

    activate_driver()


VENDOR = Vendor(
    name="aipu",
    package=__name__,
    device_name="aipu",
    dispatch_key="PrivateUse1",
    torch_attribute="aipu",
    activate=_activate,
    device_query_cmd="aipu",
    triton_extra_name="aipu",
    support_fp64=False,
    support_bf16=False,
    support_int64=False,
)
