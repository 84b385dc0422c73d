"""A decoding step on a model's fused twin gives the model's own logits, and look-alikes keep their own code."""

import copy
import types

import pytest
import tiny
import torch

import flag_gems

LAYERS = 2


def logits(model):
    inputs = {name: value for name, value in tiny.batch().items() if name != "labels"}
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    return dict(enumerate(model.generate(**inputs, **options).logits))


def launches(eager, tolerance=2e-5):
    """Checks two fused steps against `eager`. Returns the calls of the decoding ops in each."""
    model = flag_gems.apply_kernels(copy.deepcopy(eager.eval()))
    flag_gems.reset_stats()
    tiny.assert_agree(logits(model), logits(eager), tolerance)
    stats = {
        key.removeprefix("flag_gems::decode_"): each for key, each in flag_gems.stats().items() if "decode_" in key
    }
    assert not any(each.reasons for each in stats.values())
    return {key: each.triton // 2 for key, each in stats.items()}


@pytest.mark.parametrize(
    ("family", "changes", "norms"),
    [
        ("llama", {}, 0),
        ("qwen2", {}, 0),  # biases, and a window that wraps
        ("qwen3", {}, 0),  # norms of q and k
        ("gemma2", dict(attn_implementation="eager"), 2),  # a softcap, and norms after attention and the MLP
        ("gemma3_text", {}, 2),
        ("phi3", dict(partial_rotary_factor=0.5), 0),  # packed projections
        ("glm4", {}, 2),  # interleaved RoPE
        ("olmo2", {}, 4),  # norms across the heads, and none before attention
        ("smollm3", dict(no_rope_layers=[1, 0]), 0),
    ],
)
def test_whole_layers_are_fused(family, changes, norms):
    expected = dict(linear=4 * LAYERS + 1, attention=LAYERS, norm=norms * LAYERS + 1)
    assert launches(tiny.make(family, **changes)) == expected


@pytest.mark.parametrize(
    ("family", "changes", "attentions"),
    [
        ("granite", dict(residual_multiplier=0.5), LAYERS),
        ("cohere", dict(use_qk_norm=True), LAYERS),  # attention and the MLP side by side
        ("olmo", dict(clip_qkv=0.5), 0),
        ("gpt_oss", dict(num_local_experts=4, num_experts_per_tok=2, sliding_window=3), LAYERS),  # sinks
    ],
)
def test_other_layers_keep_their_own_code(family, changes, attentions):
    assert launches(tiny.make(family, **changes)).get("attention", 0) == attentions


def test_experts_are_not_sorted():
    assert launches(tiny.make("qwen3_moe", num_experts=8, output_router_logits=False))["experts"] == 1


def test_adapters_still_apply():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj", "up_proj"], init_lora_weights=False)
    assert launches(peft.get_peft_model(tiny.make(), config))["attention"] == LAYERS
    assert flag_gems.stats()["flag_gems::lora_expand"].triton == 3 * LAYERS * 3  # the prompt and two steps


@pytest.mark.parametrize("dtype, is_fused", [(torch.bfloat16, True), (torch.float32, False)])
def test_accelerates_autocast_is_left_out_only_if_it_casts_no_weight(dtype, is_fused):
    operations = pytest.importorskip("accelerate.utils.operations")
    models = [each.eval() for each in tiny.pair(dtype=dtype, num_hidden_layers=1)]
    for model in models:
        forward = torch.autocast(flag_gems.device, torch.bfloat16)(type(model).forward)
        model._original_forward = model.forward
        model.forward = types.MethodType(operations.convert_outputs_to_fp32(forward), model)
    flag_gems.reset_stats()
    tiny.assert_agree(*map(logits, models), 0.03)
    assert ("decode_linear" in tiny.ops_run()) == is_fused


def _clamps_rare_values(layer):
    class Clamping(type(layer)):
        def forward(self, hidden_states, past_key_values=None, **kwargs):
            return super().forward(hidden_states, past_key_values=past_key_values, **kwargs).clamp(max=0.5)

    layer.__class__ = Clamping


def _replaces_a_projection(layer):
    layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj, torch.nn.Tanh())


def _changes_the_scale(layer):
    layer.self_attn.scaling = 2.0


@pytest.mark.parametrize("change", [_clamps_rare_values, _replaces_a_projection, _changes_the_scale])
def test_a_change_between_calls_is_followed(change):
    model, eager = (each.eval() for each in tiny.pair(num_hidden_layers=1))
    logits(model)
    for each in (model, eager):
        change(each.model.layers[0])
    tiny.assert_agree(logits(model), logits(eager))


@pytest.mark.parametrize("name", ["mlp", "post_attention_layernorm"])
def test_a_clamp_for_float16_alone_stays(name):
    eager = tiny.make(dtype=torch.float16, num_hidden_layers=1)
    module = eager.model.layers[0].get_submodule(name)
    base = type(module)

    class Clamping(base):
        def forward(self, x):
            y = base.forward(self, x)
            return y.clamp(-0.05, 0.05) if x.dtype == torch.float16 else y

    module.__class__ = Clamping
    assert launches(eager, 1e-2)["attention"] == 1


def test_a_replaced_linear_forward_runs(monkeypatch):
    linear = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: linear(self, x) / 2)
    assert "linear" not in launches(tiny.make(num_hidden_layers=1))


def test_bfloat16_folds_as_much():
    assert launches(tiny.make("qwen3", torch.bfloat16), 3e-2) == dict(linear=4 * LAYERS + 1, attention=LAYERS, norm=1)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
def test_torchao_weights_are_read_as_they_are(bits):
    ao = pytest.importorskip("torchao.quantization")
    sizes = dict(hidden_size=1024, intermediate_size=1024, num_attention_heads=8, head_dim=128, initializer_range=0.02)
    eager = tiny.make("qwen2", torch.bfloat16, **sizes)
    int4 = ao.Int4WeightOnlyConfig(group_size=64, int4_packing_format="tile_packed_to_4d")
    ao.quantize_(eager.model, int4 if bits == 4 else ao.Int8WeightOnlyConfig())
    assert launches(eager, 3e-2)["linear"] == 4 * LAYERS + 1
