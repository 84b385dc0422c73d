"""`MetaKernel`, and the functions that find, apply and remove model kernels."""

from __future__ import annotations

import builtins
import enum
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import nn

from flag_gems.models import patching
from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation
from flag_gems.runtime.dispatch.slots import KERNEL_REGISTRY, MODEL_KERNEL, load_kernels
from flag_gems.runtime.observe import notices

Model = TypeVar("Model", bound=nn.Module)


class KernelType(enum.Enum):
    """In the order in which kernels are applied."""

    FLASH_ATTENTION = "flash_attention"
    RMSNORM = "rmsnorm"
    SWIGLU = "swiglu"
    ROPE = "rope"
    MOE = "moe"
    LOSS = "loss"


class DeviceType(enum.Enum):
    """By `torch.device.type`. AMD's GPUs are `CUDA` too."""

    CPU = "cpu"
    CUDA = "cuda"
    AIPU = "aipu"
    GCU = "gcu"
    MLU = "mlu"
    MUSA = "musa"
    NPU = "npu"
    PTPU = "ptpu"
    TXDA = "txda"
    XPU = "xpu"


class MetaKernel:
    """A change to a model that makes it faster. Subclass it, write `apply`, and call `register_kernel`."""

    type: ClassVar[KernelType]
    device: ClassVar[DeviceType]

    @classmethod
    def register_kernel(cls, kernel_type: KernelType, device_type: DeviceType) -> None:
        """Make this the kernel of its type on the device. Warns if that replaces another."""
        kernel_type, device_type = KernelType(kernel_type), DeviceType(device_type)
        former = KERNEL_REGISTRY.get_kernel(kernel_type, device_type)
        if former not in (None, cls):
            notices.warn(f"{cls.__name__} replaces {former.__name__} for {kernel_type.name} on {device_type.name}")
        cls.type, cls.device = kernel_type, device_type
        REGISTRY.add(MODEL_KERNEL, kernel_type.value, Implementation(device_type.value, cls))

    @classmethod
    def fits(cls, model: nn.Module) -> bool:
        """Whether `discover_kernels` offers the kernel for this model."""
        return True

    @classmethod
    def apply(cls, model: Model) -> Model:
        """Change the model, and return it."""
        raise NotImplementedError(f"{cls.__name__} does not define apply(model)")

    @classmethod
    def remove(cls, model: nn.Module) -> None:
        """Undo `apply`. The default covers a kernel that assigns to the `forward` of modules."""


class Finding(NamedTuple):
    """What a built-in kernel makes of one module."""

    module: str
    kernel: KernelType
    applied: bool
    reason: str | None  # why the module is left alone, or would be


class ModuleKernel(MetaKernel):
    """A kernel that gives other methods to the modules that it recognises."""

    suffixes: ClassVar[tuple[str, ...]]  # of the names of the classes that it looks at

    @classmethod
    def examine(cls, module: nn.Module) -> patching.Patch | str:
        """The attributes to give the module's class, or the reason for leaving it alone."""
        raise NotImplementedError

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, nn.Module, patching.Patch | str]]:
        for name, module in model.named_modules():
            if builtins.type(module).__name__.endswith(cls.suffixes):
                yield name, module, cls.examine(module)

    @classmethod
    def fits(cls, model: nn.Module) -> bool:
        return any(not isinstance(verdict, str) for _, _, verdict in cls.survey(model))

    @classmethod
    def apply(cls, model: Model) -> Model:
        load_kernels()
        for _, module, verdict in cls.survey(model):
            if not isinstance(verdict, str):
                patching.patch(module, cls.type, verdict)
        return model


class _Applied(NamedTuple):
    kernel: type[MetaKernel]
    forwards: list[tuple[nn.Module, Any]]  # the modules whose `forward` it assigned to, and what they had


_APPLIED = "_flag_gems_applied"


