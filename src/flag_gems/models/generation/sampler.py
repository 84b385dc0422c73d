"""Turns a step's logits into tokens, as transformers' logits processors and `multinomial` would."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from flag_gems.fused.sampling.tokens import sample_tokens
from flag_gems.models.generation.capture import GENERATOR

# In the order in which `generate` applies them, with the attribute that holds each one's value.
_WARPERS = {
    stock.TemperatureLogitsWarper: "temperature",
    stock.TopKLogitsWarper: "top_k",
    stock.TopPLogitsWarper: "top_p",
    stock.MinPLogitsWarper: "min_p",
}
_MIN_LENGTHS = (stock.MinLengthLogitsProcessor, stock.MinNewTokensLengthLogitsProcessor)
# These keep no state and call no user's code, so nobody can tell if they also ran on tokens that were taken back.
_PURE = (*_WARPERS, *_MIN_LENGTHS, stock.RepetitionPenaltyLogitsProcessor, stock.SuppressTokensLogitsProcessor)


def _is_plain(warper: Any) -> bool:
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1


def _min_length(processor: Any) -> int:
    if type(processor) is stock.MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens


class Sampler:
    """The warpers at the end of the list go into one op with the draw. The processors before them run as they are."""

    def __init__(self, processors: Any, config: Any) -> None:
        self.samples = bool(config.do_sample)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        is_list = type(processors) is stock.LogitsProcessorList
        rest = list(processors) if is_list else [processors]
        self.is_pure = all(type(each) in _PURE for each in rest)
        self._options: dict[str, Any] = {}
        for kind, name in reversed(_WARPERS.items()):
            if self.samples and rest and type(rest[-1]) is kind and _is_plain(rest[-1]):
                self._options[name] = getattr(rest.pop(), name)
        self._min_lengths = []
        while rest and type(rest[-1]) in _MIN_LENGTHS and self.logits is None:
            self._min_lengths.append(rest.pop())
        self._banned: dict[int, Tensor] = {}  # the vocabulary's EOS tokens, by processor
        self._processors = stock.LogitsProcessorList(rest) if is_list else processors
        self._runs_processors = bool(rest)

    def _hold_back_eos(self, scores: Tensor, length: int) -> Tensor:
        for index, processor in enumerate(self._min_lengths):
            if length < _min_length(processor):
                if index not in self._banned:
                    vocabulary = torch.arange(scores.shape[1], device=scores.device)
                    self._banned[index] = (vocabulary[:, None] == processor.eos_token_id.view(-1)).any(1)
                scores = scores.clone() if self._runs_processors else scores  # a processor may keep what it returned
                scores.masked_fill_(self._banned[index], -math.inf)
        return scores

    def __call__(self, sequences: Tensor, logits: Tensor) -> Tensor:
        """One token for each row. It may overwrite `logits`."""
        scores = logits
        if self._runs_processors or self.logits is not None:
            scores = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (scores,)
        if self._runs_processors:
            scores = self._processors(sequences if self.is_pure else sequences.clone(), scores)
        scores = self._hold_back_eos(scores, sequences.shape[1])
        # `multinomial` draws just this, and takes the largest probability / noise.
        noise = scores.new_empty(scores.shape, dtype=torch.float32) if self.samples else None
        if noise is not None:
            with GENERATOR:
                noise.exponential_()
        recorded = None if self.scores is None else scores.new_empty(scores.shape, dtype=torch.float32)
        tokens = sample_tokens(scores, noise, scores=recorded, **self._options)
        if recorded is not None:
            self.scores += (recorded,)
        return tokens
