"""Puts our kernels into vLLM. The public API is `__all__`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from flag_gems.patches import vllm_layers, vllm_ops
from flag_gems.patches.targets import FunctionPatch, OpPatch, Skipped, load_extensions, patch_function, patch_op
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.dispatch.slots import load_kernels
from flag_gems.runtime.observe import notices

__all__ = ["Outcome", "apply_gems_patches_to_vllm", "patch_empty_vllm"]


Patch = TypeVar("Patch", OpPatch, FunctionPatch)


class Outcome(NamedTuple):
    target: str
    applied: bool
    reason: str  # why it was skipped


def patch_empty_vllm() -> list[Outcome]:
    """Override vLLM's `torch.ops`, and define those that are absent. Needs no vLLM, and may be called again."""
    return _warn_of_skipped(_patch_ops())


def apply_gems_patches_to_vllm(verbose: bool = True) -> list[Outcome]:
    """`patch_empty_vllm()`, and vLLM's layers. Call it before the model is built. There is no undo."""
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError("vLLM is not installed. patch_empty_vllm() defines its ops without it", name="vllm")
    outcomes = _patch_ops()  # first, since the layers look their ops up on import
    outcomes += _each(vllm_layers.PATCHES, patch_function)
    if verbose:
        for target, applied, reason in outcomes:
            print(f"flag_gems: patched {target}" if applied else f"flag_gems: skipped {target}: {reason}")
    return _warn_of_skipped(outcomes)


def _patch_ops() -> list[Outcome]:
    if not _obstacle():
        load_kernels()
        load_extensions()
    return _each(vllm_ops.PATCHES, patch_op)


def wants_batch_invariance() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0")


def _obstacle() -> str:
    if get_backend_state().vendor is None:
        return "flag_gems found no accelerator"
    if wants_batch_invariance():
        return "VLLM_BATCH_INVARIANT is set, and our kernels' order of summation depends on the batch"
    return ""


def _each(patches: Iterable[Patch], apply: Callable[[Patch], None]) -> list[Outcome]:
    outcomes = []
    for patch in patches:
        reason = _obstacle()
        try:
            if not reason:
                apply(patch)
        except Skipped as skipped:
            reason = str(skipped)
        outcomes.append(Outcome(patch.target, not reason, reason))
    return outcomes


def _warn_of_skipped(outcomes: list[Outcome]) -> list[Outcome]:
    skipped = [f"{target} ({reason})" for target, applied, reason in outcomes if not applied]
    if skipped:
        notices.warn(f"vLLM keeps its own kernels: {_obstacle() or '; '.join(skipped)}")
    return outcomes
