"""Times whole models as they are, under the library, under Liger-Kernel if it is installed, and compiled."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import timing
from flag_gems.benchmark.cases.fused.recurrence import fla_function
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.timing import Contender, Effort, on_wall, take_turns
from flag_gems.benchmark.workloads import WORKLOADS, Workload
from flag_gems.models import patching

_AS_FAST = 0.98  # stock timed against itself stays above this
_LEAST_SECONDS = 0.25  # for which each variant is timed
_KERNELS_KEPT = 40  # of a profile


def with_liger(model: Any, **options: bool) -> Any:
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model, **options)
    return model


def _with_fla(model: Any) -> Any:
    """What transformers does when flash-linear-attention is installed, for this instance."""
    rule, name = fla_function("chunk_gated_delta_rule"), "torch_chunk_gated_delta_rule"
    for module in model.modules():
        if name in patching.globals_used(module):
            patching.patch(module, "fla", {name: patching.Swap(lambda _: rule)})
    return model


def _compiled(model: Any) -> Any:
    model.compile()
    return model


# Each is a change to the model, and the setting to run it in.
VARIANTS: dict[str, tuple[Callable[[Any], Any], Callable[[], Any]]] = {
    "stock": (lambda model: model, contextlib.nullcontext),
    "enable": (lambda model: model, flag_gems.use_gems),
    "triton": (lambda model: model, functools.partial(flag_gems.use_gems, policy="triton")),
    "kernels": (lambda model: flag_gems.apply_kernels(model), flag_gems.use_gems),
    "compile": (_compiled, contextlib.nullcontext),
    "fla": (_with_fla, contextlib.nullcontext),
    "liger": (with_liger, contextlib.nullcontext),  # last: it also patches transformers' modules
    "fla-liger": (lambda model: _with_fla(with_liger(model)), contextlib.nullcontext),
}
DEFAULT_VARIANTS = ("enable", "triton", "kernels", "liger")


class Options(NamedTuple):
    variants: Sequence[str] = DEFAULT_VARIANTS
    effort: Effort = Effort()
    profiles: bool = False
    slower_fails: bool = False  # under `enable()` with the default policy


def triton_share() -> float:
    counts = flag_gems.stats().values()
    return sum(each.triton for each in counts) / max(sum(each.triton + each.stock for each in counts), 1)


def _checked(subject: Result, results: torch.Tensor, expected: torch.Tensor, tolerance: float) -> Result:
    results, expected = results.float(), expected.float()
    if results.ndim == 1:
        error = ((results - expected) / expected).abs().max().item()
        notes = "losses " + " ".join(f"{each:.4f}" for each in results.tolist())
    else:
        error = ((results - expected).norm() / expected.norm()).item()
        notes = f"relative error {error:.1e}"
    return replace(subject, notes=notes, relative_error=error, error="" if error <= tolerance else "it is wrong")


def _profiled(result: Result, contender: Contender) -> Result:
    """With the device's busy time in one call, and the seconds and launches of the kernels that take most of it."""
    activities = torch.profiler.supported_activities() - {torch.profiler.ProfilerActivity.CPU}
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with contender.setting(), torch.profiler.profile(activities=activities) as profile:
        contender.run()
        timing.accelerator.synchronize()
    durations = collections.defaultdict(list)
    for event in profile.profiler.kineto_results.events():
        if event.device_type() != torch.autograd.DeviceType.CPU and not event.is_user_annotation():
            durations[event.name()[:160]].append(event.duration_ns() / 1e9)
    longest = sorted(durations.items(), key=lambda each: -sum(each[1]))[:_KERNELS_KEPT]
    series = {name: [sum(each), len(each)] for name, each in longest}
    return replace(result, device_seconds=sum(map(sum, durations.values())), series=series)


def _first_calls(workload: Workload, subject: Result) -> tuple[Contender, torch.Tensor, Result]:
    change, setting = VARIANTS[subject.variant]
    gc.collect()  # the last variant's model
    timing.accelerator.reset_peak_memory_stats()
    others = timing.accelerator.memory_allocated()
    model = change(workload.model.build())
    run = workload.prepare(model)
    flag_gems.reset_stats()
    with setting():
        results = [run() for _ in range(workload.checked_calls)]
        peak = timing.accelerator.max_memory_allocated() - others
        results = [workload.probe(model)] if workload.probe else results
    return Contender(run, setting), torch.stack(results), replace(subject, peak_bytes=peak, triton_share=triton_share())


def _measure(workload: Workload, subjects: Sequence[Result], options: Options) -> Iterator[Result]:
    """Each variant has its own model, and is timed in turn with stock's. The first subject is stock."""
    effort = options.effort._replace(rounds=2, duration=max(options.effort.duration, _LEAST_SECONDS), patience=1.5)
    method = on_wall(workload.calls)
    stock, expected, result = _first_calls(workload, subjects[0])
    baseline = take_turns({"stock": stock}, method, effort._replace(rounds=1, duration=0))["stock"]
    result = _checked(result, expected, expected, workload.tolerance).timed(baseline, baseline)
    yield _profiled(result, stock) if options.profiles else result
    for subject in subjects[1:]:
        ours, results, result = _first_calls(workload, subject)
        # Liger patches the stock model too, so its previous timing is reused.
        timings = take_turns(
            {"ours": ours} if "liger" in subject.variant else dict(stock=stock, ours=ours), method, effort
        )
        baseline = timings.get("stock", baseline)
        result = _checked(result, results, expected, workload.tolerance).timed(timings["ours"], baseline)
        if options.slower_fails and subject.variant == "enable" and (result.speedup or 1) < _AS_FAST:
            result.error = result.error or "it is slower than stock"
        yield _profiled(result, ours) if options.profiles else result
        del ours


def task(name: str, options: Options) -> Task:
    workload = WORKLOADS[name]
    workload.model.load_code()
    subjects = [
        Result("model", "models", name, variant=each)
        for each in VARIANTS
        if each in ("stock", *options.variants)
        and (workload.has_model_kernels or each not in ("kernels", "liger"))
        and ("liger" not in each or (name != "flux-block" and importlib.util.find_spec("liger_kernel")))
        and ("fla" not in each or (name.startswith("qwen3.5") and importlib.util.find_spec("fla")))
    ]
    return Task(subjects, functools.partial(_measure, workload, subjects, options))
