"""`MetaKernel`, and the functions that find, apply and remove model kernels."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import nn

from flag_gems import runtime
from flag_gems.models import patching
from flag_gems.models.generation import store
from flag_gems.runtime.concurrency import interrupts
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
    LINEAR_ATTENTION = "linear_attention"
    MLA = "mla"
    LOSS = "loss"
    GENERATION = "generation"
    FP8 = "fp8"
    LORA = "lora"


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
    def anticipate(cls, model: nn.Module) -> None:
        """Prepare for modules that the model gets later. `apply_kernels` calls it even if the kernel does not fit."""

    @classmethod
    def remove(cls, model: nn.Module) -> None:
        """Undo `apply`. The default covers a kernel that assigns to the `forward` of modules."""


class ModuleKernel(MetaKernel):
    """A kernel that gives other methods to the modules that it recognises."""

    @classmethod
    def examine(cls, module: nn.Module) -> patching.Patch | str | None:
        """The patch for the module, the reason for leaving it alone, or None if it is nothing like the kernel."""
        raise NotImplementedError

    @classmethod
    def survey(cls, model: nn.Module) -> Iterator[tuple[str, Any, patching.Patch | str]]:
        for name, module in patching.parts(model):
            if patching.is_opaque(module):
                continue
            with interrupts.deferred():
                try:
                    verdict = cls.examine(module) if isinstance(module, nn.Module) else cls.examine_processor(module)
                except Exception as error:  # the class is anyone's, and its properties may do anything
                    verdict = f"inspecting it raised {error!r}"
            if isinstance(verdict, dict) and patching.has_foreign_forward(module):
                verdict = "something else has replaced its forward"
            if verdict is not None:
                yield name, module, verdict

    @classmethod
    def examine_processor(cls, processor: Any) -> patching.Patch | str | None:
        """As `examine`, for the object to which an attention module of diffusers hands its work."""
        return None

    @classmethod
    def fits(cls, model: nn.Module) -> bool:
        return any(not isinstance(verdict, str) for _, _, verdict in cls.survey(model))

    @classmethod
    def apply(cls, model: Model) -> Model:
        load_kernels()
        for _, module, verdict in list(cls.survey(model)):
            if not isinstance(verdict, str):
                patching.patch(module, cls.type, verdict)
        return model


class _Applied(NamedTuple):
    kernel: type[MetaKernel]
    forwards: list[tuple[nn.Module, Any]]  # the modules whose `forward` it assigned to, and what they had


_APPLIED = "_flag_gems_applied"
AWAITS_ADAPTER = "_flag_gems_awaits_adapter"  # an attribute of linear layers


def _device_names(model: nn.Module) -> set[str]:
    """Where the model computes. Accelerate keeps offloaded weights elsewhere, and its hooks move them there."""
    hooks = [vars(module).get("_hf_hook") for module in model.modules()]
    hooks = [each for hook in hooks if hook is not None for each in getattr(hook, "hooks", [hook])]
    targets: set[Any] = {getattr(each, "execution_device", None) for each in hooks} - {None}
    present = {each.device for each in model.parameters()} | {torch.device(each) for each in targets}
    return {each.type for each in present} or {runtime.device.name}


def devices_of(model: nn.Module) -> list[DeviceType]:
    present = _device_names(model)
    return [each for each in DeviceType if each.value in present]


def _kernel_type(value: KernelType | str) -> KernelType:
    try:
        return KernelType(value.lower() if isinstance(value, str) else value)
    except ValueError:
        valid = ", ".join(repr(each.value) for each in KernelType)
        raise ValueError(f"cannot exclude {value!r}: expected a KernelType, or one of {valid}") from None


def _registered(model: nn.Module) -> list[type[MetaKernel]]:
    devices = devices_of(model)
    registered = [KERNEL_REGISTRY.get_kernel(kind, device) for kind in KernelType for device in devices]
    return [kernel for kernel in dict.fromkeys(registered) if kernel is not None]


def discover_kernels(model: nn.Module) -> list[type[MetaKernel]]:
    """The registered kernels that fit the model and the device of its parameters, in the order of `KernelType`."""
    return [kernel for kernel in _registered(model) if kernel.fits(model)]


def apply_kernel(model: Model, kernel: type[MetaKernel]) -> Model:
    """Apply one kernel to this instance, and return the model."""
    if not (isinstance(kernel, type) and issubclass(kernel, MetaKernel)):
        raise TypeError(f"expected a subclass of MetaKernel, not {kernel!r}")
    if not (hasattr(kernel, "type") and hasattr(kernel, "device")):
        raise TypeError(f"{kernel.__name__} has no type or no device: set them, or call register_kernel")
    devices = devices_of(model)
    if not any(each is kernel.device or KERNEL_REGISTRY.get_kernel(kernel.type, each) is kernel for each in devices):
        present = ", ".join(sorted(_device_names(model)))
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
    """Apply every kernel that `discover_kernels` finds, and return the model. Move the model to its device first."""
    excluded = set(
        map(_kernel_type, exclude if isinstance(exclude, Iterable) and type(exclude) is not str else [exclude])
    )
    kernels = discover_kernels(model)
    if not kernels:
        notices.warn("no model kernel fits this model on its present device; kernel_report(model) tells why")
    for kernel in kernels:
        if kernel.type not in excluded:
            model = apply_kernel(model, kernel)
    for kernel in _registered(model):
        if kernel.type not in excluded:
            kernel.anticipate(model)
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
        store.forget(module)
        vars(module).pop(AWAITS_ADAPTER, None)
    for _, part in patching.parts(model):
        patching.unpatch(part)
    return model
