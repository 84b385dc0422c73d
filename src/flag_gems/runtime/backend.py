"""`BackendState`: what this process runs on, and the ops and tuning data that are loaded for it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from flag_gems.runtime.adapters.inspection import inspecting_quickly
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.collector import collector_paused
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.devices import stack
from flag_gems.runtime.devices.detection import choose_arch, choose_vendor, own_arch, prepare_torch
from flag_gems.runtime.dispatch.registry import REGISTRY, split_key
from flag_gems.runtime.observe import notices
from flag_gems.runtime.vendor import Vendor, known_vendors, optional_module

if TYPE_CHECKING:
    from flag_gems.runtime.configs.data import Tuning
    from flag_gems.runtime.devices.driver import Driver

__all__ = ["BackendState", "get_backend_state", "get_vendor_infos"]

GENERIC_PACKAGE = "flag_gems.ops"
_GENERIC_PACKAGES = (GENERIC_PACKAGE, "flag_gems.fused")


class BackendState:
    """Public: `vendor_name`, `device_name` and `arch`. Without an accelerator they are None, "cpu" and None."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        vendor, self.found, self.vendor_source = choose_vendor(environ)
        vendor = prepare_torch(vendor) if vendor else None
        self.vendor = None if vendor and stack.why_unusable() else vendor  # the device stays, and runs stock
        self.vendor_name = self.vendor.name if self.vendor else None
        self.device_name = vendor.device_name if vendor else "cpu"
        self._arch, self.arch_source = choose_arch(self.vendor, self.found, environ) if self.vendor else (None, "")
        self.loaded: list[str] = []  # the layers whose ops have been imported
        self.confirmed = False
        self.import_errors: dict[str, str] = {}  # by module, for the vendor's and the architecture's kernels
        self._planners: dict[str, list[Callable[..., Any]]] = {}
        REGISTRY.listeners.append(lambda op, variant: self._planners.clear())

    def __repr__(self) -> str:
        return f"BackendState(vendor_name={self.vendor_name!r}, device_name={self.device_name!r}, arch={self.arch!r})"

    @property
    def arch(self) -> str | None:
        return self._arch.name if self._arch else None

    @property
    def uses_fnuz(self) -> bool:
        """Whether "fp8" means `float8_e4m3fnuz` on this architecture."""
        return self._arch is not None and self.arch in self._arch.owner.fnuz_archs

    @property
    def layers(self) -> list[str]:
        """The packages that hold ops and tuning data, the most specific first."""
        layers = [GENERIC_PACKAGE]
        if self.vendor:
            layers.insert(0, self.vendor.package)
        if self._arch and self._arch.owner.package not in layers:  # a borrowed architecture brings its vendor's layer
            layers.insert(0, self._arch.owner.package)
        if self._arch and self.arch and importlib.util.find_spec(f"{self._arch.owner.package}.{self.arch}"):
            layers.insert(0, f"{self._arch.owner.package}.{self.arch}")
        return [layer for layer in layers if layer not in self.import_errors]

    def load(self) -> None:
        """Import the generic ops and fused ops, and over them the vendor's and the architecture's."""
        with interrupts.deferred(), LOCK:
            for layer in reversed(self.layers):
                if layer not in self.loaded:
                    with collector_paused(), inspecting_quickly():
                        self._load_layer(layer)
            _ = self.tuning  # so that broken data is an error here, and not a failure of each op

    def _load_layer(self, layer: str) -> None:
        """A specialised kernel that cannot be imported is left out, so its ops run the next planner."""
        errors: dict[str, str] = {}
        if layer == GENERIC_PACKAGE:
            for package in _GENERIC_PACKAGES:
                import_tree(package)
        elif _imported(layer, errors):
            for package in (f"{layer}.ops", f"{layer}.fused"):
                import_tree(package, errors)
            import_tree(f"{layer}.maths")  # generic kernels call it too, so nothing can take its place
        self.import_errors |= errors
        if layer not in errors:
            self.loaded.append(layer)
        if errors:
            module, error = next(iter(errors.items()))
            others = f" (and {len(errors) - 1} more modules)" if len(errors) > 1 else ""
            message = f"more general kernels replace those of {module}{others}, which cannot be imported: {error}"
            notices.warn(message, notices.KernelFailureWarning)

    @functools.cached_property
    def tuning(self) -> Tuning:
        from flag_gems.runtime.configs.data import Tuning

        return Tuning(self.layers)

    @functools.cached_property
    def driver(self) -> Driver:
        if self.vendor is None:
            raise RuntimeError("flag_gems found no accelerator. Set GEMS_VENDOR=interpreter to run kernels on the CPU")
        from flag_gems.runtime.devices.driver import generic_driver

        module = optional_module(f"{self.vendor.package}.driver")
        driver = module.make_driver() if module else generic_driver(self.vendor)
        driver.serve(self.vendor)
        return driver

    def planners(self, key: str) -> list[Callable[..., Any]]:
        """In the order architecture, vendor, generic."""
        if key not in self._planners:
            vendor = self._arch.owner.name if self._arch else self.vendor_name
            self._planners[key] = [each.fn for each in REGISTRY.candidates(*split_key(key), vendor, self.arch)]
        return self._planners[key]

    def ask_device(self) -> None:
        """Settle the architecture before any plan does. This initialises the device."""
        if self.vendor and not self.confirmed:
            with interrupts.deferred(), LOCK:
                self.confirm_arch(self.driver.target(self.driver.current_device()))

    def confirm_arch(self, target: str | None) -> None:
        """Called with the device's real target before the first plan is made. Import has only a guess to go by."""
        self.confirmed = True
        if self.vendor is None or target is None or self.arch_source == "ARCH":
            return
        actual = own_arch(target, self.vendor)
        if actual != self._arch:
            if self._arch:
                notices.warn(f"expected a GPU of architecture {self.arch} but got {target}; using that one's kernels")
            self._arch, self.arch_source = actual, "the driver"
            self.__dict__.pop("tuning", None)
            self._planners.clear()
            self.load()


def import_tree(package: str, errors: dict[str, str] | None = None) -> None:
    """Import a package and all beneath it. A missing one is skipped. A broken one raises, or is added to `errors`."""
    with interrupts.deferred():
        if importlib.util.find_spec(package) is not None and (module := _imported(package, errors)):
            for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
                import_tree(f"{package}.{child.name}", errors)


def _imported(name: str, errors: dict[str, str] | None) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:
        if errors is None:
            raise
        errors[name] = f"{type(error).__name__}: {error}"
        return None


_state = BackendState(os.environ)


def get_backend_state() -> BackendState:
    """The one `BackendState` of this process."""
    return _state


def get_vendor_infos() -> list[Vendor]:
    """The descriptor of every vendor that is built in or installed, whatever this machine has."""
    return list(known_vendors().values())
