"""Chooses the vendor and the architecture, from the environment or else from the hardware."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.devices import probes, stack
from flag_gems.runtime.observe import notices
from flag_gems.runtime.vendor import VENDORS_PACKAGE, Detection, Vendor, known_vendors, optional_module

VENDOR_VARIABLES = ("GEMS_VENDOR", "FLAGGEMS_VENDOR", "GEMS_BACKEND", "FLAGGEMS_BACKEND")


class Arch(NamedTuple):
    name: str | None  # None for a GPU that no vendor has a name for: it runs the vendor's common kernels
    owner: Vendor


def choose_vendor(environ: Mapping[str, str]) -> tuple[Vendor | None, Detection | None, str]:
    """The vendor, its devices if any were found, and what decided."""
    vendors = known_vendors()
    for vendor in vendors.values():
        if vendor.variable and vendor.variable in environ:
            return vendor, Detection(vendor.variable), vendor.variable
    for variable in VENDOR_VARIABLES:
        wanted = environ.get(variable, "").strip().lower()
        if not wanted:
            continue
        for vendor in vendors.values():
            if wanted == vendor.name or wanted in vendor.aliases:
                return vendor, vendor.probe() if vendor.probe else probes.by_attribute(vendor), variable
        raise ValueError(f"{variable}={environ[variable]!r} is no known vendor. Known vendors: {', '.join(vendors)}")
    likely: tuple[Vendor | None, Detection | None, str] = None, None, "no accelerator found"
    for vendor, found in _searches(list(vendors.values())):
        if found and found.is_certain:
            return vendor, found, found.source
        if found and likely[0] is None:
            likely = vendor, found, found.source
    return likely


def _searches(vendors: list[Vendor]) -> Iterator[tuple[Vendor, Detection | None]]:
    """A vendor's own PyTorch comes first, since its devices may imitate another's. Subprocesses come last."""
    yield from ((each, probes.by_attribute(each)) for each in vendors)
    yield from ((each, each.probe()) for each in vendors if each.probe)
    yield from ((each, probes.by_command(each)) for each in vendors if not each.probe)


def prepare_torch(vendor: Vendor) -> Vendor:
    """Make the vendor's device known to PyTorch. A device that renames PrivateUse1 dispatches on that key."""
    if vendor.activate:
        try:
            vendor.activate()
        except Exception as error:  # importing must not fail; `enable()` then says what is missing
            notices.warn(f"could not activate Triton's driver for {vendor.name}: {type(error).__name__}: {error}")
    if vendor.torch_extension and not hasattr(torch, vendor.device_name):
        optional_module(vendor.torch_extension)
    if vendor.dispatch_key != "PrivateUse1" and torch_private.private_use_name() == vendor.device_name:
        return dataclasses.replace(vendor, dispatch_key="PrivateUse1")
    return vendor


def normalise_target(text: str) -> str:
    """`sm_90` for any of `sm_90`, `sm_90a`, `sm90`, `90`, `9.0` and `9`. Other spellings are only lower-cased."""
    text = text.strip().lower().partition(":")[0]  # AMD appends features: gfx942:sramecc+
    if match := re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?", text):
        # A bare 32, 64 or 386 is a build system's word size.
        return f"sm_{match[1]}{match[2]}" if text.startswith(("sm", "compute")) or 7 <= int(match[1]) <= 15 else text
    return f"sm_{text}0" if text in ("7", "8", "9") else text


def find_arch(text: str, vendor: Vendor) -> Arch | None:
    """The architecture that `text` names, looked up at `vendor` first. None if it is no GPU's name."""
    target = normalise_target(text)
    archs = [(owner, *arch) for owner in (vendor, *known_vendors().values()) for arch in owner.archs.items()]
    named = [Arch(name, owner) for owner, name, _ in archs if target == name]
    # Another package's pattern may match anything, so only its names can be borrowed.
    matched = [
        Arch(name or None, owner)
        for owner, name, pattern in archs
        if re.fullmatch(pattern, target) and (owner is vendor or owner.package.startswith(f"{VENDORS_PACKAGE}."))
    ]
    arch = next(iter(named + matched), None)
    if arch and (oldest := arch.owner.arch_triton.get(arch.name or "")) and (stack.triton_release() or ()) < oldest:
        return Arch(None, arch.owner)  # its configs and routing were measured with its kernels, so they go too
    return arch


def own_arch(target: str, vendor: Vendor) -> Arch | None:
    """A device that reports another vendor's target, as those that imitate CUDA do, does not get its kernels."""
    arch = find_arch(target, vendor)
    return arch if arch and arch.owner is vendor else None


def choose_arch(vendor: Vendor, found: Detection | None, environ: Mapping[str, str]) -> tuple[Arch | None, str]:
    """The architecture, and what decided."""
    text = environ.get("ARCH", "")
    if text.strip():
        arch = find_arch(text, vendor)
        if arch and (arch.owner is vendor or vendor.borrows_archs):
            return arch, "ARCH"
        why = f"is an architecture of {arch.owner.name}, not of {vendor.name}" if arch else "names no GPU architecture"
        notices.warn(f"ignoring ARCH={text!r}, which {why}")
    if found and found.target:
        return own_arch(found.target, vendor), found.source
    return None, "not detected"
