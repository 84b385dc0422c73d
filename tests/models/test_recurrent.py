"""Models with linear attention or state spaces, with that kernel alone."""

import copy
import pickle

import pytest
import torch
from test_decoding import launches
from tiny import assert_agree, batch, gradients, make, ops_run

import flag_gems
from flag_gems.models.recurrent import LinearAttentionKernel

_DELTA = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=16,
    linear_value_head_dim=8,
)
_EXPERTS = dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
_MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=8, mamba_chunk_size=4)
_DELTA_OPS = {"chunked_recurrence", "stepwise_recurrence", "causal_conv1d", "causal_conv1d_update"}
_MAMBA_OPS = _DELTA_OPS - {"stepwise_recurrence"} | {"selective_state_update"}
FAMILIES = {
    "qwen3_5_text": (_DELTA, _DELTA_OPS),
    "qwen3_next": (dict(**_DELTA, **_EXPERTS, shared_expert_intermediate_size=8), _DELTA_OPS),
    "kimi_linear": (
        dict(
            layer_types=["linear_attention", "full_attention"],
            mlp_layer_types=["dense", "dense"],
            linear_num_heads=2,
            linear_head_dim=16,
            num_key_value_heads=4,
            kv_lora_rank=8,
        ),
        _DELTA_OPS,
    ),
    "mamba2": (dict(num_hidden_layers=1, num_heads=4, n_groups=2, state_size=8, chunk_size=4), _MAMBA_OPS),
    "nemotron_h": (
        dict(
            layers_block_type=["mamba", "attention"], mamba_num_heads=4, mamba_head_dim=8, n_groups=2, ssm_state_size=8
        ),
        _MAMBA_OPS,
    ),
    "bamba": (dict(**_MAMBA, attn_layer_indices=[1]), _MAMBA_OPS),
    "lfm2": (dict(layer_types=["conv", "full_attention"]), {"causal_conv1d", "causal_conv1d_update"}),
}


def pair(family):
    eager = make(family, **FAMILIES[family][0])
    return flag_gems.apply_kernel(copy.deepcopy(eager), LinearAttentionKernel), eager


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_decoding(family):
    ours, eager = pair(family)
    inputs = batch()
    assert_agree(gradients(ours.train(), **inputs), gradients(eager.train(), **inputs), 2e-4)
    del inputs["labels"]
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    logits = [dict(enumerate(model.eval().generate(**inputs, **options).logits)) for model in (ours, eager)]
    assert_agree(*logits, 1e-4)
    assert FAMILIES[family][1] <= ops_run()
    assert not any(each.stock for each in flag_gems.stats().values())


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear", "mamba2"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(family, name):
    layers = [
        next(each for each in model.modules() if isinstance(LinearAttentionKernel.examine(each), dict))
        for model in pair(family)
    ]
    x = torch.randn(1, 9, 32, device=flag_gems.device)
    packing = dict(seq_idx=[[0] * 4 + [1] * 5], cu_seq_lens_q=[0, 4, 9])[name]
    ours = layers[0](x, **{name: torch.tensor(packing, dtype=torch.int32, device=x.device)})
    assert_agree(dict(out=ours), dict(out=torch.cat([layers[1](each) for each in x.split([4, 5], 1)], 1)), 1e-4)


@pytest.mark.parametrize(
    "family, changes, linears",
    [
        ("qwen3_5_text", {}, 9),  # four for each layer, and the head
        ("qwen3_5_text", dict(hidden_act="gelu"), 12),  # its convolution is not ours, so each projection is a launch
        ("qwen3_next", dict(mlp_only_layers=[0, 1]), 10),
    ],
)
def test_a_decoding_step_is_fused(family, changes, linears):
    changes = FAMILIES[family][0] | dict(layer_types=["full_attention", "linear_attention"], **changes)
    counts = launches(make(family, **changes), 1e-4)
    assert (counts["linear"], counts["attention"]) == (linears, 1)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_autocast_with_checkpointing(family):
    ours, eager = pair(family)
    ours.gradient_checkpointing_enable()
    with torch.autocast(flag_gems.device, torch.bfloat16):
        found = gradients(ours.train(), **batch(), use_cache=False)
    assert_agree(found, gradients(eager.train(), **batch(), use_cache=False), 0.1)
    assert "chunked_recurrence_backward" in ops_run()


def test_another_activation_runs_the_models_own_convolution():
    eager = make("qwen3_5_text", **_DELTA, hidden_act="gelu")
    ours = pickle.loads(pickle.dumps(flag_gems.apply_kernel(copy.deepcopy(eager), LinearAttentionKernel)))
    assert_agree(gradients(ours, **batch()), gradients(eager, **batch()), 2e-4)
    assert "chunked_recurrence" in ops_run() and "causal_conv1d" not in ops_run()
