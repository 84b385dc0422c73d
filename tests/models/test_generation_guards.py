"""No captured step goes stale or outlives its use, and what cannot be captured takes the ordinary path."""

import gc
import threading
import weakref

import pytest
import torch
from generating import (
    CACHE,
    EVERYTHING,
    HYBRID,
    IS_CUDA,
    assert_same,
    kept_steps,
    prompt,
    reason,
    small_buckets,  # noqa: F401
    twins,
    unfused_on_a_cpu,  # noqa: F401
)
from tiny import batch, make, transformers

import flag_gems
from flag_gems.models import apply_kernel, remove_kernels
from flag_gems.models.generation import store
from flag_gems.models.generation.cache import FixedCache
from flag_gems.models.generation.kernel import GenerationKernel


def _replace_weight(model):
    layer = model.model.layers[0].mlp.down_proj
    layer.weight = torch.nn.Parameter(layer.weight.flip(0))


def _train(model):
    model.train()(**batch()).loss.backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1).step()


def test_no_change_to_the_model_meets_a_stale_step():
    ours, stock = twins()
    for change, is_kept in [
        (lambda model: None, False),
        (lambda model: model.model.norm.weight.data.neg_(), True),
        (lambda model: None, True),
        (_replace_weight, False),
        (lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0), False),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), False),
        (_train, None),
        (lambda model: model.to(torch.float64), False),
    ]:
        before = kept_steps(ours) if ours in store._kept else []
        change(ours), change(stock)
        assert_same(ours, stock, prompt(length=3), max_new_tokens=6, **EVERYTHING)
        assert is_kept is None or (kept_steps(ours) == before) == is_kept


def test_adapters_are_switched():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(make(), config)
    model.add_adapter("other", config)
    ours, stock = twins(model)
    options = dict(max_new_tokens=6, **EVERYTHING)
    assert_same(ours, stock, prompt(length=3), **options)
    ours.set_adapter("other"), stock.set_adapter("other")
    assert_same(ours, stock, prompt(length=3), **options)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_same(ours, stock, prompt(length=3), **options)


@pytest.mark.parametrize("changes", [{}, HYBRID], ids=["dense", "recurrent"])
def test_inference_mode_comes_and_goes(changes):
    ours, stock = twins(**changes)
    for mode in (True, False):
        with torch.inference_mode(mode):
            assert_same(ours, stock, prompt(length=3), max_new_tokens=6)


def test_two_threads():
    ours, stock = twins()
    results = {}

    def run(seed):
        results[seed] = ours.generate(**prompt(seed), max_new_tokens=8).tolist()

    threads = [threading.Thread(target=run, args=(seed,)) for seed in range(2)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert results == {seed: stock.generate(**prompt(seed), max_new_tokens=8).tolist() for seed in range(2)}


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("because", "changes", "options"),
    [
        ("beam search", {}, dict(num_beams=2)),
        ("use_cache", {}, dict(use_cache=False)),
        ("StaticCache", {}, dict(cache_implementation="static", disable_compile=True)),
        ("waits for the host", dict(family="mixtral", output_router_logits=False, experts_implementation="eager"), {}),
    ],
)
def test_what_cannot_be_captured_is_reported(because, changes, options):
    assert_same(*twins(**changes), prompt(), because, max_new_tokens=6, **options)


_LONG_ROPE = dict(rope_type="longrope", short_factor=[1.0] * 8, long_factor=[4.0] * 8, factor=4.0, rope_theta=1e4)


@pytest.mark.parametrize(
    "changes",
    [
        dict(rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4), max_position_embeddings=13),
        dict(rope_parameters={**_LONG_ROPE, "original_max_position_embeddings": 13}),
    ],
    ids=["dynamic", "long"],
)
def test_steps_are_fixed_until_rope_changes_its_frequencies(changes):
    ours, stock = twins(**changes)
    assert_same(ours, stock, prompt(), max_new_tokens=8, **EVERYTHING)
    assert_same(ours, stock, prompt(), "RoPE changes", max_new_tokens=11, **EVERYTHING)
    because = "RoPE changes" if "max_position_embeddings" in changes else None
    assert_same(ours, stock, prompt(length=15), because, max_new_tokens=6, **EVERYTHING)


def _scale_attention(model):
    model.model.layers[0].self_attn.scaling = 3.0


def _hook_the_norm(model):
    model.model.norm.register_forward_hook(lambda module, args, result: -result)


@pytest.mark.parametrize("change", [_scale_attention, _hook_the_norm, _replace_weight])
def test_a_logits_processor_that_steers_the_model(change):
    def steered(model):
        def steer(input_ids, scores):
            if input_ids.shape[1] == 11:
                change(model)
            return scores

        return model.generate(**prompt(), max_new_tokens=8, logits_processor=[steer], **EVERYTHING).logits

    ours, stock = twins()
    torch.testing.assert_close(steered(ours), steered(stock), atol=1e-4, rtol=1e-4)
    assert "changes the model" in reason(ours)


@pytest.mark.interpreter
def test_sampling_from_nan_is_an_error():
    ours, _ = twins()
    ours.model.norm.weight.data[0] = torch.nan
    with pytest.raises(Exception, match="probability tensor contains"):
        ours.generate(**prompt(), max_new_tokens=2, do_sample=True, top_k=0)


