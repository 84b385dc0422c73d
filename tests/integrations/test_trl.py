"""TRL's trainers with the loss kernel and without: the same loss, gradients and logged metrics."""

import runpy
from pathlib import Path

import pytest
import torch

import flag_gems

trl = pytest.importorskip("trl")
datasets, peft, pyarrow, transformers = map(pytest.importorskip, ("datasets", "peft", "pyarrow", "transformers"))

decoder = pytest.importorskip("flag_gems.models.generation.decoder")

PROMPTS, GOOD, BAD = ["a b c", "d e"], [" f g h", " i j k l"], [" m", " n o p"]
ONLY_LOSS = set(flag_gems.KernelType) - {flag_gems.KernelType.LOSS}


def train(kind, folder, tokenizer, exclude, columns, arguments=None, **options):
    """The last step's metrics, and what plain SGD has added to the weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(flag_gems.device)
    if exclude is not None:
        flag_gems.apply_kernels(model, exclude=exclude)
    options = dict(max_steps=2, per_device_train_batch_size=2, learning_rate=0.1, optim="sgd", bf16=False) | options
    options.update(logging_steps=1, save_strategy="no", disable_tqdm=True, use_cpu=flag_gems.device == "cpu")
    config = getattr(trl, f"{kind}Config")(f"{folder}-out", dataloader_pin_memory=False, max_grad_norm=1e9, **options)
    data = datasets.Dataset(pyarrow.table(dict(prompt=PROMPTS, **columns)), fingerprint=kind)
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer, **arguments or {}
    )
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    flag_gems.reset_stats()
    trainer.train()
    metrics = {name: value for name, value in trainer.state.log_history[-2].items() if "time" not in name}
    return metrics, torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


def assert_same_training(op, kind, folder, tokenizer, *args, exclude=ONLY_LOSS, tolerance=1e-4, **options):
    metrics, change = train(kind, folder, tokenizer, exclude, *args, **options)
    assert flag_gems.stats()[f"flag_gems::{op}"].triton >= 2
    expected_metrics, expected = train(kind, folder, tokenizer, None, *args, **options)
    assert not flag_gems.stats(), "another model must keep TRL's own loss"
    assert metrics == pytest.approx(expected_metrics, rel=tolerance, abs=tolerance / 10) and "entropy" in metrics
    assert 0 < expected.norm() and (change - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    "family, settings, options",
    [
        ("gemma2", dict(final_logit_softcapping=2.0), dict(loss_type="nll")),
        ("granite", dict(logits_scaling=2.0), dict(loss_type="dft", bf16=True, tolerance=0.02)),
    ],
)
def test_sft(saved, tokenizer, family, settings, options):
    folder = saved(family, **settings)
    assert_same_training("linear_log_probs", "SFT", folder, tokenizer, dict(completion=GOOD), **options)


def reward(completion_ids, **unused):
    return [float(sum(each)) for each in completion_ids]


def lora(**options):
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False, **options
    )
    return dict(peft_config=config)


def test_sft_with_lora_packing_and_every_kernel(saved, tokenizer):
    options = dict(exclude=(), packing=True, max_length=16)
    columns = dict(completion=GOOD)
    assert_same_training("lora_weight_gradients", "SFT", saved(), tokenizer, columns, lora(lora_dropout=0.2), **options)


def test_sft_with_lora_in_bfloat16_is_as_close_to_float32_as_stock(saved, tokenizer):
    def run(exclude, bf16):
        arguments, options = lora(lora_dropout=0.2), dict(packing=True, max_length=16, bf16=bf16)
        return train("SFT", folder, tokenizer, exclude, dict(completion=GOOD), arguments, **options)

    folder = saved()
    (_, exact), (expected_metrics, stock), (metrics, ours) = run(None, False), run(None, True), run((), True)
    assert flag_gems.stats()["flag_gems::lora_weight_gradients"].triton >= 2
    assert metrics == pytest.approx(expected_metrics, rel=0.05, abs=0.005)
    errors = [float((each - exact).norm() / exact.norm()) for each in (ours, stock)]
    assert errors[0] <= 1.5 * errors[1] and errors[1] < 0.2


@pytest.mark.parametrize("kind", ["DPO", "GRPO", "Distillation"])
def test_other_trainers_with_lora_and_every_kernel(saved, tokenizer, kind):
    """The reference model of the first two is the policy with its adapters off."""
    columns, arguments, options = {
        "DPO": (dict(chosen=GOOD, rejected=BAD), {}, {}),
        "GRPO": ({}, dict(reward_funcs=reward), dict(num_generations=2, max_completion_length=3, beta=0.1)),
        "Distillation": ({}, dict(teacher_model=saved(seed=1)), dict(max_completion_length=3)),
    }[kind]
    options.update(exclude=(), learning_rate=0.02)
    assert_same_training("lora_weight_gradients", kind, saved(), tokenizer, columns, arguments | lora(), **options)


def test_dpo(saved, tokenizer):
    options = dict(loss_type=["sigmoid", "sft"], use_weighting=True)
    assert_same_training("linear_log_probs", "DPO", saved(), tokenizer, dict(chosen=GOOD, rejected=BAD), **options)


def test_grpo(saved, tokenizer):
    options = dict(num_generations=2, max_completion_length=3, temperature=0.8, beta=0.1, top_entropy_quantile=0.5)
    assert_same_training("linear_log_probs", "GRPO", saved(), tokenizer, {}, dict(reward_funcs=reward), **options)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_rollouts_take_the_fused_step_and_keep_it(saved, tokenizer, has_adapters, monkeypatch):
    """TRL and Accelerate each store a `forward` on the model, and checkpointing goes off and on round each rollout."""
    trials = []
    monkeypatch.setattr(decoder, "Trial", lambda device, own=decoder.Trial: trials.append(device) or own(device))
    folder, arguments = saved(), dict(reward_funcs=reward) | (lora() if has_adapters else {})
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    exclude = set(flag_gems.KernelType) - {flag_gems.KernelType.GENERATION, flag_gems.KernelType.LORA}
    options = dict(num_generations=2, max_completion_length=6, generation_kwargs=dict(eos_token_id=99), bf16=True)
    train("GRPO", folder, tokenizer, exclude, {}, arguments, **options)
    assert flag_gems.stats()["flag_gems::decode_attention"].triton and len(trials) == 1


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_distillation(saved, tokenizer, beta):
    teacher = dict(teacher_model=saved("gemma2", seed=1, hidden_size=8, final_logit_softcapping=2.0))
    options = dict(beta=beta, temperature=0.8, max_completion_length=3)
    assert_same_training("linear_divergence", "Distillation", saved(), tokenizer, {}, teacher, **options)


def test_the_example_runs(saved, tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))["main"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flag_gems, "enable", lambda: None)  # the interpreter would take minutes
        main(["--model", saved(), "--steps", "1", "--length", "12", "--output", str(tmp_path / "adapter")])
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
    assert flag_gems.stats()["flag_gems::linear_log_probs"].triton == 1
