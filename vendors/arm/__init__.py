"""Arm CPUs, with a Triton that has a CPU backend. Never detected: `GEMS_VENDOR=arm` chooses it."""

from flag_gems.runtime.vendor import Vendor

VENDOR = Vendor(
    name="arm",
    package=__name__,
    device_name="cpu",
    dispatch_key="CPU",
    triton_extra_name="cpu",
    only_ops=("addmm", "bmm", "mm", "softmax", "log_softmax", "gelu", "silu", "embedding", "argmax"),
)
