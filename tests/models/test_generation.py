"""`generate` against transformers' own loop. A GPU replays the steps from graphs; a CPU runs them as they are."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from tiny import VOCABULARY, batch, make, make_multimodal, transformers

import flag_gems
from flag_gems.models import KernelType, apply_kernel, kernel_report, remove_kernels
from flag_gems.models.generation import decoder, store
from flag_gems.models.generation.cache import FixedCache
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


@pytest.mark.parametrize(
    "changes",
    [
        dict(family="llama"),
        dict(family="mistral", sliding_window=7),
        dict(family="qwen2"),
        dict(family="gemma2", _attn_implementation="eager"),
        dict(family="qwen3_moe", output_router_logits=False, experts_implementation="batched_mm"),
        dict(family="gpt2"),
        HYBRID,
        dict(family="mamba2", num_heads=4, n_groups=1, state_size=8, chunk_size=4),
    ],
    ids=lambda changes: changes["family"],
)
def test_tokens_scores_and_cache_while_the_cache_grows(changes):
    ours, stock = twins(**changes)
    assert_same(ours, stock, prompt(), max_new_tokens=17, **EVERYTHING)
    assert any(step.graph for step in kept_steps(ours)) == IS_CUDA
    assert_same(ours, stock, prompt(1, 5), max_new_tokens=6, **EVERYTHING)


def test_with_all_kernels():
    stock = make("gemma3_text").eval()
    assert_same(flag_gems.apply_kernels(copy.deepcopy(stock)), stock, prompt(), max_new_tokens=6, **EVERYTHING)


def test_steps_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(store, "KEPT_BYTES", 0)
    ours, stock = twins(family="qwen2", max_position_embeddings=128)
    assert_same(ours, stock, prompt(length=54), max_new_tokens=16, **EVERYTHING)
    assert not kept_steps(ours)


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0.7, top_k=9, top_p=0.8, repetition_penalty=1.3, max_new_tokens=3),
        dict(top_k=0, min_p=0.2, num_return_sequences=2, min_new_tokens=3, eos_token_id=list(range(2, 40))),
        dict(top_k=0, temperature=1.5, typical_p=0.5, no_repeat_ngram_size=1),
    ],
    ids=["warpers", "min_p", "others"],
)
def test_a_seed_gives_stocks_tokens(options):
    assert_same(*twins(), prompt(), do_sample=True, return_dict_in_generate=True, output_scores=True, **options)


@pytest.mark.parametrize("changes", [dict(family="qwen2"), HYBRID], ids=["ring", "recurrent"])
def test_the_step_after_eos_is_taken_back(changes):
    ours, stock = twins(**changes)
    eos = ending_at(stock, prompt(), 5)
    assert assert_same(ours, stock, prompt(), eos_token_id=eos, **EVERYTHING).sequences.shape[1] < 14


def test_tokens_drawn_before_the_host_knew_of_eos_are_taken_back(monkeypatch):
    class Late:
        """An event that has not happened until somebody waits for it or for a later one."""

        made = done = 0

        def record(self):
            self.number = Late.made = Late.made + 1

        def synchronize(self):
            Late.done = self.number

        def query(self):
            return self.number <= Late.done

    if not IS_CUDA:
        monkeypatch.setattr(torch.cpu, "Event", Late)
    ours, stock = twins(vocab_size=5000)
    options = dict(do_sample=True, top_k=0, max_new_tokens=16)
    for step in (9, 10):
        eos = ending_at(stock, prompt(), step, **options)
        assert assert_same(ours, stock, prompt(), eos_token_id=eos, **options).shape[1] == 7 + step


def test_a_users_code_sees_what_it_would_from_stock():
    def run(model):
        seen = []

        class Streamer:
            put, end = staticmethod(lambda tokens: seen.append(tokens.tolist())), staticmethod(lambda: seen.append(0))

        def process(input_ids, scores):
            seen.append((input_ids.tolist(), scores.dtype))
            return scores.roll(1, 1)

        def stop(input_ids, scores):
            seen.append((input_ids.tolist(), len(scores)))
            return torch.full((2,), input_ids.shape[1] == 17, device=input_ids.device)

        options = dict(logits_processor=[process], stopping_criteria=[stop], streamer=Streamer(), **EVERYTHING)
        return model.generate(**prompt(), max_new_tokens=30, **options).sequences.tolist(), seen

    ours, stock = twins()
    assert run(ours) == run(stock) and reason(ours) is None


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_cache_that_is_passed_in_serves_the_next_turn(family):
    def chat(model):
        cache, first, second = transformers.DynamicCache(config=model.config), prompt(), prompt(1, 4)
        answer = model.generate(**first, **{CACHE: cache}, max_new_tokens=6)
        model.generate(**prompt(2), max_new_tokens=6)  # must not write into that cache
        tokens = torch.cat([answer, second["input_ids"]], 1)
        mask = torch.cat([first["attention_mask"], torch.ones_like(answer[:, 6:]), second["attention_mask"]], 1)
        return model.generate(tokens, attention_mask=mask, **{CACHE: cache}, max_new_tokens=6), cache_contents(cache)

    ours, stock = twins(family=family)
    torch.testing.assert_close(chat(ours), chat(stock), atol=1e-4, rtol=1e-4)
    assert reason(ours) is None


def test_images_and_embeddings_as_the_prompt():
    ours, stock = twins(make_multimodal())
    tokens = torch.tensor([[1, *[VOCABULARY - 1] * 4, 5]], device=flag_gems.device)
    image = torch.randn(1, 3, 8, 8, device=flag_gems.device)
    inputs = dict(input_ids=tokens, pixel_values=image, token_type_ids=(tokens == VOCABULARY - 1).long())
    assert_same(ours, stock, inputs, **EVERYTHING)
    assert_same(*twins(), dict(inputs_embeds=torch.randn(2, 5, 32, device=flag_gems.device)), **EVERYTHING)


def test_multimodal_positions_go_on_from_each_prompts_own():
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3], mrope_interleaved=True)
    text = {**make("qwen3").config.to_diff_dict(), "rope_parameters": rope}
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, patch_size=2, temporal_patch_size=1)
    vision |= dict(out_hidden_size=32, num_position_embeddings=16, deepstack_visual_indexes=[])
    del text["model_type"]
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=60)
    ours, stock = twins(transformers.Qwen3VLForConditionalGeneration(config).to(flag_gems.device))
    for rows, columns in ((4, 4), (2, 8)):
        tokens = torch.tensor([[1, 60, 60, 60, 60, 5]], device=flag_gems.device)
        inputs = dict(input_ids=tokens, mm_token_type_ids=(tokens == 60).long(), pixel_values=torch.randn(16, 12))
        inputs["image_grid_thw"] = torch.tensor([[1, rows, columns]])
        assert_same(ours, stock, {name: each.to(flag_gems.device) for name, each in inputs.items()}, **EVERYTHING)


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


def test_a_logits_processor_that_steers_the_model():
    def steered(model):
        def steer(input_ids, scores):
            model.model.layers[0].self_attn.scaling = input_ids.shape[1] / 4
            return scores

        return model.generate(**prompt(), max_new_tokens=8, logits_processor=[steer], **EVERYTHING).logits

    ours, stock = twins()
    torch.testing.assert_close(steered(ours), steered(stock), atol=1e-4, rtol=1e-4)
    assert "changes the model" in reason(ours)


def test_stop_strings():
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.models.BPE({chr(48 + index): index for index in range(VOCABULARY)}, [])
    backend = tokenizers.Tokenizer(letters)
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ours, stock = twins()
    options = dict(do_sample=True, top_k=0, max_new_tokens=14)
    strings = tokenizer.batch_decode(seeded(stock, prompt(), **options)[0][:, 14:17])
    assert assert_same(ours, stock, prompt(), stop_strings=strings, tokenizer=tokenizer, **options).shape[1] == 17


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


def test_under_autocast():
    ours, stock = twins()
    with torch.autocast(flag_gems.device, torch.bfloat16):
        got, expected = (seeded(each, prompt(), max_new_tokens=6, **EVERYTHING)[0] for each in (ours, stock))
    assert reason(ours) is None
    torch.testing.assert_close(got.logits[1], expected.logits[1], atol=0.05, rtol=0)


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


def test_real_weights_give_stocks_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(flag_gems.device)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    chats = [[dict(role="user", content=each)] for each in ("What is the capital of France?", "Name a colour.")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected = model.generate(**inputs.to(model.device), max_new_tokens=9, do_sample=False)
    got = apply_kernel(model, GenerationKernel).generate(**inputs, max_new_tokens=9, do_sample=False)
    assert got.tolist() == expected.tolist() and "Paris" in tokenizer.decode(got[0]) and reason(model) is None
