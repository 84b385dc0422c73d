"""Proves that an attention module or a decoder layer computes what a fused step does, and names its children."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.decoding.reference import rotate
from flag_gems.models.attention.eager import is_plain
from flag_gems.models.decoding.probe import CONSTANTS, Call, Probe, cache_name, expect, same
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import globals_used, is_ours
from flag_gems.models.recognition.sizes import Unrecognised

TABLES, MASK = "position_embeddings", "attention_mask"
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_NOT_ATTENTION = "it is not projections, norms and RoPE, then attention and one projection"
_NOT_LAYER = "it is not attention and then an MLP, each added to the residual"


class Rope(NamedTuple):
    width: int  # the leading dims of a head that turn
    entries: int  # the leading columns of cos and sin that count
    interleaved: bool


class HeadNorm(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its input, without the batch


class AttentionForm(NamedTuple):
    projections: tuple[str, ...]  # of q, k and v, or one that holds them in that order
    norms: tuple[HeadNorm | None, ...]  # for each of the three
    rope: Rope | None
    heads: tuple[int, ...]  # of q, k and v
    scale: float
    softcap: float  # 0 for none
    sinks: str | None  # the name of the module's parameter
    layer: int  # its index in the cache
    output: str
    is_gated: bool  # each head of q's projection has a second half, whose sigmoid multiplies that head's result


class Branch(NamedTuple):
    """x + after(module(before(x)))"""

    before: str | None
    module: str
    after: str | None


class LayerForm(NamedTuple):
    attention: Branch
    mlp: Branch
    passed: dict[str, str]  # for each of the layer's arguments that attention gets, the layer's name for it
    constants: dict[str, Any]  # its other arguments
    by_name: bool  # it gets its input as `hidden_states`


class _Sealed(Mapping[Any, Any]):
    """Stands for a dict among the arguments, such as the keys that other layers share. It can only be handed on."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise Unrecognised("it uses state that the layers share")

    __getitem__ = __iter__ = __len__ = _refuse


