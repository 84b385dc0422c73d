"""Times `generate` for each token, beside stock, torch.compile with a static cache, and the memory's limit.

A token's time is the difference between answers of 160 and of 32 tokens. The limit is the time in which the device's
copy rate would move the weights that a step reads. Each case has a process, in which the variants share one set of
weights. The processes compile side by side, and are then timed one at a time.
"""

from __future__ import annotations

import contextlib
import copy
import fcntl
import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark import architectures, ceilings, timing
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.workloads import LLAMA_1B, QWEN3_5, QWEN3_MOE, Model
from flag_gems.harness.workers import try_all
from flag_gems.models import KernelType

FIRST_CALL = "generate-first-call"
SHORT, LONG = 32, 160  # tokens
_TOLERANCE = 0.1  # of the logits' norm. With random weights, bfloat16 alone moves stock's by 3%, and more with experts.
_TOP_P = dict(do_sample=True, temperature=0.8, top_p=0.9, top_k=0)
_LARGER = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, tie_word_embeddings=False)
_llama_1b = Model("llama", "AutoModelForCausalLM", LLAMA_1B | dict(max_position_embeddings=131072))
_llama_8b = Model("llama", "AutoModelForCausalLM", LLAMA_1B | _LARGER)


class Case(NamedTuple):
    model: Model
    batch: int = 1
    prompt: int = 128
    sampling: dict[str, Any] = dict(do_sample=False)
    is_int4: bool = False  # by torchao


CASES = {
    "generate-1b": Case(_llama_1b),
    "generate-8b": Case(_llama_8b),
    "generate-b8": Case(_llama_1b, 8, sampling=_TOP_P),
    "generate-b64": Case(_llama_1b, 64, sampling=_TOP_P),
    "generate-8k": Case(_llama_1b, prompt=8192),
    "generate-moe": Case(Model("qwen3_moe", "AutoModelForCausalLM", QWEN3_MOE)),
    "generate-qwen3.5": Case(Model("qwen3_5_text", "AutoModelForCausalLM", QWEN3_5)),
    "generate-mla": Case(Model("deepseek_v3", "AutoModelForCausalLM", architectures.DEEPSEEK_V3), prompt=8192),
    "generate-int4": Case(_llama_8b, is_int4=True),
}
NAMES = (*CASES, FIRST_CALL)


