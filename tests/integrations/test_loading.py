"""Kernels for programs that are not edited."""

import importlib.util
import subprocess
import sys

import pytest
import torch

import flag_gems

SCRIPT = """
import sys
assert "transformers" not in sys.modules
import flag_gems, peft, torch, transformers

def applied(model):
    return {each.kernel.value for each in flag_gems.kernel_report(model) if each.applied}

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert applied(model) >= {"rmsnorm", "swiglu", "rope", "loss"}
assert applied(transformers.AutoModel.from_config(model.config)) >= {"rmsnorm"}
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).to(flag_gems.device)
assert all(each.applied or each.reason for each in flag_gems.kernel_report(model))
tokens = torch.arange(4, device=flag_gems.device)[None]
model(tokens, labels=tokens).loss.backward()

class Handwritten(torch.nn.Sequential):
    def forward(self, tokens, targets): ...

assert applied(Handwritten(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).to(flag_gems.device)) == {"loss"}
"""


def test_run_applies_kernels_to_what_the_script_loads(saved, tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "flag_gems", "run", "--kernels", "--stats", tmp_path / "train.py", saved()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "flag_gems::linear_cross_entropy" in done.stderr, done.stderr[-3000:]


# The three trainers pin other versions of torch and transformers. docs/fine-tuning.md says how to install them.


def step(model):
    tokens = torch.arange(2, 8, device=flag_gems.device)[None]
    loss = model.to(flag_gems.device)(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss, *torch.autograd.grad(loss, [*model.parameters()])


def assert_fused_and_same(ours, eager):
    torch.testing.assert_close(step(ours), step(eager), rtol=1e-3, atol=1e-4)
    assert {"flag_gems::linear_cross_entropy", "flag_gems::norm", "flag_gems::rotary"} <= flag_gems.stats().keys()


def test_axolotl(saved):
    manager = pytest.importorskip("axolotl.integrations.base").PluginManager.get_instance()
    manager.register("flag_gems.integrations.axolotl.FlagGemsPlugin")
    loader, folder = pytest.importorskip("transformers").AutoModelForCausalLM, saved()
    ours, eager = loader.from_pretrained(folder), loader.from_pretrained(folder)
    manager.post_model_load({}, ours)
    assert_fused_and_same(ours, eager)


def test_llamafactory(saved):
    from flag_gems.integrations.imports import register_plugins

    register_plugins()
    engine, folder = pytest.importorskip("llamafactory.v1.core.model_engine"), saved()

    def load(**config):
        return engine.ModelEngine(engine.ModelArguments(folder, kernel_config=config or None), is_train=True).model

    assert_fused_and_same(load(name="flag_gems"), load())
    report = flag_gems.kernel_report(load(name="flag_gems", include_kernels="rope, loss"))
    assert {each.kernel.value for each in report if each.applied} == {"rope", "loss"}
    with pytest.raises(ValueError, match="no 'rms_norm'.*rmsnorm"):
        load(name="flag_gems", include_kernels="rms_norm")


def test_veomni(saved, tmp_path):
    """In a process of its own, because VeOmni replaces the losses of transformers."""
    if not importlib.util.find_spec("veomni"):
        pytest.skip("needs veomni")
    (tmp_path / "train.py").write_text(VEOMNI)
    command = [sys.executable, "-m", "flag_gems", "run", "--include", "neg", tmp_path / "train.py", saved()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


VEOMNI = """
import sys, flag_gems, torch
from veomni.arguments.arguments_types import OpsImplementationConfig
from veomni.models.auto import build_foundation_model

def step(name):
    ours = ("rms_norm", "rotary_pos_emb", "swiglu_mlp", "cross_entropy_loss")
    choices = dict(moe="eager", load_balancing_loss="eager", attn="sdpa", **dict.fromkeys(ours, name))
    config = OpsImplementationConfig(**{f"{op}_implementation": each for op, each in choices.items()})
    model = build_foundation_model(sys.argv[1], None, "float32", init_device="meta", ops_implementation=config)
    torch.manual_seed(0)
    for each in model.to_empty(device=flag_gems.device).state_dict().values():
        each.normal_(0, 0.3)
    for each in model.buffers():
        each.fill_(0.5)
    tokens = torch.arange(2, 8, device=flag_gems.device)[None]
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss, *torch.autograd.grad(loss, [*model.parameters()])

torch.testing.assert_close(step("flag_gems"), step("eager"), rtol=1e-3, atol=1e-4)
assert {f"flag_gems::{op}" for op in ("norm", "rotary", "gated", "linear_cross_entropy")} <= flag_gems.stats().keys()
"""
