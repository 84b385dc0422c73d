"""Fine-tuning beside stock and Liger: the losses of preference training and distillation, and steps of TRL's trainers.

A loss is timed with its backward pass, from hidden states. Stock's is the formula on whole logits, and for a trainer
it is TRL's default. Peak memory is that of the inputs or the model too.
"""

from __future__ import annotations

import functools
import gc
import importlib
import importlib.util
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import flag_gems
from flag_gems.benchmark import timing
from flag_gems.benchmark.models import VARIANTS, with_liger
from flag_gems.benchmark.results import Result
from flag_gems.benchmark.session import Task
from flag_gems.benchmark.timing import Contender, Effort, on_wall, take_turns
from flag_gems.benchmark.workloads import LLAMA_1B, Model, Step

SEQUENCES, LENGTH, HIDDEN, CLASSES = 8, 1024, 3584, 152064  # the output layer of Qwen2.5-7B
_8B = dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, tie_word_embeddings=False)
_QWEN = dict(vocab_size=151936, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12)
LLAMA_8B = Model("llama", "AutoModelForCausalLM", LLAMA_1B | _8B)
QWEN_1_5B = Model("qwen2", "AutoModelForCausalLM", dict(_QWEN, num_key_value_heads=2, tie_word_embeddings=True))
PACKED_LENGTH, COMPLETION_LENGTH = 4096, 128
_BETA, _CLIP = 0.1, 0.2


class Batch(NamedTuple):
    x: Tensor
    weight: Tensor
    other_x: Tensor  # of the reference model or the teacher
    other_weight: Tensor
    labels: Tensor
    advantages: Tensor
    kept_tokens: int | None  # for `fused_linear_log_probs`. With None, DPO takes its own function


def _log_probs(variant: str, x: Tensor, weight: Tensor, labels: Tensor, kept_tokens: int | None = 0) -> Tensor:
    if variant == "kernels":
        return flag_gems.fused_linear_log_probs(x, weight, labels, kept_tokens=kept_tokens or 0).log_probs
    return -F.cross_entropy(F.linear(x, weight).flatten(0, 1).float(), labels.flatten(), reduction="none").view_as(
        labels
    )


def _liger(name: str, **options: Any) -> Any:
    return getattr(importlib.import_module("liger_kernel.chunked_loss"), f"LigerFusedLinear{name}Loss")(**options)


def _dpo(variant: str, b: Batch) -> Tensor:
    if variant == "liger":
        return _liger("DPO", beta=_BETA)(b.weight, b.x, b.labels, None, b.other_x, b.other_weight)[0]
    reference = _log_probs(variant, b.other_x, b.other_weight, b.labels)
    if variant == "kernels" and b.kept_tokens is None:
        return flag_gems.fused_linear_dpo_loss(b.x, b.weight, b.labels, reference, beta=_BETA).loss
    chosen, rejected = (_log_probs(variant, b.x, b.weight, b.labels, b.kept_tokens) - reference).sum(1).chunk(2)
    return -F.logsigmoid(_BETA * (chosen - rejected)).mean()


def _grpo(variant: str, b: Batch) -> Tensor:
    mask = b.labels >= 0
    if variant == "liger":
        loss = _liger("GRPO", beta=_BETA, loss_type="bnpo", epsilon_low=_CLIP, epsilon_high=_CLIP)
        return loss(b.x, b.weight, b.labels * mask, mask, b.advantages, ref_input=b.other_x, ref_weight=b.other_weight)[
            0
        ]
    reference = _log_probs(variant, b.other_x, b.other_weight, b.labels)
    log_probs, advantages = _log_probs(variant, b.x, b.weight, b.labels, b.kept_tokens), b.advantages[:, None]
    ratio, gap = (log_probs - log_probs.detach()).exp(), reference - log_probs
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    return ((_BETA * (gap.exp() - gap - 1) - gain) * mask).sum() / mask.sum()


def _jsd(variant: str, b: Batch) -> Tensor:
    x, teacher_x = b.x.flatten(0, 1), b.other_x.flatten(0, 1)
    if variant == "liger":
        loss = _liger("JSD", weight_hard_loss=0.0, weight_soft_loss=1.0)
        return loss(x, b.weight, teacher_x, b.other_weight, b.labels.flatten())
    if variant == "kernels":
        return flag_gems.fused_linear_divergence(x, b.weight, teacher_x, b.other_weight, beta=0.5).divergence.mean()
    p, q = (F.linear(*each).log_softmax(1, torch.float32) for each in ((x, b.weight), (teacher_x, b.other_weight)))
    m = torch.logaddexp(p, q) - 0.6931471805599453
    return sum(F.kl_div(m, each, reduction="batchmean", log_target=True) for each in (p, q)) / 2  # type: ignore[return-value]


def _loss_step(
    loss: Callable[[str, Batch], Tensor], variant: str, ignored: float = 0, noise: float = 0.02,
    kept_tokens: int | None = None,
) -> Step:  # fmt: skip
    """The step gives the norms of both gradients, to check. `ignored` is the prompt's share of each sequence."""
    torch.manual_seed(0)
    with torch.device(flag_gems.device):
        x = torch.randn(SEQUENCES, LENGTH, HIDDEN, dtype=torch.bfloat16)
        weight = torch.randn(CLASSES, HIDDEN, dtype=torch.bfloat16).mul_(HIDDEN**-0.5)
        others = x + noise * torch.randn_like(x), weight.clone()
        labels = torch.randint(CLASSES, (SEQUENCES, LENGTH))
        batch = Batch(x.requires_grad_(), weight.requires_grad_(), *others, labels, torch.randn(SEQUENCES), kept_tokens)
    labels[:, : int(ignored * LENGTH)] = -100

    def step() -> Tensor:
        gradients = torch.autograd.grad(loss(variant, batch), batch[:2])
        return torch.stack([each[:2048].norm() for each in gradients])

    return step


