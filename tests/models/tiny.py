"""A tiny model of each family, and ways to compare two of them."""

import copy
import sys

import pytest
import torch

import flag_gems

sys.modules.setdefault("fla", None)  # or transformers would run it, and not its own code, as the model to compare with
transformers = pytest.importorskip("transformers")

VOCABULARY = 67
_SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=64,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
_ROUTER = dict(num_experts_per_tok=2, output_router_logits=True)
FAMILIES = {
    "llama": dict(tie_word_embeddings=True, mlp_bias=True),
    "mistral": dict(sliding_window=3),
    "qwen2": dict(use_sliding_window=True, sliding_window=3, max_window_layers=1),
    "qwen3": {},
    "gemma2": dict(sliding_window=3, final_logit_softcapping=2.0, attn_logit_softcapping=1.0),
    "gemma3_text": dict(sliding_window=3, layer_types=["sliding_attention", "full_attention"]),
    "mixtral": dict(num_local_experts=4, **_ROUTER),
    "qwen3_moe": dict(num_experts=5, moe_intermediate_size=24, norm_topk_prob=True, mlp_only_layers=[0], **_ROUTER),
}


def make(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**_SIZES, **FAMILIES.get(family, {}), **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as the identity, and biases as zero
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.to(flag_gems.device, dtype)


def make_multimodal():
    """Gemma 3 with a vision tower. An image stands for four of the last token."""
    torch.manual_seed(0)
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Gemma3Config(
        text_config={**_SIZES, "num_hidden_layers": 1, "final_logit_softcapping": 0.5},
        vision_config=dict(image_size=8, patch_size=4, vision_use_head=False, **vision),
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY - 1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model.to(flag_gems.device)


def pair(family="llama", dtype=torch.float32, **changes):
    """A model with the kernels, and its twin without."""
    eager = make(family, dtype, **changes)
    return flag_gems.apply_kernels(copy.deepcopy(eager)), eager


def batch(seed=0, length=6):
    """Two sequences, the second padded on the left."""
    tokens = torch.randint(2, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    tokens[1, :2] = 0
    tokens = tokens.to(flag_gems.device)
    labels = tokens.masked_fill(tokens == 0, -100)
    labels[1, 2] = -100  # it would be predicted from padding
    return dict(input_ids=tokens, attention_mask=(tokens != 0).long(), labels=labels)


def ops_run():
    return {key.removeprefix("flag_gems::") for key in flag_gems.stats()}


def gradients(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: each.grad for name, each in model.named_parameters() if each.requires_grad}}


def assert_agree(ours, theirs, tolerance=2e-5):
    """Each tensor of two dicts, in norm."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert ours[name].dtype == expected.dtype, name
        assert (ours[name] - expected).float().norm() <= tolerance * expected.float().norm() + 1e-7, name
