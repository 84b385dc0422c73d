"""Where a patched model must defer to PyTorch, or to what the program has changed."""

import inspect

import pytest
import tiny
import torch
from tiny import transformers

import flag_gems
from flag_gems.fused.moe import experts
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.unmeasured import UNMEASURED
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning import ambient


def pair(family="llama", **changes):
    return tiny.pair(family, num_hidden_layers=1, **changes)


def assert_same_step(models):
    tiny.assert_agree(*[tiny.gradients(model, **tiny.batch()) for model in models])


def test_generate_batch():
    generation = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = dict(num_blocks=8, block_size=16, max_batch_tokens=16, use_cuda_graph=False)

    def tokens(model):
        results = model.eval().generate_batch(
            [[5, 9, 2], [7, 3]], generation, transformers.ContinuousBatchingConfig(**batching), progress_bar=False
        )
        return sorted(each.generated_tokens for each in results.values())

    ours, eager = map(tokens, pair())
    assert ours == eager and [len(each) for each in ours] == [3, 3] and "rotary" in tiny.ops_run()


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_rotation_that_is_replaced_later_is_used(name, monkeypatch):
    from transformers.models.cohere import modeling_cohere

    models = pair()
    monkeypatch.setattr(inspect.getmodule(type(models[1])), name, getattr(modeling_cohere, name))
    assert_same_step(models)


def test_a_loss_that_is_replaced_later_is_used(monkeypatch):
    models = pair()
    monkeypatch.setattr(
        "transformers.loss.loss_utils.fixed_cross_entropy", lambda x, *args, **kwargs: x.square().mean()
    )
    assert_same_step(models)


def test_a_linear_forward_that_is_replaced_later_is_used(monkeypatch):
    models = pair()
    monkeypatch.setattr(
        torch.nn.Linear, "forward", lambda self, x: 1.5 * torch.nn.functional.linear(x, self.weight, self.bias)
    )
    assert_same_step(models)


def test_experts_that_do_not_compile(monkeypatch):
    def fail(*args):
        raise RuntimeError("the compiler is broken")

    monkeypatch.setattr(experts, "grouped_gemm", fail)
    monkeypatch.setattr(notices, "warn_once", lambda *args: None)
    models = pair("mixtral")
    get_overrides().forget_plans()
    try:
        assert_same_step(models)
    finally:
        get_overrides().forget_plans()
    assert all(flag_gems.stats()[f"flag_gems::{name}"].stock for name in ("experts", "experts_backward"))


def test_an_unmeasured_gpu_keeps_stocks_experts_and_attention(monkeypatch):
    monkeypatch.setattr(get_backend_state().tuning, "wins_everywhere", False)
    monkeypatch.setattr(ambient, "policy", "fastest")
    with torch.no_grad():
        logits = [model.eval()(tiny.batch()["input_ids"][:1, :1]).logits for model in pair("mixtral")]
    torch.testing.assert_close(*logits)
    for key in ("flag_gems::experts", "flag_gems::_attention"):
        assert flag_gems.stats()[key].reasons == {UNMEASURED: 1} and not flag_gems.stats()[key].triton


def test_a_gradient_penalty():
    def gradients(model):
        parameters = dict(model.named_parameters())
        first = torch.autograd.grad(model(**tiny.batch()).loss, [*parameters.values()], create_graph=True)
        return dict(
            zip(parameters, torch.autograd.grad(sum(each.square().sum() for each in first), [*parameters.values()]))
        )

    tiny.assert_agree(*map(gradients, pair(attn_implementation="eager")), 1e-4)
