"""Tiny models and a tokenizer for the trainers, none of them downloaded."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL's trainers report their use to the Hub."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)


@pytest.fixture
def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


@pytest.fixture
def saved(tmp_path, tokenizer):
    """Saves a model with its tokenizer, and returns the folder."""

    def save(family="qwen3", seed=0, **changes):
        torch.manual_seed(seed)
        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
        sizes.update(num_key_value_heads=1, vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None)
        config = transformers.AutoConfig.for_model(family, **{**sizes, "initializer_range": 0.3, **changes})
        folder = tmp_path / f"{family}-{seed}"
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save