def build(case: Case) -> Any:
    model = case.model.build().eval()
    if case.is_int4:
        from torchao.quantization import Int4WeightOnlyConfig, quantize_

        quantize_(model, Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"))
        timing.accelerator.empty_cache()
    return model


def _size(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_size(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def bytes_read(model: Any) -> float:
    """By a step at batch 1: no embedding unless it is the head too, and only the chosen experts."""
    config, total = model.config, 0.0
    for name, weight in model.named_parameters():
        if ".experts." in name:
            total += _size(weight) * config.num_experts_per_tok / len(weight)
        elif "embed_tokens" not in name or config.tie_word_embeddings:
            total += _size(weight)
    return total


class Variant:
    """A copy of the model with the same weights. It watches for EOS, as real calls do, but may not choose it."""

    def __init__(self, name: str, original: Any, case: Case) -> None:
        import transformers

        self.model = copy.deepcopy(original, {id(each): each for each in original.parameters()})
        self.setting: Callable[[], Any] = flag_gems.use_gems if name == "kernels" else contextlib.nullcontext
        generator = torch.Generator(flag_gems.device).manual_seed(1)
        shape = (case.batch, case.prompt)
        self.prompt = torch.randint(3, original.config.vocab_size, shape, device=flag_gems.device, generator=generator)
        self.options = dict(
            attention_mask=torch.ones_like(self.prompt), pad_token_id=0, eos_token_id=2, **case.sampling
        )
        if name == "kernels":
            flag_gems.apply_kernels(self.model)
        if name == "compile":  # `generate` compiles the step when it is given such a cache
            self.options["past_key_values"] = transformers.StaticCache(original.config, case.prompt + LONG)

    def generate(self, tokens: int, **options: Any) -> Any:
        if "past_key_values" in self.options:
            self.options["past_key_values"].reset()
        with self.setting():
            options |= dict(max_new_tokens=tokens, min_new_tokens=tokens, **self.options)
            return self.model.generate(self.prompt, **options)

    def seconds(self, tokens: int, repeats: int = 1) -> float:
        times = []
        for _ in range(repeats):
            timing.accelerator.synchronize()
            start = time.perf_counter()
            self.generate(tokens)
            timing.accelerator.synchronize()
            times.append(time.perf_counter() - start)
        return sorted(times)[repeats // 2]

    @torch.no_grad()
    def error(self, original: Any) -> float:
        """Of its steps' logits, against those that stock gives for the same text in one pass."""
        answer = self.generate(12, return_dict_in_generate=True, output_logits=True)
        expected = original(answer.sequences[:, :-1], logits_to_keep=12, use_cache=False).logits.float()
        return ((torch.stack(answer.logits, 1) - expected).norm() / expected.norm()).item()


def _reason(model: Any) -> str | None:
    return next(each.reason for each in flag_gems.kernel_report(model) if each.kernel is KernelType.GENERATION)


def _run(subjects: Sequence[Result], lock_file: str) -> list[Result]:
    case = CASES[subjects[0].name]
    with open(lock_file) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        original = build(case)
        variants = {each.variant: Variant(each.variant, original, case) for each in subjects}
        errors = {name: each.error(original) for name, each in variants.items()}
        for each in variants.values():  # stock's attention is set up anew for each length
            each.generate(LONG)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        floor = bytes_read(original) / ceilings.bytes_per_second()
        results: list[Result] = []
        for subject in subjects:
            variant, error = variants[subject.variant], errors[subject.variant]
            repeats = 1 if subject.variant == "stock" else 3
            variant.generate(SHORT)
            short, long = variant.seconds(SHORT, repeats), variant.seconds(LONG, repeats)
            seconds = (long - short) / (LONG - SHORT)
            notes = f"{case.batch / seconds:.0f} tokens/s, {floor / seconds:.0%} of the limit; "
            notes += f"{LONG} tokens in {long * 1e3:.0f} ms, 4 in {variant.seconds(4, 3) * 1e3:.0f} ms"
            problem = _reason(variant.model) if subject.variant == "kernels" else None
            figures = dict(seconds=seconds, stock_seconds=results[0].seconds if results else seconds)
            result = replace(subject, floor_seconds=floor, relative_error=error, notes=notes, **figures)  # type: ignore[arg-type]
            results.append(replace(result, error=problem or ("" if error <= _TOLERANCE else "it is wrong")))
    return results


def _measure(groups: Sequence[Sequence[Result]]) -> Iterator[Result]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(len(os.sched_getaffinity(0)) // len(groups), 1)))
    with tempfile.NamedTemporaryFile() as lock:
        outcomes = try_all(lambda index: _run(groups[index], lock.name), len(groups), 1200, workers=len(groups))
    for index, subjects in enumerate(groups):
        outcome = outcomes[index]
        yield from (
            [replace(each, error=str(outcome)) for each in subjects] if isinstance(outcome, Exception) else outcome
        )


def task(names: Sequence[str], variants: Sequence[str]) -> Task:
    """`variants` may hold "kernels" and "compile". torch.compile is left out of the int4 case."""
    if "generate-int4" in names and not importlib.util.find_spec("torchao"):
        raise ValueError("generate-int4 needs torchao: pip install torchao")
    groups = []
    for name in names:
        CASES[name].model.load_code()
        others = ("kernels",) if CASES[name].is_int4 else ("kernels", "compile")
        chosen = ["stock", *(each for each in others if each in variants or not variants)]
        groups.append([Result("model", "generate", name, variant=each) for each in chosen])
    return Task([each for group in groups for each in group], functools.partial(_measure, groups))


def _two_calls(name: str, _: int) -> tuple[float, float]:
    case = CASES["generate-1b"]
    variant = Variant(name, build(case), case)
    return variant.seconds(SHORT), variant.seconds(SHORT)


def _first_calls(subjects: Sequence[Result]) -> Iterator[Result]:
    """Each in a new process. One before them fills the kernels' caches."""
    names = ("kernels", *(each.variant for each in subjects))
    _, *outcomes = (try_all(functools.partial(_two_calls, name), 1, 600)[0] for name in names)
    for subject, outcome in zip(subjects, outcomes):
        if isinstance(outcome, Exception):
            raise outcome
        first, second = outcome
        notes = f"{first - second:.2f} s more than the second call"
        yield replace(subject, seconds=first, stock_seconds=outcomes[0][0], notes=notes)


def first_call_task() -> Task:
    CASES["generate-1b"].model.load_code()
    title = f"Llama-1B, first answer of {SHORT} tokens"
    subjects = [Result("host", FIRST_CALL, title, variant=each) for each in ("stock", "kernels")]
    return Task(subjects, functools.partial(_first_calls, subjects))
