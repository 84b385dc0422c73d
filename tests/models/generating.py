"""Runs `generate` with our loop and with transformers' own, and compares the two."""

import copy

import pytest
import torch
from tiny import batch, make, transformers

import flag_gems
from flag_gems.models import KernelType, apply_kernel, kernel_report
from flag_gems.models.generation import decoder, store
from flag_gems.models.generation.kernel import GenerationKernel

IS_CUDA = flag_gems.device == "cuda"
CACHE = "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
_LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
HYBRID = dict(family="qwen3_5_text", layer_types=["linear_attention", "full_attention"], **_LINEAR)
EVERYTHING = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a few tokens outgrow a cache."""
    monkeypatch.setattr(decoder, "HEADROOM", 4)


@pytest.fixture(autouse=True)
def unfused_on_a_cpu(monkeypatch):
    """These tests are about the loop. test_decoding.py interprets the fused steps."""
    if not IS_CUDA:
        monkeypatch.setattr(decoder, "fused_twin", lambda model, *others: model)


def twins(model=None, **changes):
    """A model with only this kernel, and one with none."""
    stock = (model or make(**changes)).eval()
    return apply_kernel(copy.deepcopy(stock), GenerationKernel), stock


def prompt(seed=0, length=6, is_padded=True):
    inputs = batch(seed, length)
    return {name: inputs[name][: 2 if is_padded else 1] for name in ("input_ids", "attention_mask")}


def reason(model):
    return next(each.reason for each in kernel_report(model) if each.kernel is KernelType.GENERATION)


def kept_steps(model):
    return list(store._kept[model].steps.values())


def seeded(model, inputs, **options):
    torch.manual_seed(1)
    result = model.generate(**inputs, **{"max_new_tokens": 8, **options})
    return result, torch.rand(3, device=flag_gems.device)


def cache_contents(cache):
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    states = [getattr(layer, name, {}) for layer in cache.layers for name in ("conv_states", "recurrent_states")]
    lengths = [getattr(layer, "cumulative_length", 0) for layer in cache.layers]
    return [each for each in (*tensors, *[state.get(0) for state in states], *lengths) if each is not None]


def assert_same(ours, stock, inputs, because=None, **options):
    """Tokens, the generator's state afterwards, and whatever else is returned."""
    (got, got_draw), (expected, expected_draw) = seeded(ours, inputs, **options), seeded(stock, inputs, **options)
    assert reason(ours) is None if because is None else because in str(reason(ours)), reason(ours)
    assert torch.equal(got_draw, expected_draw)
    if isinstance(expected, torch.Tensor):
        assert got.tolist() == expected.tolist() and got.stride() == expected.stride()
        return got
    assert got.keys() == expected.keys() and got.sequences.tolist() == expected.sequences.tolist()
    assert [type(each) for each in got[CACHE].layers] == [type(each) for each in expected[CACHE].layers]
    for name in {"scores", "logits"} & got.keys():
        torch.testing.assert_close(got[name], expected[name], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(cache_contents(got[CACHE]), cache_contents(expected[CACHE]), atol=1e-4, rtol=1e-4)
    return got


def ending_at(stock, inputs, step, **options):
    """EOS tokens that stop every row at `step` or before."""
    return seeded(stock, inputs, **options)[0][:, inputs["input_ids"].shape[1] + step].tolist()
