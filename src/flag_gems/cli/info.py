"""Show what was detected, from where, and what is loaded."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import platform

import torch

import flag_gems
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.devices import stack
from flag_gems.runtime.planning.dtypes import dtype_name
from flag_gems.runtime.vendor import STATUSES, VENDORS_PACKAGE, Vendor, known_vendors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _by_status() -> str:
    names: dict[str, list[str]] = {}
    for vendor in sorted(
        known_vendors().values(), key=lambda each: [*map(each.status.startswith, STATUSES)].index(True)
    ):
        is_built_in = vendor.package.startswith(f"{VENDORS_PACKAGE}.")
        names.setdefault(vendor.status, []).append(vendor.name + ("" if is_built_in else f" ({vendor.package})"))
    return "\n".join(f"{', '.join(some)}: {status}" for status, some in names.items())


def _restrictions(vendor: Vendor, arch: str | None) -> dict[str, str]:
    """The rows that apply."""
    limits = [f"{value} {name}" for name, value in vars(vendor.limits).items() if value]
    rows = {
        "lacks": ", ".join([*sorted(map(dtype_name, vendor.missing_dtypes)), *vendor.missing_math]),
        "limits": ", ".join(limits),
        "left to stock": ", ".join(vendor.unused_on(arch)),
        "only these": ", ".join(vendor.only_ops or ()),
    }
    return {name: value for name, value in rows.items() if value}


def _launcher() -> str:
    from flag_gems.runtime.dispatch.overrides import get_overrides

    launcher = get_overrides().launcher
    return launcher.name + (f" ({launcher.path})" if hasattr(launcher, "path") else "")


def _store() -> str:
    from flag_gems.runtime.configs.tunable import current_store

    store = current_store()
    return f"{store.journal.folder} (results for {store.size} classes of calls)" if store.journal else "none"


def run(arguments: argparse.Namespace) -> int:
    state = get_backend_state()
    rows = {
        "flag_gems": flag_gems.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": importlib.import_module("triton").__version__ if stack.triton_release() else "none",
        "vendor": f"{state.vendor_name or 'none'} ({state.vendor_source})",
    }
    if state.vendor is None:
        advice = stack.why_unusable() or "GEMS_VENDOR=interpreter runs the kernels on the CPU"
        rows["hint"] = f"enable() changes nothing here: {advice}"
    else:
        from flag_gems.runtime.declare import DECLARED, is_own
        from flag_gems.runtime.dispatch.registry import REGISTRY, split_key

        state.load()
        with contextlib.suppress(RuntimeError):  # the rows below say why
            state.ask_device()
        keys = [key for key in DECLARED if not is_own(key)]
        generic = {key: REGISTRY.implementations(*split_key(key))[0].fn for key in keys}
        replaced = sorted({DECLARED[key].name for key in keys if state.planners(key)[0] is not generic[key]})
        rows |= {
            "status": state.vendor.status,
            "device": state.device_name
            + (f" ({state.found.count} found)" if state.found and state.found.count else ""),
            "arch": f"{state.arch or 'none'} ({state.arch_source})",
            "policy": os.environ.get("GEMS_POLICY") or "fastest",
            "layers": ", ".join(state.layers),
            "tuning data": "\n".join(map(str, state.tuning.files + state.tuning.find("tune_configs.yaml"))) or "none",
            "ops": f"{len({DECLARED[key].name for key in keys})}, as {len(keys)} aten overloads",
            "vendor's ops": ", ".join(replaced) or "none",
            **{f"broken {number}": ": ".join(each) for number, each in enumerate(state.import_errors.items(), 1)},
            **_restrictions(state.vendor, state.arch),
        }
        for name, describe in (("launcher", _launcher), ("tuning store", _store)):
            try:
                rows[name] = describe()
            except RuntimeError as error:  # a vendor that was forced, and whose device is not there
                rows[name] = f"none: {error}"
    if not stack.why_unusable():
        rows["providers"] = str(flag_gems.extern.enable())
    rows["known vendors"] = _by_status()
    for name, value in rows.items():
        print(f"{name:<14} " + str(value).replace("\n", "\n" + " " * 15))
    return 0
