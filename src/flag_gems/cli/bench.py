"""Time the kernels against stock PyTorch, which includes cuBLAS and cuDNN."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable

import flag_gems


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", help="suites, workloads, or the start of a case's name; default: memory gemm host"
    )
    parser.add_argument("--list", action="store_true", help="list the names, and time nothing")
    parser.add_argument("--against", default="", help="for workloads: any of enable,triton,kernels,liger,compile")


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.benchmark import case, host, kernels, models
    from flag_gems.testing.workers import in_child

    special: dict[str, Callable[[], bool]] = {
        "host": host.run,
        "shapes": host.many_shapes,
        "first-step": models.first_steps,
    }
    if arguments.list:
        for suite, names in case.kinds_by_suite().items():
            print(f"{suite}: {'; '.join(names)}")
        print(f"workloads (`models` runs them all): {'; '.join(models.WORKLOADS)}\nfurther: {'; '.join(special)}")
        return 0
    names = arguments.names or ["memory", "gemm", "host"]
    workloads = [each for each in models.WORKLOADS if each in names or "models" in names]
    kinds = [each for each in names if each not in (*special, *models.WORKLOADS, "models")]
    variants = [each.strip() for each in arguments.against.split(",") if each.strip()] or models.DEFAULT_VARIANTS
    case.check_names(kinds)
    if unknown := [each for each in variants if each not in models.VARIANTS]:
        raise ValueError(f"--against: unknown {unknown[0]!r}. Choose from: {', '.join(models.VARIANTS)}")
    if flag_gems.device != "cuda" or not flag_gems.runtime.device.device_count:
        print("flag-gems: bench needs a GPU, and none is in use. The interpreter's times mean nothing", file=sys.stderr)
        return 1
    passed = [in_child(functools.partial(kernels.run, kinds))] if kinds else []
    passed += [in_child(special[name]) for name in names if name in special]
    passed += [models.run(workloads, variants)] if workloads else []
    return 0 if all(passed) else 1