def test_steps_that_do_more_than_launch_kernels_stay_ordinary():
    ours, stock = twins()
    calls = []
    hook = ours.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert_same(ours, stock, prompt(), "hooks")
    assert len(calls) == 8
    hook.remove()
    ours.model.layers[0].mlp.act_fn = Counting()
    ours.generate(**prompt(), max_new_tokens=6)
    assert "changes the model's attributes" in reason(ours)
    ours, stock = twins(attention_dropout=0.5, _attn_implementation="eager")
    assert_same(ours.train(), stock.train(), prompt(), "random numbers", max_new_tokens=6)


def test_running_out_of_memory_hands_over_to_ordinary_steps(monkeypatch):
    add_layer = FixedCache._add_layer

    def add_or_fail(cache, layer):
        if cache.capacity > 16 and cache.layers:
            raise torch.OutOfMemoryError("no room")
        add_layer(cache, layer)

    monkeypatch.setattr(FixedCache, "_add_layer", add_or_fail)
    assert_same(*twins(family="qwen2"), prompt(), "OutOfMemoryError", max_new_tokens=15, **EVERYTHING)


def test_little_is_reserved_and_nothing_outlives_the_kernels_or_the_model():
    ours, stock = twins()
    stop = lambda tokens, _: torch.full((2,), tokens.shape[1] == 10, device=tokens.device)  # noqa: E731
    assert_same(ours, stock, prompt(), stopping_criteria=[stop], max_new_tokens=10**9)
    (step,) = map(weakref.ref, kept_steps(ours))
    assert step().cache.capacity == 16
    remove_kernels(ours)
    assert step() is None
    apply_kernel(ours, GenerationKernel).generate(**prompt(), max_new_tokens=6)
    (step,) = map(weakref.ref, kept_steps(ours))
    del ours
    gc.collect()
    assert step() is None


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_calls_or_models(monkeypatch):
    def allocated():
        ours, _ = twins()
        for size in (store.KEPT_BYTES, 0):
            with monkeypatch.context() as patches:
                patches.setattr(store, "KEPT_BYTES", size)
                ours.generate(**prompt(length=3), max_new_tokens=6)
        remove_kernels(ours)
        del ours, _
        gc.collect()
        return torch.cuda.memory_allocated()

    assert allocated() >= allocated()


@pytest.mark.gpu
def test_a_capture_that_fails_leaves_the_device_usable():
    class Waiting(torch.nn.Module):
        def forward(self, x):
            torch.cuda.current_stream().synchronize()
            return x

    ours, stock = twins()
    ours.model.layers[0].mlp.act_fn = stock.model.layers[0].mlp.act_fn = Waiting()
    assert_same(ours, stock, prompt(), "the step raised", do_sample=True, top_k=0)
    torch.empty(1 << 28, dtype=torch.uint8, device=flag_gems.device)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert reserved - torch.cuda.memory_reserved() >= 1 << 28
    assert_same(*twins(), prompt(), do_sample=True, top_k=0)


def test_code_that_is_replaced_between_calls(monkeypatch):
    (ours, stock), home = twins(), transformers.models.llama.modeling_llama
    flag_gems.apply_kernels(ours, exclude=set(flag_gems.KernelType) - {flag_gems.KernelType.SWIGLU})
    for owner, name, function in [
        (home, "__doc__", None),
        (home, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (home.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x))),
    ]:
        before = kept_steps(ours) if ours in store._kept else []
        monkeypatch.setattr(owner, name, function)
        assert_same(ours, stock, prompt(length=3), max_new_tokens=6 if IS_CUDA else 2, **EVERYTHING)
        assert kept_steps(ours) != before


def test_other_code_never_gets_the_fixed_cache():
    class Windowed(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, attention_mask, **kwargs):
            return super().forward(*args, attention_mask=attention_mask.roll(1, -1), **kwargs)

    class Stretched(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, position_ids, **kwargs):
            return super().prepare_inputs_for_generation(*args, position_ids=position_ids * 2, **kwargs)

    model = make()
    model.model.layers[0].self_attn.__class__ = Windowed
    assert_same(*twins(model), prompt(), "Windowed.forward", max_new_tokens=4, **EVERYTHING)
    model = make()
    model.__class__ = Stretched
    assert_same(*twins(model), prompt(), "prepare_inputs_for_generation", max_new_tokens=4, **EVERYTHING)


def test_a_users_code_finds_the_cache_that_was_passed_in_up_to_date():
    (ours, _), cache, lengths = twins(), transformers.DynamicCache(), []
    look = lambda tokens, scores: lengths.append(cache.get_seq_length()) or scores  # noqa: E731
    ours.generate(**prompt(), **{CACHE: cache}, max_new_tokens=4, logits_processor=[look])
    assert lengths == [6, 7, 8, 9] and "a cache is passed in" in reason(ours)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_module_takes_the_ordinary_path():
    ours, stock = twins()
    mlp = ours.model.layers[0].mlp
    mlp.up_proj = torch.jit.script(mlp.up_proj)
    assert_same(ours, stock, prompt(), because="scripted", max_new_tokens=2)
