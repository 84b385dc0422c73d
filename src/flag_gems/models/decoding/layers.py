"""The `forward` of a twin's attention modules and decoder layers. With plain weights, a layer is five launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from flag_gems.fused.decoding.attention import LARGEST_GROUP, LARGEST_HEAD, decode_attention
from flag_gems.models.decoding.delta_net import DeltaNetForward
from flag_gems.models.decoding.forms import MASK, TABLES, AttentionForm, LayerForm, attention_form, layer_form
from flag_gems.models.decoding.probe import CONSTANTS, cache_name
from flag_gems.models.decoding.projections import (
    MLPForward,
    NormForward,
    add,
    forward_of,
    project,
    project_and_add,
)
from flag_gems.models.patching import is_ours
from flag_gems.models.recognition.tracing import isolated

Forms = dict[Any, Any]  # what each module was found to compute, or why nothing, by its name


@dataclass
class _Probed:
    module: nn.Module  # a twin that has its class's `forward`
    name: str
    forms: Forms

    def _form(self, find: Callable[..., Any], x: Any, kwargs: dict[str, Any]) -> Any:
        if not (is_ours(x) and x.ndim == 3 and x.shape[1] == 1 and cache_name(kwargs)):
            return None
        described = [(name, each if isinstance(each, CONSTANTS) else type(each)) for name, each in kwargs.items()]
        key = (self.name, x.dtype, min(len(x), 3), *described)
        if key not in self.forms:
            self.forms[key] = isolated(find, self.module, x, kwargs)
        return None if isinstance(self.forms[key], str) else self.forms[key]

    def _child(self, name: str | None) -> Any:
        return None if name is None else getattr(self.module, name)


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    others = dict(kwargs)
    inputs = [*args, *([others.pop("hidden_states")] if "hidden_states" in others else [])]
    return inputs[0] if len(inputs) == 1 else None, others


class AttentionForward(_Probed):
    def _head_norms(self, form: AttentionForm, parts: list[Tensor]) -> tuple[Any, ...]:
        """Applies the norms that the attention kernel cannot to `parts`, and returns its arguments for the others."""
        norms: list[Any] = [each and self._child(each.name) for each in form.norms]
        q, k = (forward_of(norm, NormForward, part) for norm, part in zip(norms[:2], parts))
        folds = q and k and (q.eps, q.offset) == (k.eps, k.offset)
        folds = folds and all(each and each.shape[-1] == parts[0].shape[-1] for each in form.norms[:2])
        for i, (norm, described) in enumerate(zip(norms, form.norms)):
            if described and not (folds and i < 2):
                parts[i] = norm(parts[i].reshape(-1, *described.shape)).reshape(parts[i].shape)
        return (q.weight, k.weight, q.eps, q.offset) if folds else (None, None, 0.0, 0.0)

    def run(self, x: Any, kwargs: dict[str, Any], before: Any = None, residual: Tensor | None = None) -> Tensor | None:
        """residual + attention(before(x)), or None if the module's own code must run."""
        form: AttentionForm | None = self._form(attention_form, x, kwargs)
        cache = form and kwargs[cache_name(kwargs)].gems_layer(form.layer, kwargs.get(MASK))
        if not (form and cache) or cache.keys.dtype is not x.dtype:
            return None
        batch, size = len(x), cache.keys.shape[3]
        if size > LARGEST_HEAD or form.heads[0] > LARGEST_GROUP * form.heads[1]:
            return None
        results = project(x, before, [self._child(each) for each in form.projections])
        if len(results) == 1:
            results = results[0].split([each * size for each in form.heads], -1)
        parts = [each.reshape(batch, -1, size) for each in results]
        if form.is_gated:
            parts[0], gate = parts[0].unflatten(1, (-1, 2)).unbind(2)
        norms = self._head_norms(form, parts)
        rope: tuple[Any, ...] = (None, None, 0, False)
        if form.rope:
            tables = [each[:, 0, : form.rope.entries] for each in kwargs[TABLES]]
            rope = (*tables, form.rope.width, form.rope.interleaved)
        attended = decode_attention(*parts, *cache, form.scale, form.softcap, self._child(form.sinks), *rope, *norms)
        attended = attended * gate.sigmoid() if form.is_gated else attended
        return project_and_add(residual, attended.view(batch, 1, -1), self._child(form.output))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.run(*_input_of(args, kwargs))
        return self.module.forward(*args, **kwargs) if result is None else (result, None)


class LayerForward(_Probed):
    def _attend(self, x: Tensor, given: dict[str, Any], form: LayerForm) -> Tensor:
        before, attention, after = map(self._child, form.attention)
        kwargs = {**{name: given[own] for name, own in form.passed.items()}, **form.constants}
        forward = forward_of(attention, AttentionForward) or forward_of(attention, DeltaNetForward)
        result = forward and forward.run(x, kwargs, before, x if after is None else None)
        if result is None:
            normed = x if before is None else before(x)
            result = attention(hidden_states=normed, **kwargs) if form.by_name else attention(normed, **kwargs)
            result = result if isinstance(result, Tensor) else result[0]
        elif after is None:
            return result
        return add(x, result, after)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, others = _input_of(args, kwargs)
        form = self._form(layer_form, x, others)
        if form is None:
            return self.module.forward(*args, **kwargs)
        x = self._attend(x, others, form)
        before, mlp, after = map(self._child, form.mlp)
        if forward := forward_of(mlp, MLPForward):
            return forward.run(x, before, x) if after is None else add(x, forward.run(x, before), after)
        return add(x, mlp(x if before is None else before(x)), after)
