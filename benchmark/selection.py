"""What the names on the command line stand for, and the order in which they run."""

from __future__ import annotations

import importlib.util
import itertools
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import (
    case,
    cold_start,
    fine_tuning,
    first_step,
    generation,
    host,
    kernels,
    models,
    new_shapes,
    random_calls,
    shape_files,
    side_by_side,
    soak,
    varying_lengths,
)
from flag_gems.benchmark.session import Session
from flag_gems.benchmark.workloads import WORKLOADS
from flag_gems.runtime.dispatch.overrides import get_overrides

DEFAULT_NAMES = ("memory", "gemm", "host")
_FIRST_STEPS = {f"first-step-{each}": each for each in first_step.MODELS}
_COLD = (*_FIRST_STEPS, "soak-processes")
_FURTHER = ("host", "new-shapes", *_COLD, *varying_lengths.CASES, *soak.TASKS, *generation.NAMES, *fine_tuning.CASES)
_SOAK_MODELS = ("resnet-train", "resnet-fp16", "vit-train", "whisper-train", "t5-train", "moe-train")
GROUPS = {
    "models": ("llama-train", "llama-decode", "bert", "moe-train"),
    "generate": tuple(each for each in generation.CASES if each != "generate-int4"),
    "architectures": ("phi3-train", "olmo2-train", "glm4-moe-train", "deepseek-v3-train", "qwen3-vl-train"),
    "losses": tuple(fine_tuning.LOSSES),
    "trl": tuple(fine_tuning.TRAINERS),
    "first-step": tuple(_FIRST_STEPS),
    "lengths": tuple(varying_lengths.CASES),
    "soak-models": _SOAK_MODELS,
    "soak": ("soak-processes", "soak-training", "soak-switching", *_SOAK_MODELS),
}


def catalogue() -> dict[str, list[str]]:
    groups = {name: list(members) for name, members in GROUPS.items()}
    drawn = {random_calls.SUITE: [each.name for each in random_calls.kinds(0)]}
    return {**case.kinds_by_suite(), **drawn, "workloads": list(WORKLOADS), "further": list(_FURTHER), **groups}


class Selection(NamedTuple):
    cases: list[tuple[case.Kind, case.Case, torch.dtype]]
    workloads: dict[str, models.Options]
    further: list[str]
    against: Sequence[str] = ()

    def perform(self, session: Session, options: kernels.Options) -> None:
        needs_transformers = self.workloads or {
            *_FIRST_STEPS,
            *varying_lengths.CASES,
            "soak-training",
            *generation.NAMES,
        } & set(self.further)
        if needs_transformers and not importlib.util.find_spec("transformers"):
            raise ValueError("the whole-model benchmarks need transformers: pip install transformers")
        if starting := [_FIRST_STEPS[name] for name in self.further if name in _FIRST_STEPS]:
            session.perform("first-step", [cold_start.first_steps(starting)])
        if "soak-processes" in self.further:
            with tempfile.TemporaryDirectory() as caches:
                session.perform("soak-processes", [cold_start.start_together(caches)])
        if self.cases or self.workloads or set(self.further) - set(_COLD):
            get_overrides()  # built once, before the workers are forked
        if self.cases:
            kernels.run(session, self.cases, options)
        if "host" in self.further:
            session.perform("host", host.tasks(options.effort))
        if "new-shapes" in self.further:
            session.perform("new-shapes", new_shapes.tasks())
        if len(self.workloads) > 1 and "compile" in self.against:
            session.perform("models", [side_by_side.task(self.workloads)])
        else:
            for name, wanted in self.workloads.items():
                session.perform(name, [models.task(name, wanted)])
        if generating := [name for name in self.further if name in generation.CASES]:
            session.perform("generate", [generation.task(generating, self.against)])
        if generation.FIRST_CALL in self.further:
            session.perform(generation.FIRST_CALL, [generation.first_call_task()])
        for name in self.further:
            if name in fine_tuning.CASES:
                session.perform(name, [fine_tuning.task(name, self.against)])
            if name in varying_lengths.CASES:
                session.perform(name, [varying_lengths.task(name)])
            if name in soak.TASKS:
                session.perform(name, [soak.TASKS[name]()])


def select(
    names: Sequence[str],
    level: str,
    dtypes: Sequence[torch.dtype],
    shape_file: str | None,
    options: models.Options,
    seed: int = 0,
) -> Selection:
    """Raises ValueError for a name that means nothing. `options.variants` may be empty, for each workload's default."""
    if unknown := [each for each in options.variants if each not in models.VARIANTS]:
        raise ValueError(f"--against: unknown {unknown[0]!r}. Choose from: {', '.join(models.VARIANTS)}")
    names = names or (() if shape_file else DEFAULT_NAMES)
    single = list(dict.fromkeys(each for name in names for each in GROUPS.get(name, [name])))
    soaked = {each for name in names if name.startswith("soak") for each in GROUPS.get(name, ())}
    workloads = {}
    for name in (each for each in single if each in WORKLOADS):
        default = ("enable",) if name in soaked and "models" not in names else models.DEFAULT_VARIANTS
        workloads[name] = options._replace(variants=options.variants or default, slower_fails=name in soaked)

    wanted = [each for each in single if each not in (*WORKLOADS, *_FURTHER)]
    if shape_file:
        if names and not wanted:
            raise ValueError(f"--shape-file has no effect on {', '.join(names)}. Name ops from the file, or nothing")
        kinds = shape_files.read_kinds(shape_file, wanted)
    else:
        kinds = case.select_kinds(wanted, random_calls.kinds(seed)) if wanted else []
    most = 1 if level == "core" and not shape_file else None  # in FlagGems the file's shapes are the core
    cases = [
        (kind, each, dtype)
        for dtype in dtypes
        for kind in kinds
        for each in itertools.islice(kind.cases_on(flag_gems.device, dtype), most)
    ]
    further = [each for each in single if each in _FURTHER]
    if not (cases or workloads or further):
        raise ValueError(f"{', '.join(names)} has no cases here. Those against Liger need liger-kernel")
    return Selection(cases, workloads, further, options.variants)
