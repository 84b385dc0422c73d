"""From importing flag_gems to the end of a model's first training step, on empty caches and on warm ones.

It runs as a program, which imports the models' code once and then forks a process for each start.
"""

from __future__ import annotations

import functools
import importlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import workloads
from flag_gems.harness.workers import try_all

if TYPE_CHECKING:
    from flag_gems.benchmark.results import Result

MODELS = ("llama", "bert", "moe", "timm", "qwen3.5")
_WITH_MODEL_KERNELS = ("qwen3.5",)  # their time includes `apply_kernels`
_MOST_SECONDS = 300


class Start(NamedTuple):
    seconds: float
    enabling: float
    loss: float


def _masked_words(model: Any) -> workloads.Step:
    tokens = torch.randint(model.config.vocab_size, (32, 384), device=flag_gems.device)
    return functools.partial(workloads.train, model, workloads.adamw(model), dict(input_ids=tokens, labels=tokens))


def _timm_step() -> workloads.Step:
    import timm

    with torch.device(flag_gems.device):
        model = timm.create_model("vit_base_patch16_224").to(torch.bfloat16)
        images, labels = torch.randn(64, 3, 224, 224, dtype=torch.bfloat16), torch.randint(1000, (64,))
    optimizer = workloads.adamw(model)

    def step() -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _preparer(name: str) -> Callable[[], tuple[workloads.Step, Any]]:
    """Imports the model's code, and returns what builds its step, and the model if it is to get model kernels."""
    if name == "timm":
        importlib.import_module("timm")
        return lambda: (_timm_step(), None)
    prepare: Callable[[Any], workloads.Step]
    if name == "bert":
        model, prepare = workloads.Model("bert", "AutoModelForMaskedLM", {}), _masked_words
    else:
        model, prepare = (workload := workloads.WORKLOADS[f"{name}-train"]).model, workload.prepare
    model.load_code()
    return lambda: (prepare(built := model.build()), built if name in _WITH_MODEL_KERNELS else None)


def _start(step: workloads.Step, model: Any, caches: dict[str, str]) -> Start:
    """Without `caches`, it runs in stock. Afterwards it waits until the step's kernels are cached."""
    began = time.perf_counter()
    if caches:
        os.environ.update(caches)
        flag_gems.enable()
    enabled = time.perf_counter()
    if caches and model:
        flag_gems.apply_kernels(model)
    loss = step().item()
    start = Start(time.perf_counter() - began, enabled - began, loss)
    while caches and _is_compiling():
        time.sleep(0.25)
        flag_gems.reset_stats()
        step().item()
    return start


def _is_compiling() -> bool:
    from flag_gems.runtime.declines import StillCompiling

    return any(StillCompiling.REASON in each.reasons for each in flag_gems.stats().values())


def _starts(prepare: Callable[[], tuple[workloads.Step, Any]], caches: list[dict[str, str]]) -> list[Start]:
    """A process for each. They build their models side by side, and then take turns at the step."""
    context = multiprocessing.get_context("fork")
    built, turns = context.Barrier(len(caches)), [context.Event() for _ in caches]

    def job(index: int) -> Start:
        torch.manual_seed(0)
        step, model = prepare()
        if flag_gems.device != "cpu":
            torch.accelerator.synchronize()
        built.wait()
        turns[index].wait()
        return _start(step, model, caches[index])

    def pass_turn(index: int, outcome: Any) -> None:
        if isinstance(outcome, Exception):
            raise outcome
        turns[(index + 1) % len(turns)].set()

    turns[0].set()
    outcomes = try_all(job, len(caches), _MOST_SECONDS, workers=len(caches), on_outcome=pass_turn, retries=False)
    return [outcomes[index] for index in range(len(caches))]


def _copy_native_replay(folder: str) -> None:
    """From the usual cache, where it is built only once. A cold start is over long before its own build is."""
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.replay.native.launcher import native_library

    if library := native_library(get_backend_state().driver):
        os.makedirs(f"{folder}/native")
        shutil.copy(library, f"{folder}/native")


def _main(names: list[str]) -> None:
    workloads.hide_torchao()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        try_all(lambda _: _copy_native_replay(root), 1, _MOST_SECONDS)
        for name in names:
            cold = dict(TRITON_CACHE_DIR=f"{root}/{name}/triton", FLAGGEMS_CACHE_DIR=f"{root}/{name}/gems")
            for start in _starts(_preparer(name), [{}, cold, cold | dict(FLAGGEMS_CACHE_DIR=root)]):
                print(json.dumps(start), flush=True)


def _import_seconds() -> float:
    """The forked processes find the package imported, though none of what `enable()` loads."""
    code = "import time, torch; began = time.perf_counter(); import flag_gems; print(time.perf_counter() - began)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def measure(subjects: list[Result]) -> Iterator[Result]:
    """`subjects` are both cases of each model in turn."""
    environment = {name: value for name, value in os.environ.items() if name != "GEMS_COMPILE_WORKERS"}
    command = [sys.executable, "-m", __name__, *(each.name for each in subjects[::2])]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as program:
        assert program.stdout is not None
        importing = _import_seconds()  # it ends before the program has imported the first model's code
        starts = (Start(*json.loads(line)) for line in program.stdout)
        for pair, stock, cold, warm in zip(zip(subjects[::2], subjects[1::2]), starts, starts, starts):
            for subject, start in zip(pair, (cold, warm)):
                seconds = importing + start.seconds
                notes = (
                    f"{seconds - stock.seconds:+.1f} s, of which enable() {start.enabling:.1f}; loss {start.loss:.4f}"
                )
                error = "the loss depends on the caches" * (cold.loss != warm.loss)
                yield replace(subject, seconds=seconds, stock_seconds=stock.seconds, notes=notes, error=error)
    if program.returncode:
        raise RuntimeError(f"the first steps ended with exit status {program.returncode}")


if __name__ == "__main__":
    _main(sys.argv[1:])
