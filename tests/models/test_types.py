"""transformers' causal language models agree with and without kernels: a sample, or with GEMS_TEST_TYPES=all each."""

import os
import random

import catalog
import pytest

import flag_gems

# A rotation with pairs apart and a grouped router, per-head norms, a packed MLP, and a layer norm with its residual.
ALWAYS = ["deepseek_v3", "cohere", "phi3", "gpt2"]
WANTED = os.environ.get("GEMS_TEST_TYPES", "").split()
TYPES = catalog.TYPES if WANTED == ["all"] else WANTED or ALWAYS + random.Random(0).sample(catalog.TYPES, 4)


@pytest.mark.parametrize("kind", dict.fromkeys(TYPES))
def test_loss_logits_gradients_and_text_agree(kind):
    try:
        model = catalog.make(kind)
        expected = catalog.outcome(model)
    except Exception as error:
        assert kind not in ALWAYS
        pytest.skip(f"it does not run at this size without kernels: {error!r:.100}")
    ours = catalog.compare(model, expected)
    if kind in ALWAYS:
        assert flag_gems.stats()["flag_gems::norm_backward"].triton
        assert [each for each in flag_gems.kernel_report(ours) if each.reason and each.module] == []
