"""`kernel_report`: what each built-in kernel made of a model's modules."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from torch import nn

from flag_gems.models import patching
from flag_gems.models.kernel import DeviceType, KernelType, ModuleKernel, devices_of
from flag_gems.models.recognition.specimen import Specimen
from flag_gems.runtime.dispatch.slots import KERNEL_REGISTRY


class Finding(NamedTuple):
    """What a built-in kernel makes of one module."""

    module: str
    kernel: KernelType
    applied: bool
    reason: str | None  # why the module is left alone, or would be


class Report(list[Finding]):
    """A list of findings, which prints as a table with a row for each kernel, class and reason."""

    def __init__(self, classes: dict[str, str]) -> None:
        self.classes = classes  # by the module's name

    def __repr__(self) -> str:
        counts = collections.Counter((each.kernel, self.classes[each.module], *each[2:]) for each in self)
        if not counts:
            return "No module resembles anything that a kernel computes."
        rows = [("Kernel", "Class", "Modules", "Applied")]
        for (kernel, name, applied, reason), count in counts.items():
            rows.append((kernel.name, name, str(count), "yes" if applied else f"no: {reason or 'it fits, though'}"))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        return "\n".join(f"{a:{widths[0]}}  {b:{widths[1]}}  {c:>{widths[2]}}  {d}" for a, b, c, d in rows)


def _is_outdated(module: Any, patch: Any) -> bool:
    specimens = {name: each for name, each in patch.items() if isinstance(each, Specimen)}
    return any(not getattr(module, name, each).holds(module) for name, each in specimens.items())


def kernel_report(model: nn.Module) -> Report:
    """For each module that a built-in kernel looks at: whether the kernel is applied, and if it cannot be, why."""
    devices = devices_of(model)
    report = Report({name: type(module).__name__ for name, module in patching.parts(model)})
    for kind in KernelType:
        for device in DeviceType:
            kernel = KERNEL_REGISTRY.get_kernel(kind, device)
            for name, module, verdict in kernel.survey(model) if kernel and issubclass(kernel, ModuleKernel) else ():
                reason = verdict if isinstance(verdict, str) else None
                if reason is None and _is_outdated(module, verdict):
                    reason = "it has changed since apply_kernels"
                if reason is None and device not in devices:
                    reason = f"the model is not on {device.value}"
                report.append(Finding(name, kind, reason is None and patching.is_patched(module, kind), reason))
    return report
