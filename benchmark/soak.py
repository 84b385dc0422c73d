"""Long runs, which show what a single call cannot: drift from stock's results, and leaks."""

from __future__ import annotations

import functools
import gc
import mmap
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flag_gems
from flag_gems.benchmark import timing, workloads
from flag_gems.benchmark.models import VARIANTS, triton_share
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Step, Task
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.dispatch.overrides import get_overrides

Series = dict[str, list[float]]
HOST, DEVICE, LOSS, STOCK_LOSS = "host MiB", "device MiB", "loss", "stock's loss"

_STEPS, _BATCH, _LENGTHS = 500, 8, range(64, 1025)
_LLAMA = workloads.Model(
    "llama",
    "AutoModelForCausalLM",
    dict(vocab_size=8192, hidden_size=512, intermediate_size=1408, num_hidden_layers=4, num_attention_heads=8)
    | dict(num_key_value_heads=2),
)
_CYCLES = 10_000
_READINGS = 100
_SIDE = 1000  # of the largest matrix among the shapes


def _host_memory() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def _device_memory() -> float:
    return timing.accelerator.memory_allocated() / 2**20


def _judged(result: Result, since: float, most_host_growth: float) -> Result:
    """Memory has to be flat from the fraction `since` of the run onward, by when every cache has filled."""
    problems, found = [result.error], [result.notes]
    for name, limit in ((HOST, most_host_growth), (DEVICE, 0.01)):
        values = result.series[name]
        settled = values[int(since * (len(values) - 1))]
        found.append(f"{name} {values[0]:.2f} at first, {settled:.2f} at {since:.0%}, {values[-1]:.2f} at the end")
        problems.append(f"{name.split()[0]} memory grows" * (values[-1] - settled > limit))
    return replace(result, notes="; ".join(found), error="; ".join(filter(None, problems)))


def _batches() -> list[torch.Tensor]:
    """Text that can be learnt: each token has eight successors. The first two fifths bring a new length each step."""
    draw, vocabulary = random.Random(0), _LLAMA.settings["vocab_size"]
    torch.manual_seed(0)
    successors, columns = torch.randint(vocabulary, (vocabulary, 8)), [torch.randint(vocabulary, (_STEPS * _BATCH,))]
    for _ in range(max(_LENGTHS)):
        columns.append(successors[columns[-1], torch.randint(8, columns[-1].shape)])
    lengths = draw.sample(_LENGTHS, _STEPS * 2 // 5)
    lengths += draw.choices(lengths, k=_STEPS - len(lengths))
    return [text[:, :length].contiguous() for text, length in zip(torch.stack(columns, 1).split(_BATCH), lengths)]


def _watched(title: str, rounds: int, play: Callable[[int], None]) -> Generator[Step, None, Series]:
    """Plays the rounds, and reads the memory in use after each hundredth of them."""
    series: Series = {HOST: [], DEVICE: []}
    for reading in range(_READINGS):
        for number in range(rounds * reading // _READINGS, rounds * (reading + 1) // _READINGS):
            play(number)
        series[HOST].append(_host_memory())
        series[DEVICE].append(_device_memory())
        yield Step(title)
    return series


def _train(batches: Sequence[torch.Tensor], variant: str) -> Generator[Step, None, Series]:
    change, setting = VARIANTS[variant]
    gc.collect()
    model = change(_LLAMA.build())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=_STEPS // 10)
    losses = torch.empty(len(batches), device=flag_gems.device)

    def step(number: int) -> None:
        tokens = batches[number]
        losses[number] = workloads.train(model, optimizer, dict(input_ids=tokens, labels=tokens, use_cache=False))
        schedule.step()

    # cuDNN's attention keeps over 2 MiB for each length that it has seen, which would hide any growth of ours.
    with setting(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        series = yield from _watched(variant, len(batches), step)
    return {LOSS: losses.tolist(), **series}


def _training(subjects: Sequence[Result]) -> Iterator[Result | Step]:
    batches = [each.to(flag_gems.device) for each in _batches()]
    expected = (yield from _train(batches, "stock"))[LOSS]
    for subject in subjects:
        flag_gems.reset_stats()
        series = (yield from _train(batches, subject.variant)) | {STOCK_LOSS: expected}
        losses = series[LOSS]
        gap = (torch.tensor(losses) / torch.tensor(expected) - 1).abs().max().item()
        notes = f"{len(losses)} steps, loss {losses[0]:.3f} to {losses[-1]:.3f}, stock's to {expected[-1]:.3f}, "
        notes += f"at most {gap:.2%} apart"
        result = replace(subject, notes=notes, series=series, relative_error=gap, triton_share=triton_share())
        yield _judged(replace(result, error="" if gap <= 0.02 else "the loss leaves stock's"), 0.5, 8)


def _switching(subject: Result) -> Iterator[Result | Step]:
    x = Tensors(flag_gems.device, torch.float32)(64)
    probed = range(0, _CYCLES, max(_CYCLES // _READINGS, 1))  # so few that the device is free for other work

    def cycle(number: int) -> None:
        for switch in (functools.partial(flag_gems.enable, policy="triton"), flag_gems.disable):
            switch()
            if number in probed:
                torch.neg(x)

    flag_gems.reset_stats()
    series = yield from _watched(subject.name, _CYCLES, cycle)
    counted = sum(each.triton for each in flag_gems.stats().values())
    error = "" if counted == len(probed) else f"{counted} calls ran in Triton instead of {len(probed)}"
    notes = f"{_CYCLES:,} cycles of enable() and disable()"
    # Removed Python kernels fill a bounded queue for about 1,600 cycles, and the heap takes as long again to settle.
    yield _judged(replace(subject, notes=notes, error=error, series=series), 0.5, 0.25)


def _shapes(subject: Result) -> Iterator[Result | Step]:
    data = Tensors(flag_gems.device, torch.bfloat16)(_SIDE**2)

    def sweep(number: int) -> None:
        for cols in range(1, _SIDE + 1):
            torch.neg(data[: (number + 1) * cols].view(number + 1, cols))

    with flag_gems.use_gems(policy="triton"):
        series = yield from _watched(subject.name, _SIDE, sweep)
    yield _judged(replace(subject, notes=f"{_SIDE**2:,} distinct shapes", series=series), 0.2, 16)


def training() -> Task:
    _LLAMA.load_code()
    subjects = [Result("soak", "soak", "soak-training", variant=each) for each in ("enable", "kernels")]
    return Task(subjects, functools.partial(_training, subjects), (1 + len(subjects)) * _READINGS)


def _of_the_replay(name: str, measure: Callable[[Result], Iterator[Result | Step]]) -> Task:
    subject = Result("soak", "soak", name, variant=f"{get_overrides().launcher.name} replay")
    return Task([subject], functools.partial(measure, subject), _READINGS)


TASKS: dict[str, Callable[[], Task]] = {
    "soak-training": training,
    "soak-switching": functools.partial(_of_the_replay, "soak-switching", _switching),
    "shapes": functools.partial(_of_the_replay, "shapes", _shapes),
}
