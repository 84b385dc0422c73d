"""The tokens so far, which rows have stopped, and how the host learns of both without holding up the device."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import TextIteratorStreamer, TextStreamer
from transformers.generation import stopping_criteria as stock

from flag_gems.fused.sampling.append import append_tokens
from flag_gems.models.generation.capture import GENERATOR

_ROOM = 1024  # tokens by which the buffer grows


class _Report(NamedTuple):
    """A step's results on their way to the host."""

    length: int
    arrived: Any  # an event
    unfinished: Tensor
    tokens: Tensor | None
    rng_state: Any  # after the step's draw, if it samples


class Sequences:
    """`length` counts the tokens queued on the device. When `has_stopped` is true it is the final length."""

    def __init__(self, input_ids: Tensor, criteria: Any, pad: Tensor | None, streamer: Any, samples: bool) -> None:
        self._buffer, self.length = input_ids.long(), input_ids.shape[1]
        self._device, self._streamer, self._samples = input_ids.device, streamer, samples
        self._module = torch.get_device_module(self._device)
        is_list = type(criteria) is stock.StoppingCriteriaList
        limits = [each for each in criteria if is_list and type(each) is stock.MaxLengthCriteria]
        ends = [each for each in criteria if is_list and type(each) is stock.EosTokenCriteria]
        others = [each for each in criteria if each not in (*limits, *ends)]
        self.max_length = min((each.max_length for each in limits), default=1 << 62)
        self._limits = limits
        self._eos = torch.cat([each.eos_token_id.view(-1).to(self._buffer) for each in ends]) if ends else None
        self._others = stock.StoppingCriteriaList(others) if is_list else criteria
        are_pure = all(type(each) is stock.StopStringCriteria for each in others)
        self.is_pure = are_pure and streamer is None
        self.runs_only_stock_code = are_pure and type(streamer) in (type(None), TextStreamer, TextIteratorStreamer)
        self._is_watched = bool(ends or others) or streamer is not None
        pads = pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = pad.to(self._buffer).view(-1) if pad is not None and pads else None
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=self._device)
        self._reports: deque[_Report] = deque()

    @property
    def so_far(self) -> Tensor:
        return self._buffer[:, : self.length]

    def append(self, tokens: Tensor, scores: Any) -> Tensor:
        """Returns the new column, with padding in the rows that had stopped."""
        if self.length == self._buffer.shape[1]:
            self._buffer = torch.nn.functional.pad(self._buffer, (0, _ROOM - self.length % _ROOM))
        column = self._buffer[:, self.length]
        append_tokens(tokens, column, self._unfinished, self._eos, self._pad)
        self.length += 1
        if self._others:
            self._unfinished &= ~self._others(self.so_far if self.is_pure else self.so_far.clone(), scores)
        for limit in self._limits:
            if self.length - 1 == limit.max_position_embeddings:
                limit(self.so_far, scores)  # for its warning
        if self._is_watched:
            unfinished = self._unfinished.to("cpu", non_blocking=True, copy=True)
            new = None if self._streamer is None else column.to("cpu", non_blocking=True, copy=True)
            arrived = self._module.Event()
            arrived.record()
            self._reports.append(_Report(self.length, arrived, unfinished, new, self._rng_state()))
        return column

    def _generator(self) -> torch.Generator:
        is_cpu = self._device.type == "cpu"
        return torch.default_generator if is_cpu else self._module.default_generators[self._device.index]

    def _rng_state(self) -> Any:
        if not self._samples:
            return None
        with GENERATOR:
            return self._generator().get_state()

    def _take_back_draws(self, last: _Report, newest: _Report) -> None:
        """Unless another thread has drawn since: its numbers would then be handed out again."""
        with GENERATOR:
            if self._generator().get_state().tolist() == newest.rng_state.tolist():
                self._generator().set_state(last.rng_state)

    def has_stopped(self, lag: int | None = 0) -> bool:
        """Read the reports that have arrived. If more than `2 * lag` have not, wait until `lag` are left.

        With `lag=None` it never waits. Tokens queued after the last row stopped are taken back, with their draws.
        """
        reports = self._reports
        if lag is not None and len(reports) > 2 * lag:
            reports[-1 - lag].arrived.synchronize()
        while reports and reports[0].arrived.query():
            report = reports.popleft()
            if report.tokens is not None:
                self._streamer.put(report.tokens.clone())
            if not any(report.unfinished.tolist()):
                if reports and self._samples:
                    self._take_back_draws(report, reports[-1])
                self.length = report.length
                reports.clear()
                return True
        return False
