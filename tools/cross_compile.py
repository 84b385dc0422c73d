"""Compiles kernels for GPUs that need not be present, and checks what the compiler made of them.

python tools/cross_compile.py                  the six targets: every kernel, its largest tiles, and the hot calls
python tools/cross_compile.py --all            the same with every variant that a test or a benchmark uses
python tools/cross_compile.py softmax -v       one op or family on sm_90, with each variant's resources
python tools/cross_compile.py --bench gelu     the variants that benchmark cases use
python tools/cross_compile.py --hot -v         only the calls that must have wide loads and matrix instructions
"""

from __future__ import annotations

import argparse
import collections
import importlib
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import machine_code

TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1100")
SLOW_SECONDS = 10
MOST_SECONDS = 900


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="ops or families; with --bench, suites or kinds")
    parser.add_argument("--target", help=f"one or more, with commas. Default: {','.join(TARGETS)}; with names, sm_90")
    parser.add_argument("--bench", action="store_true")
    parser.add_argument("--hot", action="store_true")
    parser.add_argument("--frontend", action="store_true", help="stop at Triton IR, which is ten times as fast")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--dtypes", default="", help="such as float32,int64, or `all`; default: bfloat16 and float32")
    parser.add_argument("--most", type=int, default=0, help="compile only this many variants of each kernel")
    parser.add_argument("--jobs", type=int, help="processes; default: one for each core")
    parser.add_argument("--dump", type=Path, help="a folder for each variant's ttgir, assembly and binary")
    parser.add_argument("-v", "--verbose", action="store_true")
    return parser.parse_args()


def test_calls(names: list[str], dtypes: str) -> Iterator[Any]:
    import torch

    from flag_gems.runtime.planning.dtypes import dtype_name
    from flag_gems.testing import suite

    for op in suite.all_ops().values():
        if not names or op.name in names or op.family in names:
            chosen = [each for each in op.dtypes if dtypes == "all" or dtype_name(each) in dtypes.split(",")]
            usual = [each for each in (torch.bfloat16, torch.float32) if each in op.dtypes] or op.dtypes[-1:]
            for dtype in chosen or usual:
                yield from suite.own_calls(op, "cpu", dtype)


def bench_calls(names: list[str]) -> Iterator[Any]:
    from flag_gems.benchmark.case import select_cases
    from flag_gems.harness.calls import collect
    from flag_gems.runtime.declare import DECLARED

    for _, case in select_cases(names, "meta"):
        try:
            inputs = case.make()
        except Exception as error:
            if names:
                print(f"{case.label}: cannot be made without data: {error}")
            continue
        yield from collect(lambda: case.run(*inputs), DECLARED, may_fail=True)  # noqa: B023


