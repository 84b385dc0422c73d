"""`generate` against transformers' own loop. A GPU replays the steps from graphs; a CPU runs them as they are."""

import copy

import pytest
import torch
from generating import (
    CACHE,
    EVERYTHING,
    HYBRID,
    IS_CUDA,
    assert_same,
    cache_contents,
    ending_at,
    kept_steps,
    prompt,
    reason,
    seeded,
    small_buckets,  # noqa: F401
    twins,
    unfused_on_a_cpu,  # noqa: F401
)
from tiny import VOCABULARY, make, make_multimodal, transformers

import flag_gems
from flag_gems.models import apply_kernel
from flag_gems.models.generation import store
from flag_gems.models.generation.kernel import GenerationKernel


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
        dict(family="falcon_mamba", state_size=8),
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


def test_sdpa_stands_in_for_flash_attention(monkeypatch):
    def flash(module, q, k, v, padding, scaling, **kwargs):
        assert padding.ndim == 2
        causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
        mask = (causal & padding[:, None, None].bool()) | ~(causal & padding[:, None, None].bool()).any(
            -1, keepdim=True
        )
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
        return attended.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", flash)
    ours, stock = twins()
    ours.config._attn_implementation = stock.config._attn_implementation = "flash_attention_2"
    assert_same(ours, stock, prompt(), **EVERYTHING)
    assert ours.config._attn_implementation == "flash_attention_2"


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


def test_under_autocast():
    ours, stock = twins()
    with torch.autocast(flag_gems.device, torch.bfloat16):
        got, expected = (seeded(each, prompt(), max_new_tokens=6, **EVERYTHING)[0] for each in (ours, stock))
    assert reason(ours) is None
    torch.testing.assert_close(got.logits[1], expected.logits[1], atol=0.05, rtol=0)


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
