"""After `apply_kernels`, packed, padded and sliding-window batches give stock's results without a square mask."""

import copy
import pickle

import pytest
import torch
from tiny import VOCABULARY, assert_agree, gradients, make, transformers

import flag_gems
from flag_gems.models.attention.deferred import Deferred
from flag_gems.models.attention.kernel import FlashAttentionKernel
from flag_gems.models.attention.masks import Mask

TOKENS = 24
GPT_OSS = dict(sliding_window=5, num_local_experts=2, num_experts_per_tok=1, experts_implementation="eager")
SMALL = dict(num_attention_heads=2, num_key_value_heads=1)


def pair(family, dtype=torch.float32, implementation=None, **changes):
    stock = make(family, dtype, use_cache=False, **{**SMALL, **changes})
    if implementation:
        stock.set_attn_implementation(implementation)
    return flag_gems.apply_kernel(copy.deepcopy(stock), FlashAttentionKernel), stock


def batch(layout):
    tokens = torch.randint(2, VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    position, more = torch.arange(TOKENS), {}
    if layout == "packed":
        more["position_ids"] = torch.stack([position % 9, position % 20])
    elif layout != "dense":
        kept = {"right": position < 17, "left": position >= 6, "holes": position % 7 != 3}[layout]
        more["attention_mask"] = torch.stack([kept, position >= 0]).long()
    labels = tokens.masked_fill(position <= 6, -100)
    return {name: each.to(flag_gems.device) for name, each in dict(more, input_ids=tokens, labels=labels).items()}


@pytest.fixture
def built(monkeypatch):
    """The deferred tensors that were computed."""
    seen, value = [], Deferred.value
    monkeypatch.setattr(Deferred, "value", lambda self: seen.append(self) or value(self))
    return seen


def runs(key="flag_gems::_attention"):
    return flag_gems.stats()[key].triton if key in flag_gems.stats() else 0


@pytest.mark.parametrize(
    "family, changes, layout",
    [
        ("llama", dict(num_hidden_layers=1), "packed"),
        *(("mistral", dict(num_hidden_layers=1), each) for each in ("dense", "packed", "right", "left", "holes")),
        ("gpt_oss", GPT_OSS, "packed"),
        ("gpt_oss", GPT_OSS, "left"),
        ("gemma2", dict(implementation="eager"), "packed"),
        ("llama", dict(implementation="eager", num_hidden_layers=1), "right"),
    ],
)
def test_training_matches_stock_and_builds_no_mask(family, changes, layout, built):
    ours, stock = pair(family, **changes)
    inputs, masks = batch(layout), []
    ours.model.layers[0].register_forward_pre_hook(lambda _, __, given: masks.extend(given.values()), with_kwargs=True)
    assert_agree(gradients(ours, **inputs), gradients(stock, **inputs), 1e-4)
    assert runs() == runs("flag_gems::_attention_backward") == ours.config.num_hidden_layers
    assert any(isinstance(each, Mask) for each in masks) and not built


@pytest.mark.parametrize("layout", ["dense", "right"])
def test_an_encoder_keeps_its_values_at_padded_positions_too(layout, built):
    sizes = dict(vocab_size=VOCABULARY, hidden_size=32, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    stock = transformers.BertModel(transformers.BertConfig(**sizes)).to(flag_gems.device, torch.float16).eval()
    ours = flag_gems.apply_kernel(copy.deepcopy(stock), FlashAttentionKernel)
    inputs = {name: each for name, each in batch(layout).items() if name != "labels"}
    assert_agree(dict(ours(**inputs)), dict(stock(**inputs)), 2e-3)
    assert runs() == 1 and not built


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_prompt_may_come_in_pieces(cache):
    ours, stock = pair("mistral", num_hidden_layers=1, sliding_window=30)
    tokens, kept = (batch("left")[name].repeat(1, 2) for name in ("input_ids", "attention_mask"))
    kept[:, TOKENS:] = 1
    results = []
    for model in (ours, stock):
        if cache == "static":
            past = transformers.StaticCache(model.config, 64)
        else:
            past = transformers.DynamicCache(config=model.config)
        pieces = [(0, 20), (20, 47), (47, 48)]
        outs = [model(tokens[:, a:b], kept[:, :b], None, past, use_cache=True).logits for a, b in pieces]
        results.append(dict(logits=torch.cat(outs, 1)[:, 6:]))
    assert_agree(*results, 1e-4)
    assert runs() >= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, built):
    ours, stock = pair("llama", num_hidden_layers=1)
    ours.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    assert_agree(gradients(ours, **batch("packed")), gradients(stock, **batch("packed")), 1e-4)
    assert runs() == 2 and not built


def test_checkpointing_with_a_later_reader_of_the_mask():
    ours, stock = pair("mistral")
    ours.gradient_checkpointing_enable(dict(use_reentrant=False))
    read = []
    ours.model.layers[1].register_forward_pre_hook(
        lambda _, __, given: read.append(given["attention_mask"].sum()), with_kwargs=True
    )
    assert_agree(gradients(ours, **batch("right")), gradients(stock, **batch("right")), 1e-4)


def test_eager_still_gives_its_weights_and_averages_padding():
    ours, stock = pair("llama", implementation="eager", num_hidden_layers=1)
    weights = [model(**batch("left"), output_attentions=True).attentions[0] for model in (ours, stock)]
    assert torch.equal(*weights) and not runs()
    assert_agree(*(dict(logits=model(**batch("left")).logits) for model in (ours, stock)))
    assert runs() == 1

    hidden, angles = torch.randn(1, 3, 32, device=flag_gems.device), torch.randn(2, 1, 3, 16, device=flag_gems.device)
    returned = [model.model.layers[0].self_attn(hidden, tuple(angles), None)[1] for model in (ours, stock)]
    assert torch.equal(*returned) and runs() == 2


def test_a_hook_gets_the_gradient_of_eagers_weights():
    ours, seen = pair("llama", implementation="eager", num_hidden_layers=1)[0], []
    ours.model.layers[0].self_attn.register_forward_hook(lambda _, __, result: seen.append(result[1]))
    loss = ours(**batch("packed")).loss
    assert torch.autograd.grad(loss, seen)[0].any()


@torch.no_grad()
def test_an_eager_function_with_other_maths_stays(monkeypatch):
    home = transformers.models.llama.modeling_llama
    plain = home.eager_attention_forward

    def clipped(module, q, *args, **kwargs):
        return plain(module, q.clamp(-50, 50), *args, **kwargs)

    monkeypatch.setattr(home, "eager_attention_forward", clipped)
    ours, stock = pair("llama", implementation="eager", num_hidden_layers=1)
    assert torch.equal(ours(**batch("packed")).logits, stock(**batch("packed")).logits) and not runs()


@torch.no_grad()
def test_code_that_changes_the_mask_gets_stocks_tensor():
    def hide_a_key(_, args, kwargs):
        kwargs["attention_mask"][..., 3] = False

    ours, stock = pair("llama", num_hidden_layers=1)
    for model in (ours, stock):
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_agree(*(dict(logits=model(**batch("packed")).logits) for model in (ours, stock)))


@torch.no_grad()
def test_a_replaced_sdpa_is_called(monkeypatch):
    (ours, _), calls, sdpa = pair("llama", num_hidden_layers=1), [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *x, **more: calls.append(x) or sdpa(*x, **more)
    )
    ours(**batch("packed"))
    assert len(calls) == 1 and not runs()


def test_dropout_keeps_stocks_numbers_under_the_default_policy():
    ours, stock = pair("llama", num_hidden_layers=1, attention_dropout=0.5)
    losses = [torch.manual_seed(0) and model(**batch("packed")).loss for model in (ours, stock)]
    assert torch.equal(*losses) and not runs()
    with flag_gems.use_gems(include=["neg"], policy="triton"):
        assert ours(**batch("packed")).loss.isfinite() and runs() == 1


@pytest.mark.parametrize("whole", [False, True])
@torch.no_grad()
def test_compiled_and_pickled_models(whole):
    ours, stock = pair("llama", num_hidden_layers=1)
    ours = pickle.loads(pickle.dumps(ours))
    (ours if whole else ours.model.layers[0]).compile(backend="eager")
    assert_agree(*(dict(logits=model(**batch("packed")).logits) for model in (ours, stock)))
    assert stock.config._attn_implementation == ours.config._attn_implementation == "sdpa"