def _opaque(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The cache answers nothing, and the tensors are never `given`, so the code can only hand them on."""
    sealed = {name: _Sealed() for name, each in kwargs.items() if isinstance(each, Mapping)}
    return {**kwargs, **sealed, cache_name(kwargs): SimpleNamespace(gems_layer=None)}


def _sources(calls: list[Call], sizes: list[int]) -> Iterator[tuple[tuple[str, ...], list[Tensor]]]:
    if len(calls) == 1 and calls[0].result.shape[-1] == sum(sizes):
        yield (calls[0].name,), list(calls[0].result.split(sizes, -1))
    for order in itertools.permutations(calls) if len(calls) == 3 else ():
        if [each.result.shape[-1] for each in order] == sizes:
            yield tuple(each.name for each in order), [each.result for each in order]


def _ropes(size: int, tables: list[Tensor]) -> Iterator[Rope | None]:
    columns = tables[0].shape[-1] if tables else 0
    for width, entries in ((columns, columns), (2 * columns, columns), (columns, columns // 2)):
        if 0 < width <= size and not width % 2:
            yield from (Rope(width, entries, False), Rope(width, entries, True))
    yield None


def _turned(x: Tensor, like: Tensor, rope: Rope | None, tables: list[Tensor]) -> Tensor:
    if rope is None:
        return x
    cos, sin = (each[:, 0, : rope.entries] for each in tables)
    return rotate(x.reshape(like[:, :, 0].shape), cos, sin, rope.width, rope.interleaved)


def _softcap_and_sinks(eager: Any, module: Any, heads: Any, options: dict[str, Any]) -> tuple[float, str | None]:
    """transformers' sdpa function has neither."""
    if eager is None:
        return 0.0, None
    is_scaled = options.get("scaling") is not None
    expect(is_scaled and is_plain(eager, module, heads[0] > heads[1], options), "its eager attention does more")
    sinks = options.get("s_aux")
    names = [name for name, each in module.named_parameters(recurse=False) if each is sinks]
    expect(sinks is None or (names and is_ours(sinks) and sinks.shape == heads[:1]), "its sinks are no parameter")
    return float(options.get("softcap") or 0), names[0] if names else None


def attention_form(module: Any, x: Tensor, kwargs: dict[str, Any]) -> AttentionForm:
    """For `module(x, **kwargs)`. Raises `Unrecognised`."""
    probe, seen = Probe(module, x), SimpleNamespace(updates=[], attentions=[])
    stock, kwargs, tables = globals_used(module).get(INTERFACE), _opaque(kwargs), []
    given = kwargs.get(TABLES)
    if type(given) is tuple and len(given) == 2 and given[0].shape == given[1].shape:
        if given[0].shape[:-1] in ((1, 1), (len(x), 1)):
            tables = [probe.random((min(len(each), len(probe.x)), *each.shape[1:]), each.dtype) for each in given]
            kwargs[TABLES] = tuple(map(probe.given, tables))
    cached, probe.sigmoids = (torch.empty(0), torch.empty(0)), (gates := list[Call]())

    def update(k: Tensor, v: Tensor, index: int, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
        seen.updates.append((k.clone(), v.clone(), index))
        return cached

    def attend(_: Any, q: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any) -> Any:
        expect(keys is cached[0] and values is cached[1], "it changes the cached keys or values")
        expect(attention_mask is kwargs.get(MASK), "it makes its own mask")
        expect(not options.get("dropout") and options.get("position_bias") is None, "it has dropout or a bias")
        result = probe.random(q.transpose(1, 2).shape)
        seen.attentions.append((q.clone(), options, result))
        return probe.given(result), None

    def get_interface(name: str, default: Any) -> Any:
        function = stock.get_interface(name, default) if stock else None
        seen.eager = function if function is default else None
        expect(seen.eager or (name == "sdpa" and is_stock(function)), "its attention is neither sdpa nor eager")
        return probe.unwatched(attend)

    kwargs[cache_name(kwargs)].update = probe.unwatched(update)
    result = probe.run(kwargs, {INTERFACE: SimpleNamespace(get_interface=get_interface)})
    expect(len(seen.updates) == len(seen.attentions) == 1 and len(probe.calls) > 1, _NOT_ATTENTION)
    (k, v, index), (q, options, attended), (*earlier, output) = seen.updates[0], seen.attentions[0], probe.calls
    expect(len(gates) <= 1 and all(each.result.numel() == attended.numel() for each in gates), _NOT_ATTENTION)
    attended = attended * gates[0].result.view_as(attended) if gates else attended
    expect(type(result) is tuple and result[1:] == (None,) and output.takes(attended), _NOT_ATTENTION)
    expect(same(result[0], output.result) and result[0].shape == output.result.shape == probe.x.shape, _NOT_ATTENTION)
    scale = options.get("scaling")
    is_uniform = q.ndim == 4 and q.shape[2] == 1 and q.shape[2:] == k.shape[2:] and k.shape == v.shape
    expect(is_uniform and isinstance(scale, (float, int, type(None))), "its heads differ in size")
    heads, size = tuple(each.shape[1] for each in (q, k, v)), q.shape[3]
    projections = [each for each in earlier if each.takes(probe.x)]
    sizes = [each * size for each in (heads[0] * (1 + len(gates)), *heads[1:])]
    for names, parts in _sources(projections, sizes):
        if gates:
            parts[0], gate = parts[0].reshape(len(q), -1, 2, size).unbind(2)
            if len(names) == 1 or not gates[0].takes(gate):
                continue
        norms = [next((each for each in earlier if each.takes(part)), None) for part in parts]
        parts = [norm.result if norm else part for norm, part in zip(norms, parts)]
        if len(projections) + sum(map(bool, norms)) != len(earlier) or not same(v, parts[2]):
            continue
        for rope in _ropes(size, tables):
            if all(same(each, _turned(part, each, rope, tables)) for each, part in zip((q, k), parts)):
                shaped = tuple(each and HeadNorm(each.name, tuple(each.result.shape[1:])) for each in norms)
                factor = size**-0.5 if scale is None else float(scale)
                extras = _softcap_and_sinks(seen.eager, module, heads, options)
                return AttentionForm(names, shaped, rope, heads, factor, *extras, index, output.name, bool(gates))
    raise Unrecognised(_NOT_ATTENTION)


def _branch(calls: list[Call], at: int, x: Tensor) -> Branch:
    """`calls[at]` is the module, and each call must take the result of the one before."""
    expect(0 <= at <= 1 and 1 <= len(calls) - at <= 2, _NOT_LAYER)
    for call, source in zip(calls, [x, *[each.result for each in calls]]):
        fits = len(call.args) == 1 and same(call.args[0], source) and call.args[0].shape == call.result.shape == x.shape
        expect(fits and (not call.kwargs or (call is calls[at] and cache_name(call.kwargs))), _NOT_LAYER)
    return Branch(calls[0].name if at else None, calls[at].name, calls[-1].name if len(calls) - at == 2 else None)


def layer_form(module: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> LayerForm:
    """For `module(x, **kwargs)`. Raises `Unrecognised`. The children need not be norms and MLPs."""
    probe, kwargs = Probe(module, x), _opaque(kwargs)
    result, calls = probe.run(kwargs, {}), probe.calls
    attentions = [i for i, each in enumerate(calls) if cache_name(each.kwargs)]
    expect(len(attentions) == 1, _NOT_LAYER)
    attention = calls[attentions[0]]
    constants = {name: value for name, value in attention.kwargs.items() if isinstance(value, CONSTANTS)}
    others = {name: value for name, value in attention.kwargs.items() if name not in constants}
    cache = cache_name(kwargs)
    passed = {name: cache if value is kwargs[cache] else name for name, value in others.items()}
    expect(all(kwargs.get(passed[name]) is value for name, value in others.items()), "it changes attention's arguments")
    splits = [i for i in range(attentions[0] + 1, len(calls)) if same(calls[i].args[0], probe.x + calls[i - 1].result)]
    expect(splits, _NOT_LAYER)
    first, second = calls[: splits[0]], calls[splits[0] :]
    middle = probe.x + first[-1].result
    expect(same(result, middle + second[-1].result) and result.shape == probe.x.shape, _NOT_LAYER)
    has_norm_first = len(second) == 3 or (len(second) == 2 and attentions[0] == 1)
    branches = _branch(first, attentions[0], probe.x), _branch(second, int(has_norm_first), middle)
    return LayerForm(*branches, passed, constants, attention.by_name)
