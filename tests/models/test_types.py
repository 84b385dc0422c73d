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