def _trainer(kind: str, model: Any, columns: dict[str, Any], arguments: dict[str, Any], **options: Any) -> Step:
    """What `train()` does for one batch. The words of the tokenizer are the numbers of the tokens."""
    import datasets
    import huggingface_hub.constants
    import pyarrow
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(model.config.vocab_size)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    datasets.disable_progress_bars()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's trainers report their use
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{kind}Config")(folder, use_cpu=flag_gems.device == "cpu", **options)
        data = datasets.Dataset(pyarrow.table(columns), fingerprint=kind)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=config, train_dataset=data, processing_class=tokenizer, **arguments
        )
    trainer.model.gradient_checkpointing_enable(dict(use_reentrant=False))
    trainer.create_optimizer()
    model, trainer.current_gradient_accumulation_steps = trainer.accelerator.prepare_model(trainer.model), 1
    (batch,), tokens = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, config.device)

    def step() -> Tensor:
        loss = trainer.training_step(model, batch.copy(), tokens)
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        # Rollouts part at near ties, so GRPO is checked by its entropy.
        return loss if kind == "SFT" else torch.tensor(trainer._metrics["train"]["entropy"][-1])

    return step


def _build(model: Model, variant: str) -> Any:
    """Liger is applied as TRL's `use_liger_kernel` applies it, which keeps TRL's own chunked loss."""
    if variant == "liger":
        return with_liger(model.build(), fused_linear_cross_entropy=False)
    return VARIANTS[variant][0](model.build())


def _text(generator: random.Random, length: int) -> str:
    return " ".join(str(generator.randrange(30, 100)) for _ in range(length)) + " "


def _sft(variant: str) -> Step:
    """Two packed rows of documents of mixed lengths, half of each a prompt."""
    import peft

    generator = random.Random(0)
    halves = [generator.randrange(PACKED_LENGTH // 64, PACKED_LENGTH // 8) for _ in range(64)]
    columns = {name: [_text(generator, each) for each in halves] for name in ("prompt", "completion")}
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    options = dict(packing=True, max_length=PACKED_LENGTH, per_device_train_batch_size=2, completion_only_loss=True)
    return _trainer("SFT", _build(LLAMA_8B, variant), columns, dict(peft_config=lora), **options)


def _grpo_step(variant: str) -> Step:
    """Eight rollouts of each of two prompts."""

    def reward(completion_ids: list[list[int]], **unused: Any) -> list[float]:
        return [float(sum(each) % 7) for each in completion_ids]

    columns = dict(prompt=[_text(random.Random(seed), COMPLETION_LENGTH) for seed in range(2)])
    options = dict(per_device_train_batch_size=16, num_generations=8, max_completion_length=COMPLETION_LENGTH)
    return _trainer("GRPO", _build(QWEN_1_5B, variant), columns, dict(reward_funcs=reward), **options)


LOSSES: dict[str, Callable[[str], Step]] = {
    "dpo-loss": functools.partial(_loss_step, _dpo),
    "dpo-loss-half-prompt": functools.partial(_loss_step, _dpo, ignored=0.5),
    "dpo-loss-kept": functools.partial(_loss_step, _dpo, kept_tokens=2 * HIDDEN),  # as under TRL
    "dpo-loss-recomputed": functools.partial(_loss_step, _dpo, kept_tokens=0),
    "grpo-loss": functools.partial(_loss_step, _grpo),
    "jsd-loss": functools.partial(_loss_step, _jsd, noise=1.0),
}
TRAINERS: dict[str, Callable[[str], Step]] = {"trl-sft-lora": _sft, "trl-grpo": _grpo_step}
CASES = LOSSES | TRAINERS
_TOLERANCE = 0.03


def _measure(subjects: Sequence[Result]) -> Iterator[Result]:
    """One variant after another, since the models do not fit side by side. The first is stock."""
    first = None
    for subject in subjects:
        gc.collect()
        others, setting = timing.accelerator.memory_allocated(), VARIANTS[subject.variant][1]
        step = CASES[subject.name](subject.variant)
        with setting():
            outcome = step().float().cpu()
        timing.accelerator.reset_peak_memory_stats()
        effort = Effort(duration=2 if subject.name in TRAINERS else 0.5, rounds=2, patience=0)
        timed = take_turns({subject.variant: Contender(step, setting)}, on_wall(1), effort)[subject.variant]
        peak = timing.accelerator.max_memory_allocated() - others
        first = first or (outcome, timed)
        error = ((outcome - first[0]) / first[0]).abs().max().item()
        verdict = "" if error <= _TOLERANCE else "it is wrong"
        yield replace(subject, peak_bytes=peak, relative_error=error, error=verdict).timed(timed, first[1])
        del step


def task(name: str, variants: Sequence[str]) -> Task:
    """`variants` may hold "kernels" and "liger"."""
    if name in TRAINERS and not all(map(importlib.util.find_spec, ("trl", "peft"))):
        raise ValueError(f"{name} needs TRL and PEFT: pip install trl peft")
    others = ["kernels", *["liger"] * bool(importlib.util.find_spec("liger_kernel"))]
    chosen = ["stock", *(each for each in others if each in variants or not variants)]
    subjects = [Result("model", "fine-tuning", name, variant=each) for each in chosen]
    return Task(subjects, functools.partial(_measure, subjects))
