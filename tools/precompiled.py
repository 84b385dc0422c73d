"""Checks what one Triton makes of Hopper's kernels on an H100 or H200 that has another Triton.

python tools/precompiled.py build bundle.zip    with the Triton to check; needs no GPU
python tools/precompiled.py check bundle.zip    on the GPU, from the same commit

`check` launches the bundle's binaries through the native replay, and compiles nothing. A call passes if its error
against float64 is within three times stock's.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.update(GEMS_VENDOR="nvidia", ARCH="sm_90", GEMS_LAUNCHER="native")

import torch
import triton
from precompiled_cases import CASES, SEED, Case

import flag_gems
from flag_gems.harness.calls import tensors_in
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import is_own
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.dispatch.stock import run_reference
from flag_gems.runtime.planning.describe import describe
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.planning.variants import Constant, Variant
from flag_gems.vendors.nvidia.driver import make_compile_only_driver

LAUNCH_FIELDS = ("num_warps", "num_ctas", "shared", "launch_pdl", "launch_cooperative_grid", "tensordesc_meta")
LEAST_TOLERANCE = 2**-7  # two roundings to bfloat16
REPEATS = 3  # a race need not show at once


def file_name(variant: Variant) -> str:
    """The same under every Triton, whose releases spell layouts and jit functions differently."""

    def spell(entry: Any) -> Any:
        if isinstance(entry, Constant):
            return "constant", spell(entry.value)
        if isinstance(entry, tuple):
            return list(map(spell, entry))
        if isinstance(entry, str):
            return entry.partition("]")[0]  # a descriptor's layout follows from its dtype and block
        return triton_private.python_function(entry).__qualname__ if hasattr(entry, "fn") else repr(entry)

    digest = hashlib.sha256(repr([spell(variant.signature), variant.options]).encode()).hexdigest()
    return f"{variant.name}-{digest[:12]}"


def plan_all(load: Callable[[Variant, int], LoadedKernel]) -> None:
    """Calls `load` once for each variant that the cases launch."""
    state, driver = get_backend_state(), make_compile_only_driver("sm_90")
    state.load()
    if state.arch != "hopper" or state.import_errors:
        sys.exit(f"Hopper's kernels did not load: {state.import_errors or 'they need Triton 3.6'}")
    driver.load = load  # type: ignore[method-assign,assignment]
    from flag_gems.vendors.nvidia.hopper.ops.attention import dropout_tiles

    dropout_tiles.knows_cudnns_mask = lambda: True  # the two machines may have different releases of cuDNN
    for case in CASES:
        call, _ = case.make("meta")
        planning = Planning(call.key, state, driver, routes=False)
        if decline := planning.plan_or_raise(describe(call.schema, call.arguments, "cuda", pretend=True)).decline:
            sys.exit(f"{case.label} was declined: {decline}")


def build(path: Path) -> int:
    variants: list[Variant] = []
    plan_all(lambda variant, index: variants.append(variant) or LoadedKernel(variant))  # type: ignore[func-returns-value]
    driver = make_compile_only_driver("sm_90")
    files = {"triton.json": json.dumps(triton.__version__)}
    for variant in variants:
        kernel, name = driver.load(variant, 0), file_name(variant)
        launch = {field: getattr(kernel.compiled.metadata, field) for field in LAUNCH_FIELDS}
        files[f"{name}.json"] = json.dumps({**launch, "scratch": kernel.scratch_per_program})
        files[f"{name}.cubin"] = kernel.compiled.kernel
        print(name, flush=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as bundle:
        for name, content in files.items():
            bundle.writestr(name, content)
    print(f"{path}: {len(variants)} kernels from Triton {triton.__version__}")
    return 0


def read_kernel(bundle: zipfile.ZipFile, variant: Variant) -> LoadedKernel:
    name = file_name(variant)
    if f"{name}.cubin" not in bundle.namelist():
        raise ValueError(f"{bundle.filename} lacks {name}. Build it again from this commit")
    metadata = SimpleNamespace(**json.loads(bundle.read(f"{name}.json")), target=SimpleNamespace(warp_size=32))
    compiled = SimpleNamespace(name=variant.name, kernel=bundle.read(f"{name}.cubin"), metadata=metadata)
    return LoadedKernel(variant, compiled, scratch_per_program=metadata.scratch)


def worst_error(returned: Any, exact: list[torch.Tensor]) -> float:
    """Relative to each row's size, so that one wrong row shows. NaN counts as infinite."""
    errors = []
    for result, wanted in zip(tensors_in(returned), exact):
        size = wanted.abs().amax(-1, keepdim=True) + wanted.square().mean().sqrt()
        errors.append(((result.double() - wanted).abs() / size).nan_to_num(torch.inf).max().item())
    return max(errors)


def seeded(run: Callable[[], Any]) -> Any:
    torch.manual_seed(SEED)
    return run()


def passes(case: Case) -> bool:
    torch.manual_seed(0)
    call, reference = case.make("cuda")
    exact = reference()
    flag_gems.reset_stats()
    with flag_gems.use_gems(include=[] if is_own(call.key) else [call.key], policy="triton"):
        results = [seeded(call) for _ in range(REPEATS)]  # all alive, so that none can inherit a right answer's memory
    reasons = list(flag_gems.stats()[call.key].reasons)
    theirs = run_reference(call.key, "to compare", *call.arguments) if is_own(call.key) else seeded(call)
    ours, stock = max(worst_error(each, exact) for each in results), worst_error(theirs, exact)
    is_right = not reasons and ours <= max(3 * stock, LEAST_TOLERANCE) < 1
    print(f"{'ok    ' if is_right else 'FAILED'} {case.label}: error {ours:.1e}, stock's {stock:.1e}", *reasons)
    return is_right


def check(path: Path) -> int:
    bundle = zipfile.ZipFile(path)
    version = json.loads(bundle.read("triton.json"))
    triton_private.VERSION = tuple(map(int, version.split(".")[:2]))  # planners avoid each release's miscompiles
    plan_all(lambda variant, index: read_kernel(bundle, variant))
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit(f"{path} has every kernel that this commit needs, but there is no sm_90 GPU to run them on")

    def load(variant: Variant, index: int) -> LoadedKernel:
        kernel = read_kernel(bundle, variant)
        kernel.function = triton_private.load_function(kernel.compiled, index)
        return kernel

    driver = get_backend_state().driver
    driver.load = load  # type: ignore[method-assign]
    driver.hardware = make_compile_only_driver("sm_90").hardware  # type: ignore[method-assign]  # as `build` planned
    failed = sum(not passes(case) for case in CASES)
    print(f"Triton {version}'s binaries on {torch.cuda.get_device_name()}: {failed} of {len(CASES)} calls failed")
    return 1 if failed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("build", "check"))
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()
    try:
        return (build if arguments.step == "build" else check)(arguments.bundle)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
