"""Every causal-LM type of transformers, made tiny, and the comparison of one with and without kernels."""

import copy

import torch
from tiny import transformers

import flag_gems

TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 96
# A config gets those that it has.
_SIZES = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: """
        hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim max_position_embeddings
        n_positions original_max_position_embeddings input_embedding_size output_embedding_size lru_width
        attention_hidden_size out_hidden_size mamba_d_ssm
    """,
    48: """
        intermediate_size ffn_dim n_inner d_ff dff d_inner dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size feed_forward_size
    """,
    32: """
        moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank
        kv_lora_rank expert_ffn_hidden_size o_lora_rank
    """,
    16: """
        head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim global_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim
        hidden_size_per_layer_input chunk_size mamba_chunk_size index_head_dim swa_head_dim
    """,
    8: "rotary_dim qk_rope_head_dim num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    4: """
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads mamba_num_heads
        linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads
    """,
    2: """
        num_key_value_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth n_group
        num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads swa_num_key_value_heads
    """,
    1: "first_k_dense_replace topk_group n_groups mamba_n_groups bos_token_id num_dense_layers",
    0: "pad_token_id num_kv_shared_layers",
}
_SETTINGS = {name: value for value, names in _SIZES.items() for name in names.split()}
_SETTINGS.update(is_decoder=True, initializer_range=0.1, eos_token_id=VOCABULARY - 1)
_SPECIAL = {
    "bamba": dict(attn_layer_indices=[1]),
    "cohere": dict(use_qk_norm=True),
    "dots1": dict(n_shared_experts=1),
    "falcon_h1": dict(mamba_n_heads=4),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"]),
    "jamba": dict(attn_layer_offset=1, attn_layer_period=2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "mamba2": dict(num_heads=8, head_dim=16),
    "longcat_flash": dict(zero_expert_num=3),
    "nemotron_h": dict(layers_block_type=["mamba", "attention", "moe"], mamba_num_heads=8),
    "recurrent_gemma": dict(num_hidden_layers=3),
    "xmod": dict(default_language="en_XX"),
}


def _settings(default):
    found = {
        name: value
        for name, value in _SETTINGS.items()
        if name in vars(default) and isinstance(vars(default)[name], (int, float))
    }
    if "kv_lora_rank" in found:  # MLA has one key head for each query head, and rotates a part of each
        found["num_key_value_heads"] = 4
        found.pop("head_dim", None)
    if "qk_rope_head_dim" in found and "head_dim" in vars(default) and "head_dim" not in found:
        found["head_dim"] = 8
    for name in ("num_experts_per_tok", "n_routed_experts", "pad_token_id", "head_dim", "num_key_value_heads"):
        if vars(default).get(name, 0) is None and name not in found:
            found[name] = 4 if name == "num_key_value_heads" else _SETTINGS[name]
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in vars(default).items():
        if isinstance(value, (list, tuple)) and len(value) == layers and layers > 2:  # one of each kind of layer
            found[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
            found[name] = [_SETTINGS[name]] * 2 if name in _SETTINGS else found[name]
        elif isinstance(value, transformers.PretrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            found[name] = {**kind, **_settings(value)}
    return found


def tiny_config(kind):
    settings = {**_settings(transformers.AutoConfig.for_model(kind)), **_SPECIAL.get(kind, {})}
    return transformers.AutoConfig.for_model(kind, **settings)


def without_weights(kind):
    """With the fullest head that the type has."""
    if kind == "mllama_text_model":
        with torch.device("meta"):
            return transformers.MllamaForCausalLM(tiny_config("mllama").text_config)
    auto, config = transformers.models.auto.modeling_auto, tiny_config(kind)
    head = auto.AutoModelForCausalLM if kind in TYPES else auto.AutoModel
    head = auto.AutoModelForImageTextToText if kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else head
    with torch.device("meta"):
        return head.from_config(config)


def make(kind):
    """In float32 and without dropout. Raises if this type cannot be made tiny."""
    torch.manual_seed(0)
    config = tiny_config(kind)
    with torch.device("meta"):
        size = sum(each.numel() for each in transformers.AutoModelForCausalLM.from_config(config).parameters())
    if size > 3e7:
        raise ValueError(f"it still has {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as the identity, and biases as zero
                parameter.add_(torch.randn_like(parameter) * 0.1)
        # On a GPU, an index that these sizes put out of range would fail every later test too.
        model.eval()(input_ids=torch.tensor([[3, VOCABULARY - 8]]), use_cache=False)
    return model.to(flag_gems.device)


def outcome(model):
    """The loss, the logits and the gradients of a step, and the tokens that follow a prompt."""
    tokens = torch.randint(3, VOCABULARY - 8, (2, 6), generator=torch.Generator().manual_seed(0)).to(flag_gems.device)
    outputs = model(input_ids=tokens, labels=tokens, use_cache=False)
    outputs.loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    options = dict(max_new_tokens=2, min_new_tokens=2, do_sample=False, attention_mask=torch.ones_like(tokens))
    text = model.generate(tokens, **options)
    return dict(loss=outputs.loss.detach(), logits=outputs.logits.detach(), **grads), text


def compare(model, expected):
    """`expected` is the outcome without kernels. Returns the model with them."""
    ours = flag_gems.apply_kernels(copy.deepcopy(model))
    ours.zero_grad()
    flag_gems.reset_stats()
    (values, text), (wanted, wanted_text) = outcome(ours), expected
    assert values.keys() == wanted.keys()
    floor = 1e-6 * max(each.norm() for name, each in wanted.items() if name not in ("loss", "logits"))
    for name, each in wanted.items():
        error = (values[name] - each).norm()
        assert values[name].dtype == each.dtype and error <= 1e-3 * each.norm() + floor, (name, error, each.norm())
    assert torch.equal(text, wanted_text)
    return ours
