"""Padded batches whose length never repeats. Each variant has lengths of its own, since stock caches by shape too."""

from __future__ import annotations

import functools
import importlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import timing, workloads
from flag_gems.benchmark.models import VARIANTS, triton_share
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.harness.workers import try_all
from flag_gems.runtime.background.client import WORKERS_VARIABLE

_BATCH, _STEPS = 8, 200
_STOCK_STEPS = 40  # it has nothing to warm up, and takes longest
_FIRST_STEPS = 3
_LENGTHS = range(64, 513)
_CHECKED_LENGTH = 251
_MOST_SECONDS = 600
_QWEN2 = dict(  # twelve layers of Qwen2-0.5B
    vocab_size=151936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=12,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)

Run = Callable[[dict[str, Any]], torch.Tensor]


def _inference(model: Any, change: Callable[[Any], Any]) -> Run:
    model = change(model.eval())
    return torch.no_grad()(lambda batch: model(**batch).last_hidden_state[:, 0])


def _lora(model: Any, change: Callable[[Any], Any]) -> Run:
    import peft

    model = change(peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)

    def step(batch: dict[str, Any]) -> torch.Tensor:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return workloads.train(model, optimizer, dict(batch, labels=labels, use_cache=False))

    return step


class Case(NamedTuple):
    model: workloads.Model
    prepare: Callable[[Any, Callable[[Any], Any]], Run]
    variants: Sequence[str]
    tolerance: float
    imports: Sequence[str] = ()


CASES = {
    "lengths-bert": Case(workloads.Model("bert", "AutoModel", {}), _inference, ["enable"], 3e-2),
    "lengths-lora": Case(
        workloads.Model("qwen2", "AutoModelForCausalLM", _QWEN2),
        _lora,
        ["enable", "kernels"],
        2**-7,
        ["peft"],
    ),
}


def _batch(vocabulary: int, length: int) -> dict[str, Any]:
    """The first row is full, and the others are at least half so."""
    generator = torch.Generator().manual_seed(length)
    used = torch.randint(length // 2, length + 1, (_BATCH, 1), generator=generator).index_fill(
        0, torch.tensor(0), length
    )
    tokens = torch.randint(vocabulary, (_BATCH, length), generator=generator)
    batch = dict(input_ids=tokens, attention_mask=(torch.arange(length) < used).long())
    return {name: each.to(flag_gems.device) for name, each in batch.items()}


def _steps(case: Case, variant: str, lengths: Sequence[int], cache: str) -> tuple[list[float], list[float], float]:
    """Each step's seconds, one step's result, and the share in Triton. The cache of kernels starts empty."""
    os.environ.pop(WORKERS_VARIABLE, None)
    os.environ["TRITON_CACHE_DIR"] = cache
    change, setting = VARIANTS[variant]
    model = case.model.build()
    run = case.prepare(model, change)
    seconds: list[float] = []
    results: list[torch.Tensor] = []
    batches = [_batch(model.config.vocab_size, each) for each in (_CHECKED_LENGTH, *lengths)]
    with setting():
        for batch in batches:
            timing.accelerator.synchronize()
            began = time.perf_counter()
            result = run(batch)
            timing.accelerator.synchronize()
            seconds.append(time.perf_counter() - began)
            results += [] if results else [result]
    return seconds, results[0].float().flatten().tolist(), triton_share()


def _measure(case: Case, subjects: Sequence[Result]) -> Iterator[Result]:
    workloads.hide_torchao()
    case.model.load_code()
    for module in case.imports:
        importlib.import_module(module)
    others = [each for each in _LENGTHS if each != _CHECKED_LENGTH]
    lengths = random.Random(0).sample(others, _STOCK_STEPS + _STEPS * len(case.variants))

    def in_child(variant: str, count: int) -> Any:
        own = [lengths.pop() for _ in range(count)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            outcome = try_all(lambda _: _steps(case, variant, own, cache), 1, _MOST_SECONDS)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    stock, expected, _ = in_child("stock", _STOCK_STEPS)
    outcomes = [in_child(each.variant, _STEPS) for each in subjects]  # after its first result, this process cannot fork
    for subject, (seconds, result, share) in zip(subjects, outcomes):
        later = seconds[_FIRST_STEPS:]
        median, longest = statistics.median(later), max(later)
        error = (torch.dist(torch.tensor(result), torch.tensor(expected)) / torch.tensor(expected).norm()).item()
        notes = f"from an empty cache: the first {_FIRST_STEPS} steps {sum(seconds[:_FIRST_STEPS]):.1f} s "
        notes += f"(stock {sum(stock[:_FIRST_STEPS]):.1f}), then at most {longest - median:.2f} s over the median, "
        notes += f"in step {seconds.index(longest) + 1}"
        yield replace(
            subject,
            seconds=median,
            stock_seconds=statistics.median(stock[_FIRST_STEPS:]),
            notes=notes,
            relative_error=error,
            error="" if error <= case.tolerance else "it is wrong",
            triton_share=share,
            series={"seconds": seconds, "stock's seconds": stock},
        )


def task(name: str) -> Task:
    case = CASES[name]
    subjects = [Result("model", "lengths", name, variant=each) for each in case.variants]
    return Task(subjects, functools.partial(_measure, case, subjects))
