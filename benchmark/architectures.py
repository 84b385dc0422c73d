"""The configs of today's architectures at about 1B parameters, each with its own proportions and vocabulary."""

from __future__ import annotations

from typing import Any

_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, hidden_size=2048)
PHI3: dict[str, Any] = dict(
    _TOKENS, vocab_size=32064, intermediate_size=5632, num_hidden_layers=18, num_attention_heads=16
)
OLMO2: dict[str, Any] = dict(  # OLMo-2-1B, less a quarter of its layers
    _TOKENS, vocab_size=100352, intermediate_size=8192, num_hidden_layers=12, num_attention_heads=16
)
_EXPERTS: dict[str, Any] = dict(
    _TOKENS,
    hidden_size=1536,
    intermediate_size=6144,
    moe_intermediate_size=768,
    num_hidden_layers=6,
    first_k_dense_replace=1,
    n_routed_experts=32,
    n_shared_experts=1,
    num_experts_per_tok=8,
    num_attention_heads=16,
)
GLM4_MOE: dict[str, Any] = dict(_EXPERTS, vocab_size=151552, num_key_value_heads=4, head_dim=128, use_qk_norm=True)
DEEPSEEK_V3: dict[str, Any] = dict(
    _EXPERTS, vocab_size=129280, num_key_value_heads=16, q_lora_rank=768, kv_lora_rank=512, n_group=8, topk_group=4
)
GPT_OSS: dict[str, Any] = dict(  # gpt-oss-20b at about half its width. Every second layer has a window of 128
    _TOKENS,
    vocab_size=201088,
    hidden_size=1536,
    intermediate_size=1536,
    num_hidden_layers=4,
    num_local_experts=32,
    num_experts_per_tok=4,
    num_attention_heads=32,
    num_key_value_heads=4,
)
DEEPSEEK_V32: dict[str, Any] = DEEPSEEK_V3 | dict(  # half of V3.2's heads. Dense MLPs keep the check from near ties.
    num_attention_heads=64, num_key_value_heads=64, index_n_heads=32, num_hidden_layers=3, first_k_dense_replace=3
)
QWEN3_VL: dict[str, Any] = dict(  # half the layers of Qwen3-VL-2B
    text_config=dict(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=14,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters=dict(rope_type="default", rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True),
    ),
    vision_config=dict(
        depth=12,
        hidden_size=1024,
        intermediate_size=4096,
        num_heads=16,
        out_hidden_size=2048,
        deepstack_visual_indexes=[2, 5, 8],
    ),
    tie_word_embeddings=True,
)
FLUX_BLOCK: dict[str, Any] = dict(dim=3072, num_attention_heads=24, attention_head_dim=128)  # FLUX.1's double block
