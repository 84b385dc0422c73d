"""Models with multi-head latent attention, dense and sparse."""

import copy
import pickle

import pytest
import torch
from generating import CACHE, EVERYTHING, prompt, reason
from tiny import assert_agree, batch, gradients, make, ops_run

import flag_gems
from flag_gems.models import KernelType
from flag_gems.models.generation import decoder
from flag_gems.models.mla import attention
from flag_gems.models.mla.kernel import MLAKernel

_SIZES = dict(num_key_value_heads=4, kv_lora_rank=16, q_lora_rank=16, qk_nope_head_dim=8, v_head_dim=12, head_dim=4)
_SIZES |= dict(qk_rope_head_dim=4, first_k_dense_replace=2, moe_intermediate_size=8, n_routed_experts=8)
_SPARSE = dict(index_topk=3, index_n_heads=12, index_head_dim=8, mlp_layer_types=["dense"] * 2)
FAMILIES = {
    "deepseek_v3": {},
    "deepseek_v2": dict(q_lora_rank=None),
    "minicpm3": {},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": dict(_SPARSE, indexer_types=["full", "shared"]),
}


@pytest.fixture(autouse=True)
def every_kernel():
    with flag_gems.use_gems(include=[], policy="strict"):
        yield


def pair(family, dtype=torch.float32, **changes):
    eager = make(family, dtype, **_SIZES | FAMILIES[family] | changes).eval()
    return flag_gems.apply_kernel(copy.deepcopy(eager), MLAKernel), eager


def generated(model, inputs, **options):
    return model.generate(**inputs, **dict(max_new_tokens=3, do_sample=False, **EVERYTHING) | options)


def assert_generate_alike(ours, eager, inputs, **options):
    got, expected = (generated(model, inputs, **options) for model in (ours, eager))
    assert_agree(dict(enumerate(got.logits)), dict(enumerate(expected.logits)), 1e-4)
    return got, expected


@pytest.mark.parametrize("family", ["deepseek_v2", "minicpm3", "deepseek_v32"])
def test_decoding_agrees(family):
    ours, eager = pair(family)
    assert_generate_alike(pickle.loads(pickle.dumps(ours)), eager, prompt(length=7))
    assert flag_gems.stats()["flag_gems::latent_attention"].triton == 4
    assert ({"indexer_logits", "list_visible"} <= ops_run()) == ("index_topk" in FAMILIES[family])


@pytest.mark.parametrize("family, is_padded", [("deepseek_v3", True), ("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_generate_takes_fixed_steps(family, is_padded, monkeypatch):
    monkeypatch.setattr(decoder, "HEADROOM", 2)  # so that the steps outgrow a cache
    if family != "deepseek_v3" and flag_gems.device == "cpu":  # interpreting the fused layers is slow
        monkeypatch.setattr(decoder, "fused_twin", lambda model, *others: model)
    ours, eager = pair(family)
    others = [each for each in KernelType if each is not KernelType.GENERATION]
    ours = flag_gems.apply_kernels(ours, exclude=others)
    results = assert_generate_alike(ours, eager, prompt(is_padded=is_padded), max_new_tokens=5)
    assert reason(ours) is None and "latent_attention" in ops_run()
    mask = torch.nn.functional.pad(prompt(is_padded=is_padded)["attention_mask"], (0, 5), value=1)
    with torch.no_grad():  # the model itself goes on from the cache that it got back
        logits = [eager(each.sequences[:, -1:], mask, **{CACHE: each[CACHE]}).logits for each in results]
    assert_agree(dict(next=logits[0]), dict(next=logits[1]), 1e-4)


@torch.no_grad()
def test_decoding_expands_nothing(monkeypatch):
    ours, _ = pair("deepseek_v3", num_hidden_layers=1)
    cache = ours(**prompt())[CACHE]
    linear, weights = torch.nn.functional.linear, []
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: weights.append(id(args[1])) or linear(*args))
    ours(prompt()["input_ids"][:, :3], **{CACHE: cache})
    assert "latent_attention" in ops_run() and weights
    assert id(ours.model.layers[0].self_attn.kv_b_proj.weight) not in weights


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_long_prompt_attends_to_the_chosen_keys(use_cache, monkeypatch):
    monkeypatch.setattr(attention, "_CHUNK", 10)
    inputs = prompt(length=17)
    logits = [
        model(**inputs, use_cache=use_cache).logits
        for model in pair("deepseek_v32", num_hidden_layers=1, mlp_layer_types=["dense"])
    ]
    assert_agree(*(dict(logits=each) for each in logits), 1e-4)
    assert flag_gems.stats()["flag_gems::latent_attention"].triton == 2


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_training_keeps_its_gradients(family):
    found = [gradients(model.train(), **batch()) for model in pair(family)]
    assert_agree(*({name: grad for name, grad in each.items() if "indexer" not in name} for each in found), 1e-4)
    assert "latent_attention" not in ops_run()


def test_an_adapter_on_the_projection_is_absorbed():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
    eager = peft.get_peft_model(pair("deepseek_v3")[1], config).eval()
    assert_generate_alike(flag_gems.apply_kernel(copy.deepcopy(eager), MLAKernel), eager, prompt(), max_new_tokens=2)
    assert "latent_attention" in ops_run()


@torch.no_grad()
def test_a_block_fp8_projection_is_absorbed():
    from test_block_fp8 import BLOCK, filled, fp8

    models = pair("deepseek_v3", num_hidden_layers=1, kv_lora_rank=128)
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj = filled(fp8.FP8Linear(128, 80, BLOCK)).eval()
    logits = [generated(model, prompt(), max_new_tokens=2).logits[1] for model in models]
    assert_agree(*(dict(logits=each) for each in logits), 0.05)  # the model's own code rounds the latents to fp8
    assert "latent_attention" in ops_run()


@pytest.mark.parametrize("change", ["hook", "bias", "eager"])
def test_what_cannot_be_absorbed_is_expanded(change):
    models = pair("deepseek_v3", num_hidden_layers=1, attn_implementation="eager" if change == "eager" else "sdpa")
    for layer in (model.model.layers[0].self_attn.kv_b_proj for model in models):
        if change == "hook":
            layer.register_forward_hook(lambda module, args, result: result.tanh())
        elif change == "bias":
            layer.bias = torch.nn.Parameter(layer.weight[:, 0].detach().clone())
    assert_generate_alike(*models, prompt())
    assert "latent_attention" not in ops_run()


@torch.no_grad()
def test_it_compiles_as_one_graph():
    ours, eager = pair("deepseek_v32")
    inputs = dict(prompt(), use_cache=False)
    assert torch.equal(torch.compile(ours, backend="eager", fullgraph=True)(**inputs).logits, eager(**inputs).logits)


def test_another_expansion_is_left_alone():
    module = pair("deepseek_v3")[1].model.layers[0].self_attn

    class Clamped(type(module)):
        def expand_kv(self, latents, ropes):
            return [each.clamp(-8, 8) for each in super().expand_kv(latents, ropes)]

    module.__class__ = Clamped
    assert "does more" in MLAKernel.examine(module)
