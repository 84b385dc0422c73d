"""Triton kernels that replace PyTorch's operators: `flag_gems.enable()`.

The public API is what `__all__` names here and in `extend`, `runtime`, `testing` and `utils`, and a direct call for
each op. Importing finds the vendor and the architecture. Everything else loads on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from flag_gems import fused, runtime
from flag_gems.runtime.adapters import torch_private as _torch_private
from flag_gems.runtime.concurrency import interrupts as _interrupts
from flag_gems.runtime.dispatch import left_out as _left_out
from flag_gems.runtime.observe.counters import reset_stats, stats
from flag_gems.version import __version__

if TYPE_CHECKING:
    from flag_gems import testing, utils
    from flag_gems.runtime.dispatch.switch import (
        all_registered_keys,
        all_registered_ops,
        aten_lib,
        disable,
        enable,
        only_enable,
        registrar,
        setup_flaggems_logging,
        use_gems,
    )

__all__ = [
    "__version__",
    "all_registered_keys",
    "all_registered_ops",
    "aten_lib",
    "backend_info",
    "device",
    "disable",
    "enable",
    "only_enable",
    "registrar",
    "reset_stats",
    "runtime",
    "setup_flaggems_logging",
    "stats",
    "testing",
    "use_gems",
    "utils",
    "vendor_name",
]

_ELSEWHERE = {
    **dict.fromkeys(fused.__all__, "fused"),
    **dict.fromkeys(("KERNEL_REGISTRY", "OpSlot"), "runtime.dispatch.slots"),
    **dict.fromkeys(("DeviceType", "KernelType", "MetaKernel", "kernel_report"), "models"),
    **dict.fromkeys(("apply_kernel", "apply_kernels", "discover_kernels", "remove_kernels"), "models"),
    **dict.fromkeys(("GemsDeepseekYarnRoPE", "GemsRMSNorm", "GemsRope", "GemsSiluAndMul"), "modules"),
    **dict.fromkeys(("Kernel", "flagtune"), "runtime.configs.tunable"),
    **dict.fromkeys(("apply_gems_patches_to_vllm", "patch_empty_vllm"), "patches"),
    "get_vendor_infos": "runtime.backend",
    "OpKernel": "runtime.configs.op_kernel",
    "verify": "verification",
}
__all__ += ["fused", *_ELSEWHERE]

backend_info = runtime.device
device = backend_info.name
vendor_name = backend_info.vendor_name

_SUBPACKAGES = ("extend", "extern", "integrations", "logging_utils", "models", "modules", "ops", "testing", "utils")
_INTERNAL = ("accuracy", "benchmark", "cli", "engines", "harness", "patches", "tuner", "vendors", "verification")


def _define_own_ops() -> None:
    with _interrupts.deferred():
        importlib.import_module(f"{__name__}.runtime.dispatch.slots").load_kernels()


_torch_private.on_first_lookup(__name__, _define_own_ops)


def __getattr__(name: str) -> Any:
    with _interrupts.deferred():  # a module that is interrupted while it declares ops cannot be imported again
        return _load(name)


def _load(name: str) -> Any:
    value: Any = None
    if name in _SUBPACKAGES:
        value = importlib.import_module(f"{__name__}.{name}")
    elif name in _ELSEWHERE:
        value = getattr(importlib.import_module(f"{__name__}.{_ELSEWHERE[name]}"), name)
    elif name in __all__:
        value = getattr(importlib.import_module(f"{__name__}.runtime.dispatch.switch"), name)
    elif name not in _INTERNAL:
        value = importlib.import_module(f"{__name__}.ops").function(name)
    if value is None:
        raise _left_out.no_such_name(__name__, name)
    globals()[name] = value
    return value
