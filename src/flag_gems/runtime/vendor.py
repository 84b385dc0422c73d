"""The description of a vendor, and how the installed ones are found. Public: the names in `__all__`."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import torch

from flag_gems.runtime.devices.capabilities import StockConventions

__all__ = ["Detection", "Limits", "Vendor"]

VENDORS_PACKAGE = "flag_gems.vendors"  # also the entry point group of the vendors that live elsewhere
STATUSES = ("run on hardware", "compiled only", "declared only", "runs on any CPU")


@dataclass(frozen=True)
class Detection:
    source: str  # how the devices were found, for `flag-gems info`
    count: int | None = None  # None if only the device's own runtime could tell
    target: str | None = None  # the first device's, such as "sm_90" or "gfx942"
    is_certain: bool = True  # if not, any other vendor that is found goes first


@dataclass(frozen=True)
class Limits:
    """What a device cannot exceed. None leaves it to Triton, or to the limits of CUDA."""

    warps: int | None = None  # in one program; a config that asks for more gets this many
    programs: int | None = None  # in one launch; a call that needs more is declined
    processors: int | None = None  # to spread work over, where Triton does not say


@dataclass(frozen=True)
class Vendor:
    """`VENDOR` in a vendor's package. docs/adding-a-vendor.md describes the fields."""

    name: str
    package: str
    device_name: str
    dispatch_key: str
    status: str = "declared only"  # begins with one of `STATUSES`
    probe: Callable[[], Detection | None] | None = None  # must not initialise the device: that would break `fork`
    archs: Mapping[str, str] = field(default_factory=dict)  # name -> a regular expression for its targets
    arch_triton: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the oldest Triton for an architecture
    fnuz_archs: tuple[str, ...] = ()  # those on which "fp8" means float8_e4m3fnuz
    aliases: tuple[str, ...] = ()
    borrows_archs: bool = False  # ARCH may name another vendor's architecture, whose kernels are then loaded
    matches_stock_random: bool = False  # stock draws from Philox in the order that the random engine does
    stock: StockConventions | None = None  # by default those of PyTorch's CPU kernels on a CPU, and CUDA's elsewhere
    support_fp64: bool = True
    support_bf16: bool = True
    support_int64: bool = True
    # The signs by which a vendor without a `probe` is found.
    variable: str | None = None  # an environment variable that its SDK sets
    torch_attribute: str | None = None  # present only in its build of PyTorch, or with its extension
    torch_extension: str | None = None  # the module that adds its device to PyTorch
    activate: Callable[[], None] | None = None  # runs at import once the vendor is chosen, before PyTorch is asked
    device_query_cmd: str | None = None  # succeeds only where it has a device
    triton_extra_name: str | None = None  # its math library is `triton.language.extra.<name>.libdevice`
    missing_math: tuple[str, ...] = ()  # functions that the library names, but that must not be used
    limits: Limits = Limits()
    unused_ops: tuple[str, ...] = ()  # left to PyTorch unless a user includes them by name
    arch_unused_ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # more of them, by architecture
    only_ops: tuple[str, ...] | None = None  # if given, all others count as unused

    def __post_init__(self) -> None:
        if not (self.name.isidentifier() and self.name.islower()):
            raise ValueError(f"a vendor's name is a lower-case identifier, not {self.name!r}")
        if not self.status.startswith(STATUSES):
            raise ValueError(f"the status of {self.name} must begin with one of: {', '.join(STATUSES[:3])}")
        for name in ("aliases", "missing_math", "unused_ops", "only_ops"):
            if isinstance(getattr(self, name), str):
                raise TypeError(f"`{name}` of {self.name} is a tuple of names, not a string")

    @property
    def vendor_name(self) -> str:
        return self.name

    def unused_on(self, arch: str | None) -> tuple[str, ...]:
        """Until the architecture is known, the ops that any of them leaves out."""
        lists = self.arch_unused_ops.values() if arch is None else [self.arch_unused_ops.get(arch, ())]
        return tuple(itertools.chain(self.unused_ops, *lists))

    @property
    def missing_dtypes(self) -> frozenset[torch.dtype]:
        groups = (
            (self.support_fp64, [torch.float64]),
            (self.support_bf16, [torch.bfloat16]),
            (self.support_int64, [torch.int64, torch.uint64]),
        )
        return frozenset(dtype for is_supported, dtypes in groups if not is_supported for dtype in dtypes)


def optional_module(name: str) -> ModuleType | None:
    """None if the module is not there. One that is there and fails, even by a missing import of its own, raises."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _load(entry: importlib.metadata.EntryPoint) -> Vendor:
    try:
        loaded = entry.load()
        vendor = getattr(loaded, "VENDOR", loaded)
        if not isinstance(vendor, Vendor):
            raise TypeError(f"it is a {type(vendor).__name__}, not a Vendor")
        if vendor.name != entry.name:
            raise ValueError(f"it calls itself {vendor.name!r}")
    except Exception as error:
        raise ImportError(
            f"the flag_gems vendor {entry.name!r} ({entry.value}) is broken: {type(error).__name__}: {error}. "
            f"Fix or uninstall {entry.dist.name if entry.dist else 'its package'}"
        ) from error
    return vendor


@functools.cache
def known_vendors() -> dict[str, Vendor]:
    """Those of other packages first. One that has the name of a built-in vendor replaces it."""
    vendors: dict[str, Vendor] = {}
    for entry in sorted(importlib.metadata.entry_points(group=VENDORS_PACKAGE), key=lambda each: each.name):
        vendor = _load(entry)
        if vendors.setdefault(entry.name, vendor) is not vendor:
            packages = f"{vendors[entry.name].package} and {vendor.package}"
            raise ImportError(f"both {packages} declare the flag_gems vendor {entry.name!r}. Uninstall one")
    for each in pkgutil.iter_modules(importlib.import_module(VENDORS_PACKAGE).__path__):
        if each.ispkg and each.name not in vendors:
            vendors[each.name] = importlib.import_module(f"{VENDORS_PACKAGE}.{each.name}").VENDOR
    return vendors