def hot_calls() -> list[tuple[Any, bool]]:
    """What a transformer and a ResNet spend their time in, and whether each multiplies matrices."""
    import torch

    from flag_gems.harness.calls import call

    def half(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    x, weight, q, flash = half(8192, 4096), half(4096), half(4, 32, 2048, 128), "_scaled_dot_product_flash_attention"
    image, filters = half(64, 56, 56, 128).permute(0, 3, 1, 2), half(128, 3, 3, 128).permute(0, 3, 1, 2)
    lse, seed = q[..., 0].float(), torch.empty(2, dtype=torch.uint64, device="meta")
    streaming = [
        call("add.Tensor", x, x),
        call("gelu", x),
        call("_to_copy", x, dtype=torch.float32),
        call("sum.dim_IntList", x, [1]),
        call("_softmax", x, 1, False),
        call("native_layer_norm", x, [4096], weight, weight, 1e-5),
        call("_fused_rms_norm", x, [4096], weight, 1e-5),
        call("mm", half(1, 4096), x.t()),
    ]
    multiplying = [
        call("mm", x, x.t()),
        call("convolution", image, filters, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
        call(flash, q, q, q, 0.0, True),
        call(f"{flash}_backward", q, q, q, q, q, lse, None, None, 2048, 2048, 0.0, True, seed, seed[0]),
    ]
    return [(each, False) for each in streaming] + [(each, True) for each in multiplying]


@dataclass(eq=False)
class Job:
    """One variant for one target."""

    target: Target
    variant: Any
    call: Any  # the first that uses it
    is_large: bool  # a benchmark uses it

    def constants(self) -> list[int]:
        values = [getattr(each, "value", None) for each in self.variant.signature]
        return [each for each in values if type(each) is int and each > 1]

    def size(self) -> int:
        """In rough proportion to the shared memory that it could take."""
        return math.prod(self.constants()) * dict(self.variant.options).get("num_stages", 1)


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    resources: str = ""
    seconds: float = 0
    wide_loads: bool = False
    multiplies: bool = False
    matrix_instructions: bool = False


class Target:
    """Plans calls for one GPU, and notes their variants without compiling them."""

    def __init__(self, name: str) -> None:
        from flag_gems.runtime.backend import BackendState

        self.name = name
        self.state = BackendState({"GEMS_VENDOR": "amd" if name.startswith("gfx") else "nvidia", "ARCH": name})
        self.state.load()
        assert self.state.vendor is not None
        self.driver = importlib.import_module(f"{self.state.vendor.package}.driver").make_compile_only_driver(name)
        self.jobs: dict[Any, Job] = {}  # by the kernel that stands in for the compiled one
        self.without_dtype: set[int] = set()  # kernels with a variant that this target declines

    def plan(self, call: Any, is_large: bool) -> Any:
        from flag_gems.runtime import backend
        from flag_gems.runtime.planning.describe import describe
        from flag_gems.runtime.planning.planner import Planning

        backend._state, self.driver.load = self.state, self._note
        planning = Planning(call.key, self.state, self.driver, routes=False)
        plan = planning.plan_or_raise(describe(call.schema, call.arguments, self.driver.device_type, pretend=True))
        for kernel in (each.kernel for each in plan.launches):
            self.jobs.setdefault(kernel, Job(self, kernel.variant, call, is_large))
        return plan

    def _note(self, variant: Any, index: int) -> Any:
        from flag_gems.runtime.declines import Unsupported
        from flag_gems.runtime.devices.driver import LoadedKernel

        try:
            self.driver.compiler.check_dtypes(variant)
        except Unsupported:
            self.without_dtype.add(id(variant.kernel))
            raise
        return LoadedKernel(variant)

    def unreached(self) -> list[str]:
        """The `gems_*` jit functions of this target's layers that no call launches."""
        layered = [f"{layer}.{part}." for layer in self.state.layers for part in ("ops", "fused")]
        packages = ("flag_gems.engines.", "flag_gems.fused.", "flag_gems.ops.", *layered)
        members = [
            each for name, module in sys.modules.items() if name.startswith(packages) for each in vars(module).items()
        ]
        reached = {id(job.variant.kernel) for job in self.jobs.values()} | self.without_dtype
        return sorted(
            {
                name
                for name, each in members
                if name.startswith("gems_") and hasattr(each, "fn") and id(each) not in reached
            }
        )


def choose(targets: list[Target]) -> list[Job]:
    """For each target every kernel at its largest, and each tile of the pipelined ones that the benchmarks use.

    A kernel that many ops share, such as the pointwise one, is compiled with each op's maths for one target of each
    vendor. The targets take turns at that.
    """
    chosen: dict[Any, Job] = {}
    by_name: dict[Any, dict[Target, Job]] = collections.defaultdict(dict)
    for target in targets:
        for job in sorted(target.jobs.values(), key=lambda each: (not each.is_large, -each.size())):
            kernel, options = id(job.variant.kernel), job.variant.options
            chosen.setdefault((target, kernel), job)
            if job.is_large and "num_stages" in dict(options):
                first = chosen[target, kernel]
                if (first.constants(), first.variant.options) != (job.constants(), options):
                    chosen.setdefault((target, kernel, *job.constants(), options), job)
        for job in target.jobs.values():
            by_name[target.state.vendor_name, job.variant.name].setdefault(target, job)
    covered = {(job.target.state.vendor_name, job.variant.name) for job in chosen.values()}
    others = [list(jobs.values()) for name, jobs in by_name.items() if name not in covered]
    return [*chosen.values(), *(jobs[turn % len(jobs)] for turn, jobs in enumerate(others))]


def first_of_each(jobs: list[Job], most: int) -> list[Job]:
    by_name = collections.defaultdict(list)
    for job in jobs:
        by_name[job.target, job.variant.name].append(job)
    return [job for group in by_name.values() for job in group[: most or None]]


def explain(error: BaseException) -> str:
    causes = [error, error.__cause__, error.__cause__ and error.__cause__.__cause__]
    return "\n".join(f"{type(each).__name__}: {str(each)[-700:]}" for each in causes if each)


def compile_job(job: Job, number: int, arguments: argparse.Namespace) -> Outcome:
    from flag_gems.runtime.adapters import triton_private
    from flag_gems.runtime.declines import Unsupported

    began, driver = sum(os.times()[:4]), job.target.driver
    try:
        if arguments.frontend:
            driver.compiler.triton_ir(job.variant)
            return Outcome(seconds=sum(os.times()[:4]) - began)
        compiled = driver.compiler.compile(job.variant, sys.maxsize, sys.maxsize)  # a config has to fit as it is
    except Exception as error:
        if triton_private.NEEDS_BACKPORTS and isinstance(error, Unsupported):
            print(f"{job.target.name} {job.variant.name} is declined: {error}")
            return Outcome()
        return Outcome([explain(error)])
    for form in ("ttgir", "ptx", "cubin", "amdgcn", "hsaco") if arguments.dump else ():
        if content := compiled.asm.get(form):
            arguments.dump.mkdir(parents=True, exist_ok=True)
            file = arguments.dump / f"{number}_{job.variant.name}.{form}"
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Outcome(
        machine_code.excesses(compiled, driver.hardware(0).shared_memory) + machine_code.overwritten_operands(compiled),
        machine_code.resources(compiled) if arguments.verbose or arguments.bench else "",
        sum(os.times()[:4]) - began,
        machine_code.has_wide_loads(compiled),
        machine_code.multiplies(compiled),
        machine_code.has_matrix_instructions(compiled, job.target.name),
    )


def check_hot(jobs: list[Job], outcomes: dict[Job, Outcome], is_matmul: bool) -> Iterator[str]:
    main = [job for job in jobs if outcomes[job].multiplies] if is_matmul else jobs[:1]
    if not main:
        yield "launches no kernel that multiplies" if is_matmul else "launches no kernel"
    for job in main:
        if not outcomes[job].wide_loads:
            yield f"{job.variant.name} has no 16-byte loads"
        if is_matmul and not outcomes[job].matrix_instructions:
            yield f"{job.variant.name} does not use the target's matrix instructions"


def main() -> int:
    arguments = parse_arguments()
    is_whole = not (arguments.names or arguments.bench or arguments.hot)
    os.environ.update(GEMS_VENDOR="nvidia", ARCH="sm_90", GEMS_LAUNCHER="python", TRITON_STORE_BINARY_ONLY="0")
    if is_whole:
        os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # nothing here reads it
    from flag_gems.harness.workers import try_all
    from flag_gems.runtime.declare import DECLARED

    began = time.monotonic()
    names = arguments.target.split(",") if arguments.target else ["sm_90"] if arguments.names else TARGETS
    targets = [Target(name) for name in names]
    hot = hot_calls() if is_whole or arguments.hot else []
    calls = [(each, True) for each, _ in hot]
    if is_whole or arguments.bench:
        calls += [(each, True) for each in bench_calls(arguments.names)]
    if not (arguments.bench or arguments.hot):
        calls += [(each, False) for each in test_calls(arguments.names, arguments.dtypes)]
    if not calls:
        sys.exit(f"no op or family with test cases is called {' or '.join(arguments.names)}")

    failures, plans = [], {}
    for target in targets:
        for position, (call, is_large) in enumerate(calls):
            try:
                if not DECLARED[call.key].composed:
                    plans[target, position] = target.plan(call, is_large)
            except Exception as error:
                failures.append(f"{target.name} {call}\n{explain(error)}")
    launched = {key: [key[0].jobs[each.kernel] for each in plan.launches] for key, plan in plans.items()}
    jobs = first_of_each([job for target in targets for job in target.jobs.values()], arguments.most)
    if is_whole and not (arguments.all or arguments.most):
        jobs = choose(targets)
    jobs = list(dict.fromkeys(jobs + [job for key, some in launched.items() if key[1] < len(hot) for job in some]))

    returned = try_all(lambda i: compile_job(jobs[i], i, arguments), len(jobs), MOST_SECONDS, workers=arguments.jobs)
    outcomes = {
        jobs[i]: each if isinstance(each, Outcome) else Outcome([str(each)]) for i, each in sorted(returned.items())
    }
    for (target, position), some in launched.items():
        call, decline = calls[position][0], plans[target, position].decline
        if position < len(hot) and not arguments.frontend:
            failures += [f"{target.name} {call}: {each}" for each in check_hot(some, outcomes, hot[position][1])]
        if arguments.verbose or arguments.bench:
            print(*[target.name] * (len(targets) > 1), call, f"declined: {decline}" if decline else "")
            for launch, job in zip(plans[target, position].launches, some):
                if job in outcomes:
                    print(f"    {job.variant.name} grid {launch.grid} {outcomes[job].resources}")
    for job, outcome in outcomes.items():
        where = f"{job.target.name} {job.variant.name}"
        failures += [
            f"{where} {job.constants()} {dict(job.variant.options)} in {job.call}\n{each}" for each in outcome.problems
        ]
        failures += [] if job.variant.name.startswith("gems_") else [f"{where} is not named gems_*"]
        if outcome.seconds > SLOW_SECONDS:
            print(f"slow: {where} took {outcome.seconds:.1f} s to compile")
    for target in targets:
        failures += [f"{module} cannot be imported: {error}" for module, error in target.state.import_errors.items()]
        if is_whole and (missed := target.unreached()):
            failures.append(f"{target.name}: no test or benchmark reaches {', '.join(missed)}")
        own = [job for job in jobs if job.target is target]
        kernels, seconds = {id(job.variant.kernel) for job in own}, sum(outcomes[job].seconds for job in own)
        print(f"{target.name}: {len(own)} variants of {len(kernels)} kernels, in {seconds:.0f} CPU-seconds")
    for failure in failures:
        print("FAILED", failure)
    print(f"{len(jobs)} variants compiled in {time.monotonic() - began:.0f} s; {len(failures)} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
