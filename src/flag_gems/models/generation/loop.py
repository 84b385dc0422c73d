"""Greedy and sampled decoding, in place of transformers' `_sample`.

The host queues a step before it knows whether the last token ended the answer, so the device never waits for it.
Where no user's code sees the tokens, it queues several. What ran too far is taken back.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from flag_gems.models.generation import store
from flag_gems.models.generation.decoder import Decoder
from flag_gems.models.generation.guards import Snapshot
from flag_gems.models.generation.sampler import Sampler
from flag_gems.models.generation.sequences import Sequences

_MAX_LAG = 4  # tokens
_CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


def _lag(generated: int) -> int:
    """Steps that run too far are wasted, so a short answer is allowed few."""
    return min(_MAX_LAG, (generated + 24) // 32)


def _decode(decoder: Decoder, sampler: Sampler, sequences: Sequences, logits: Tensor, cache_is_seen: bool) -> None:
    prompt_length = sequences.length
    may_lag = sampler.is_pure and sequences.is_pure and not cache_is_seen
    # A step beyond a table of learned positions would fail, even if nobody wanted its result.
    positions = getattr(decoder.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    while True:
        tokens = sequences.append(sampler(sequences.so_far, logits), sampler.scores)
        generated = sequences.length - prompt_length
        if sequences.length >= sequences.max_length:
            sequences.has_stopped()
            return
        if generated == 1 and not decoder.reason:
            decoder.begin(sequences.so_far, sequences.max_length - sequences.length)
        is_final = (decoder.is_recurrent and cache_is_seen) or sequences.length > (positions or sequences.length)
        if sequences.has_stopped(0 if is_final else None):
            return
        ahead = None if decoder.reason else decoder.fixed_step(tokens[:, None])
        if sequences.has_stopped(_lag(generated) if may_lag and ahead is not None else 0):
            return
        logits = decoder.ordinary_step(sequences.so_far) if ahead is None else ahead


def generate(
    model: Any,
    modules: list[nn.Module],
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    kwargs: dict[str, Any],
) -> Any:
    sampler = Sampler(processors, config)
    sequences = Sequences(input_ids, criteria, config._pad_token_tensor, streamer, sampler.samples)
    is_users = any(getattr(each, "_is_user_defined", False) for each in kwargs.values() if isinstance(each, Cache))
    cache_is_seen = is_users or bool(config.return_dict_in_generate)
    with contextlib.ExitStack() as stack:
        if input_ids.device.type != "cpu":
            stack.enter_context(torch.get_device_module(input_ids.device).device(input_ids.device))
        decoder = Decoder(model, modules, stack.enter_context(store.borrowed(model)), kwargs)
        logits = decoder.prefill(input_ids, config)
        if hasattr(model, "_optimize_model_for_decode"):
            stack.enter_context(model._optimize_model_for_decode())
        if not (sampler.is_pure and sequences.runs_only_stock_code):
            decoder.snapshot = Snapshot(modules)
            if is_users:
                decoder.reason = "a cache is passed in, and a processor, criterion or streamer could read it meanwhile"
        try:
            _decode(decoder, sampler, sequences, logits, cache_is_seen)
        finally:
            decoder.finish(sequences.length - input_ids.shape[1] - 1, cache_is_seen)
            store.reasons[model] = decoder.reason
    if streamer is not None:
        streamer.end()
    result = sequences.so_far.clone(memory_format=torch.contiguous_format)
    if not config.return_dict_in_generate:
        return result
    generated = sequences.length - input_ids.shape[1]
    return GenerateDecoderOnlyOutput(
        sequences=result,
        scores=sampler.scores and sampler.scores[:generated],
        logits=sampler.logits and sampler.logits[:generated],
        **{_CACHE_FIELD: next((each for each in decoder.kwargs.values() if isinstance(each, Cache)), None)},
    )


def unfit_cache(kwargs: dict[str, Any]) -> str | None:
    """Why transformers' own loop must run, as it knows how to compile for a static cache, or to offload."""
    for cache in kwargs.values():
        if isinstance(cache, Cache) and (type(cache) is not DynamicCache or cache.offloading):
            return f"the cache is {'offloaded' if type(cache) is DynamicCache else 'a ' + type(cache).__name__}"
    return None
