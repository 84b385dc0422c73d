"""transformers' causal language models agree with and without kernels: a sample, or with GEMS_TEST_TYPES=all each."""

import itertools
import os
import random

import catalog
import pytest

import flag_gems

# A rotation with pairs apart and a grouped router, per-head norms, a packed MLP, and a layer norm with its residual.
ALWAYS = ["deepseek_v3", "cohere", "phi3", "gpt2"]
WANTED = os.environ.get("GEMS_TEST_TYPES", "").split()


def stock(kind):
    """The tiny model and its outcome, or None if it does not run at that size."""
    try:
        model = catalog.make(kind)
        return model, catalog.outcome(model)
    except Exception:
        if kind in ALWAYS:
            raise
        return None


@pytest.mark.parametrize("kind", catalog.TYPES if WANTED == ["all"] else WANTED or ALWAYS)
def test_loss_logits_gradients_and_text_agree(kind):
    ours = catalog.compare(*(stock(kind) or pytest.skip("it does not run at this size without kernels")))
    if kind in ALWAYS:
        assert flag_gems.stats()["flag_gems::norm_backward"].triton
        assert [each for each in flag_gems.kernel_report(ours) if each.reason and each.module] == []


def test_a_seeded_sample():
    shuffled = random.Random(0).sample(catalog.TYPES, len(catalog.TYPES))
    assert len([catalog.compare(*each) for each in itertools.islice(filter(None, map(stock, shuffled)), 3)]) == 3


# What Liger-Kernel 0.8.7 fuses by default in each of its types. It counts gated experts as SwiGLU.
LIGER = {
    "RMSNORM SWIGLU ROPE LOSS": """
        exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text granite hunyuan_v1_dense llama llama4 llama4_text ministral
        mistral mllama mllama_text_model muse_glimmer olmo2 olmo3 paligemma phi3 qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5
        qwen3_5_text smollm3
    """,
    "RMSNORM SWIGLU MOE ROPE LOSS": "qwen3_5_moe qwen3_5_moe_text",
    "RMSNORM SWIGLU MOE LOSS": "deepseek_v2 deepseek_v3 glm4v_moe qwen3_next",
    "RMSNORM MOE ROPE LOSS": "hunyuan_v1_moe mixtral qwen3_moe qwen3_vl_moe",
    "RMSNORM SWIGLU LOSS": "gemma4 gemma4_text glm4 glm4v llava",
    "RMSNORM ROPE LOSS": "gpt_oss qwen3_vl",
    "RMSNORM LOSS": "deepseek_v4 internvl smolvlm",
    "SWIGLU LOSS": "nemotron",
    # These have no head, and so no loss.
    "RMSNORM SWIGLU ROPE": "pixtral qwen2_5_vl_text qwen2_vl_text",
    "RMSNORM MOE ROPE": "qwen3_vl_moe_text",
    "RMSNORM ROPE": "qwen3_vl_text",
}


@pytest.mark.parametrize(("kind", "wanted"), [(kind, row) for row, kinds in LIGER.items() for kind in kinds.split()])
def test_at_least_what_liger_fuses(kind, wanted):
    report = flag_gems.kernel_report(catalog.without_weights(kind))
    fitting = {each.kernel.name for each in report if each.reason in (None, f"the model is not on {flag_gems.device}")}
    assert fitting >= set(wanted.split())
