"""Whole Hugging Face models with random bfloat16 weights. Needs transformers; Liger-Kernel is timed if installed."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import flag_gems
from flag_gems.benchmark.timing import Contender, time_on_wall
from flag_gems.testing.workers import in_child

LLAMA_1B = dict(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    max_position_embeddings=8192,
)
QWEN3_MOE = dict(  # four layers of Qwen3-30B-A3B
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
)


def _import_transformers() -> None:
    """It is slow, so the parent does it once for all its children."""
    if not importlib.util.find_spec("transformers"):
        raise ValueError("the whole-model benchmarks need transformers: pip install transformers")
    importlib.import_module("transformers.models.llama.modeling_llama")


def _build(kind: str, head: str, **settings: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    with torch.device(flag_gems.device):
        return getattr(transformers, head).from_config(
            transformers.AutoConfig.for_model(kind, **settings), dtype=torch.bfloat16
        )


def _tokens(model: Any, *shape: int) -> torch.Tensor:
    generator = torch.Generator(flag_gems.device).manual_seed(1)
    return torch.randint(model.config.vocab_size, shape, device=flag_gems.device, generator=generator)


def _training(model: Any) -> Callable[[], torch.Tensor]:
    tokens, optimizer = _tokens(model, 4, 2048), torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _decoding(model: Any) -> Callable[[], torch.Tensor]:
    prompt = _tokens(model.eval(), 1, 128)
    options = dict(max_new_tokens=32, min_new_tokens=32, do_sample=False, pad_token_id=0)
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, 128:]


def _inference(model: Any) -> Callable[[], torch.Tensor]:
    tokens = _tokens(model.eval(), 32, 384)
    return torch.no_grad()(lambda: model(tokens).last_hidden_state)


class Workload(NamedTuple):
    build: Callable[[], Any]
    prepare: Callable[[Any], Callable[[], torch.Tensor]]
    calls: int  # in each round
    has_model_kernels: bool = True


_llama = functools.partial(_build, "llama", "AutoModelForCausalLM", **LLAMA_1B)
WORKLOADS = {
    "llama-train": Workload(_llama, _training, 2),
    "llama-decode": Workload(_llama, _decoding, 1),
    "bert": Workload(functools.partial(_build, "bert", "AutoModel"), _inference, 10, False),
    "moe-train": Workload(functools.partial(_build, "qwen3_moe", "AutoModelForCausalLM", **QWEN3_MOE), _training, 2),
}


def _with_liger(model: Any) -> Any:
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model)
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
    "liger": (_with_liger, contextlib.nullcontext),  # last: it also patches transformers' modules
}
DEFAULT_VARIANTS = ("enable", "triton", "kernels", "liger")


def _describe(results: list[torch.Tensor], expected: list[torch.Tensor]) -> tuple[str, bool]:
    if not results[0].ndim:
        losses, wanted = torch.stack(results).float(), torch.stack(expected).float()
        return "losses " + " ".join(f"{each:.4f}" for each in losses.tolist()), torch.allclose(
            losses, wanted, rtol=2**-7
        )
    if not results[0].is_floating_point():  # random weights give near ties, so the texts may part
        return f"first {int((results[0] == expected[0]).cumprod(0).sum())} of {len(results[0])} tokens as stock", True
    error = ((results[0].float() - expected[0].float()).norm() / expected[0].float().norm()).item()
    return f"relative error {error:.1e}", error < 3e-2


def _measure(name: str, variants: Sequence[str]) -> bool:
    """Each variant has its own model, and is timed in turn with stock's."""
    workload = WORKLOADS[name]
    stock, expected, baseline, all_right = None, [], 0.0, True
    for variant in ("stock", *variants):
        change, setting = VARIANTS[variant]
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated()
        run = workload.prepare(change(workload.build()))
        flag_gems.reset_stats()
        with setting():
            results = [run() for _ in range(4 if workload.prepare is _training else 1)]
        peak = (torch.cuda.max_memory_allocated() - others) / 2**30
        counts = flag_gems.stats().values()
        share = sum(each.triton for each in counts) / max(sum(each.triton + each.stock for each in counts), 1)
        if stock is None:
            stock, expected = Contender(run), results
        contenders = {variant: Contender(run, setting)}
        if variant != "liger":  # by then stock's model is patched as well, and its last time has to do
            contenders["stock"] = stock
        seconds = time_on_wall(contenders, workload.calls, rounds=3)
        baseline = seconds.get("stock", baseline)
        text, is_right = _describe(results, expected)
        all_right &= is_right
        figures = f"{seconds[variant] * 1e3:8.1f} {baseline / seconds[variant]:9.3f} {peak:9.2f} {share:10.0%}"
        print(f"{name:<13} {variant:<8} {figures}  {text}{'' if is_right else '  WRONG'}", flush=True)
        del run, contenders
    return all_right


def run(names: Sequence[str], variants: Sequence[str] = DEFAULT_VARIANTS) -> bool:
    _import_transformers()
    print(f"{'workload':<13} {'variant':<8} {'ms':>8} {'speed-up':>9} {'peak GiB':>9} {'in Triton':>10}", flush=True)
    all_right = True
    for name in names:
        usable = [
            each
            for each in VARIANTS
            if each in variants
            and (WORKLOADS[name].has_model_kernels or each not in ("kernels", "liger"))
            and (each != "liger" or importlib.util.find_spec("liger_kernel"))
        ]
        all_right &= in_child(functools.partial(_measure, name, usable))
    return all_right


def _first_step(label: str, variant: str, caches: str) -> bool:
    os.environ.update(TRITON_CACHE_DIR=f"{caches}/triton", FLAGGEMS_CACHE_DIR=f"{caches}/gems")
    step = _training(_llama())
    torch.cuda.synchronize()
    start = time.perf_counter()
    with VARIANTS[variant][1]():
        switched = time.perf_counter()
        loss = step().item()
    seconds = f"{time.perf_counter() - start:.1f} s, of which enable() {switched - start:.1f} s"
    print(f"Llama-1B, first training step, {label}: {seconds}; loss {loss:.4f}", flush=True)
    return True


def first_steps() -> bool:
    """From `enable()` to the end of the first training step, each in a process that has not used the library yet."""
    _import_transformers()
    runs = (("empty caches", "enable"), ("warm caches", "enable"), ("stock", "stock"))
    with tempfile.TemporaryDirectory() as caches:
        passed = [in_child(functools.partial(_first_step, *each, caches)) for each in runs]
    return all(passed)
