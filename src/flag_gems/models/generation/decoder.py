"""The model's side of one call of `generate`: the prompt, then fixed steps, or ordinary ones where those cannot run."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from flag_gems.models.decoding.twin import fused_twin
from flag_gems.models.generation import rope, store
from flag_gems.models.generation.attention import with_sdpa
from flag_gems.models.generation.cache import bytes_for, cached_length, layout_of, recurrent_states
from flag_gems.models.generation.errors import NotCapturable, require
from flag_gems.models.generation.fingerprint import fingerprint
from flag_gems.models.generation.guards import Snapshot
from flag_gems.models.generation.step import FixedStep, signature_of
from flag_gems.models.generation.trial import Trial
from flag_gems.models.generation.wrappers import without_wrappers

HEADROOM = 256  # tokens that a new cache has room for, at least
_WORTH_CAPTURING = 4  # steps
_MOST_FAILURES = 3  # before no more are risked. Another thread that synchronises can break a capture.
_LONG_PROMPT = 16384  # tokens in the batch


def capacity_for(cache: Any, length: int, final_length: int) -> int:
    """A power of two while the step is small enough to keep, so that other calls share it; then an eighth more."""
    rounded = max(HEADROOM, 1 << (min(length + HEADROOM, final_length) - 1).bit_length())
    if store.is_small(bytes_for(cache, rounded)):
        return rounded
    return -(-min(length + max(HEADROOM, length // 8), final_length) // 64) * 64


class Decoder:
    """`reason` says why the steps are ordinary ones, once they are."""

    def __init__(self, model: Any, modules: list[nn.Module], kept: store.Kept, kwargs: dict[str, Any]) -> None:
        self.model, self.modules, self.kept, self.kwargs = model, modules, kept, kwargs
        self.reason: str | None = None
        self.step: FixedStep | None = None
        self.steps_run = 0  # fixed ones
        self.cache: Any = None
        self.is_recurrent = False
        self.snapshot: Snapshot | None = None  # if a user's code runs between the steps
        self._step_is_unfinished = False

    def prefill(self, input_ids: Tensor, generation_config: Any) -> Tensor:
        """The logits that follow the prompt."""
        mask = self.kwargs.get("attention_mask")
        self._is_padded = mask is not None and not bool(mask.all())
        if input_ids.numel() > _LONG_PROMPT:
            self.kept.steps.clear()
        self._outputs = self.model._prefill(input_ids, generation_config, self.kwargs)
        self._outputs["logits"] = self._outputs.logits[:, -1:].clone()
        self._update_kwargs()
        return self._outputs.logits[:, -1]

    def _update_kwargs(self) -> None:
        self.kwargs = self.model._update_model_kwargs_for_generation(self._outputs, self.kwargs)

    def _prepare(self, sequences: Tensor) -> dict[str, Any]:
        return self.model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **self.kwargs)

    def ordinary_step(self, sequences: Tensor) -> Tensor:
        self._outputs = self.model(**self._prepare(sequences), return_dict=True)
        self._update_kwargs()
        return self._outputs.logits[:, -1]

    def begin(self, sequences: Tensor, steps: int) -> None:
        """Find out whether fixed steps can follow the first new token. At most `steps` will."""
        try:
            self._examine(sequences, steps)
        except NotCapturable as error:
            self.reason = str(error)

    def _examine(self, sequences: Tensor, steps: int) -> None:
        model, self.device = self.model, sequences.device
        self._inputs = self._prepare(sequences)
        self._signature = signature_of(self._inputs)
        self.cache, mask = self._inputs[self._signature.cache_name], self._inputs.get("attention_mask")
        self._layout = layout_of(self.cache, model, len(sequences), self._is_padded)
        self.is_recurrent = any(map(recurrent_states, self.cache.layers))
        length = cached_length(self.cache)
        if length is None:  # only recurrent layers, which have no use for a mask after the prompt
            self._inputs.pop("attention_mask", None)
        elif mask is not None:
            require(isinstance(mask, Tensor) and mask.shape[1:] == (length + 1,), "the model makes its own masks")
        self._first_length, self._steps = length or 0, steps
        self._most_steps = rope.steps_until_change(self.modules, self._inputs.get("position_ids"), self._first_length)
        found = fingerprint(self.modules, self.device.type)
        if found != self.kept.fingerprint:
            self.kept.fingerprint, self.kept.steps, self.kept.verdicts, self.kept.failures = found, {}, {}, 0
            self.kept.forms = {}
        if verdict := self.kept.verdicts.get(self._signature):
            raise NotCapturable(verdict)

    @functools.cached_property
    def _twin(self) -> nn.Module:
        model = without_wrappers(self.model, self.cache)
        return fused_twin(with_sdpa(rope.without_checks(model)), self.kept.forms, self.device)

    def fixed_step(self, tokens: Tensor) -> Tensor | None:
        """The logits after `tokens`, valid until the next step. None if ordinary steps must take over from here."""
        if self.steps_run >= self._most_steps:
            return self._hand_over("the positions reached the point where RoPE changes its frequencies")
        if self.snapshot and not self.snapshot.holds():
            return self._hand_over("a logits processor, stopping criterion or streamer changes the model")
        step = self.step
        if step and step.graph and self._first_length + self.steps_run < step.cache.capacity:
            step.inputs["input_ids"].copy_(tokens)
            step.graph.replay()
            self.steps_run += 1
            return step.logits
        del step
        try:
            # Tensors made in inference mode could not be written to by a later call outside it.
            with torch.inference_mode(False) if not self.is_recurrent else contextlib.nullcontext(), torch.no_grad():
                logits = self._build_and_run(tokens)
        except Exception as error:
            is_ours = isinstance(error, NotCapturable)
            if self._step_is_unfinished and self.is_recurrent and self.steps_run:
                raise
            reason = str(error) if is_ours else f"the step raised {type(error).__name__}: {error}".split("\n")[0]
            self.kept.failures += not isinstance(error, torch.OutOfMemoryError)
            if is_ours or self.kept.failures >= _MOST_FAILURES:
                self.kept.verdicts[self._signature] = reason
        else:
            self.steps_run += 1
            return logits
        self.kept.steps = {}
        return self._hand_over(reason)

    def _hand_over(self, reason: str) -> Tensor | None:
        self.reason = reason
        self._give_back(self.steps_run, shares_memory=True)
        for _ in range(self.steps_run):
            self._update_kwargs()
        return None

    def _build_and_run(self, tokens: Tensor) -> Tensor:
        length = self._first_length + self.steps_run
        if self.step is None or length >= self.step.cache.capacity:
            self._move_to_new_step(length)
        step, kept = self.step, self.kept
        assert step is not None
        step.inputs["input_ids"].copy_(tokens)
        is_worth_it = self._steps - self.steps_run >= _WORTH_CAPTURING
        is_tried = self._signature in kept.verdicts
        if not step.graph and step.has_run and is_tried and is_worth_it and self.device.type == "cuda":
            step.graph, step.logits = kept.pool(self.device, step.size).capture(lambda: step.run(self._twin))
        if step.graph:
            step.graph.replay()
            assert step.logits is not None
            return step.logits
        self._step_is_unfinished = True
        logits = self._try(step) if not is_tried and is_worth_it and not self.steps_run else step.run(self._twin)
        self._step_is_unfinished, step.has_run = False, True
        return logits

    def _try(self, step: FixedStep) -> Tensor:
        """Run the step, and check that all it does is launch kernels."""

        def addresses() -> list[int]:
            return [each.data_ptr() for layer in step.cache.layers for each in recurrent_states(layer)]

        modules = list(self._twin.modules())
        before, attributes = addresses(), fingerprint(modules, self.device.type)
        with Trial(self.device):
            logits = step.run(self._twin)
        require(addresses() == before, "the step replaces its recurrent state, and does not update it in place")
        is_unchanged = fingerprint(modules, self.device.type) == attributes
        require(is_unchanged, "the step changes the model's attributes")
        self.kept.verdicts[self._signature] = None
        return logits

    def _move_to_new_step(self, length: int) -> None:
        self._put_away(self.steps_run, gives_back=True)
        capacity = capacity_for(self.cache, length, self._first_length + self._steps)
        is_inference = torch.is_inference_mode_enabled()
        self._key = (self._signature, self._layout, capacity, is_inference)
        self.step = self.kept.steps.pop(self._key, None)
        if self.step is None:
            size = bytes_for(self.cache, capacity) + self._outputs.logits.nbytes
            self.kept.trim(size)
            self.step = FixedStep(self._signature, self._layout, capacity, self.device, size)
        self.step.start(self._inputs, length, self.steps_run)

    def _give_back(self, steps: int, shares_memory: bool) -> None:
        step, self.step = self.step, None
        if step is not None:
            length, with_states = self._first_length + steps, not self._step_is_unfinished
            step.cache.give_back(self.cache, length, shares_memory=shares_memory, with_states=with_states)

    def _put_away(self, steps: int, gives_back: bool) -> None:
        if self.step is not None:
            is_small = store.is_small(self.step.size)
            if is_small:
                self.kept.steps[self._key] = self.step
            if gives_back:
                self._give_back(steps, shares_memory=not is_small)
            self.step = None

    def finish(self, steps: int, cache_is_seen: bool) -> None:
        """Leave transformers' cache as it would be after `steps` steps. Any that ran ahead are taken back."""
        self._put_away(min(steps, self.steps_run), cache_is_seen)