def _devices(model: nn.Module) -> list[DeviceType]:
    present = {each.device.type for each in model.parameters()} or {"cpu"}
    return [each for each in DeviceType if each.value in present]


def discover_kernels(model: nn.Module) -> list[type[MetaKernel]]:
    """The registered kernels that fit the model and the device of its parameters, in the order of `KernelType`."""
    devices = _devices(model)
    registered = [KERNEL_REGISTRY.get_kernel(kind, device) for kind in KernelType for device in devices]
    return [kernel for kernel in dict.fromkeys(registered) if kernel is not None and kernel.fits(model)]


def apply_kernel(model: Model, kernel: type[MetaKernel]) -> Model:
    """Apply one kernel to this instance, and return the model."""
    if not (isinstance(kernel, type) and issubclass(kernel, MetaKernel)):
        raise TypeError(f"expected a subclass of MetaKernel, not {kernel!r}")
    if not (hasattr(kernel, "type") and hasattr(kernel, "device")):
        raise TypeError(f"{kernel.__name__} has no type or no device: set them, or call register_kernel")
    devices = _devices(model)
    if not any(each is kernel.device or KERNEL_REGISTRY.get_kernel(kernel.type, each) is kernel for each in devices):
        present = ", ".join(sorted({each.device.type for each in model.parameters()})) or "cpu"
        raise ValueError(f"{kernel.__name__} is for {kernel.device.value}, but the model is on {present}")
    if issubclass(kernel, ModuleKernel):
        return kernel.apply(model)
    before = [(module, vars(module).get("forward")) for module in model.modules()]
    is_method = inspect.isfunction(inspect.getattr_static(kernel, "apply"))
    result = (kernel() if is_method else kernel).apply(model)
    if not isinstance(result, nn.Module):
        raise TypeError(f"{kernel.__name__}.apply must return the model, not {result!r}")
    changed = [(module, former) for module, former in before if vars(module).get("forward") is not former]
    vars(result).setdefault(_APPLIED, []).append(_Applied(kernel, changed))
    return result


def apply_kernels(model: Model, exclude: KernelType | Iterable[KernelType] = ()) -> Model:
    """Apply every kernel that `discover_kernels` finds, and return the model. Move the model to its device first.

    A training step with `labels` then returns no logits, unless `KernelType.LOSS` is excluded.
    """
    excluded = set(map(KernelType, [exclude] if isinstance(exclude, (KernelType, str)) else exclude))
    kernels = discover_kernels(model)
    if not kernels:
        notices.warn("no model kernel fits this model on its present device; kernel_report(model) tells why")
    for kernel in kernels:
        if kernel.type not in excluded:
            model = apply_kernel(model, kernel)
    return model


def remove_kernels(model: Model) -> Model:
    """Undo `apply_kernels` and `apply_kernel`, and return the model."""
    for module in list(model.modules()):
        for kernel, forwards in reversed(vars(module).pop(_APPLIED, [])):
            is_method = inspect.isfunction(inspect.getattr_static(kernel, "remove"))
            (kernel() if is_method else kernel).remove(module)
            for changed, former in forwards:
                vars(changed).pop("forward", None)
                if former is not None:
                    changed.forward = former
        patching.unpatch(module)
    return model


def kernel_report(model: nn.Module) -> list[Finding]:
    """For each module that a built-in kernel looks at: whether the kernel is applied, and if it cannot be, why."""
    devices = _devices(model)
    findings = []
    for kind in KernelType:
        for device in DeviceType:
            kernel = KERNEL_REGISTRY.get_kernel(kind, device)
            for name, module, verdict in kernel.survey(model) if kernel and issubclass(kernel, ModuleKernel) else ():
                is_inherited = patching.inherits_patches(module) and patching.is_patched(module, kind)
                reason = verdict if isinstance(verdict, str) and not is_inherited else None
                if reason is None and device not in devices:
                    reason = f"the model is not on {device.value}"
                findings.append(Finding(name, kind, reason is None and patching.is_patched(module, kind), reason))
    return findings
