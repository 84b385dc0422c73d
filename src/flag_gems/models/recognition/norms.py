"""Recognises RMSNorm and layer norm: with or without weight, offset, bias, gate, groups and residual."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.normalization.norm import LONGEST_ROW
from flag_gems.models.functions import required_arguments
from flag_gems.models.patching import is_opaque, original_class
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.models.recognition.tracing import Example, Trace, agree
from flag_gems.runtime.adapters.torch_private import registered_in

_GATES: dict[str, Any] = {"silu": nn.functional.silu, "sigmoid": torch.sigmoid}
_NO_MATCH = "it computes none of the norms that we have"


class Norm(NamedTuple):
    """The normalised first argument, times the weight, plus the bias."""

    style: str  # of `fused.normalization.norm`
    eps: float
    weight: str | None = None  # the names of the module's tensors
    bias: str | None = None
    offset: bool = False  # the gain is 1 + weight. The style "gemma" includes that
    gate: str | None = None  # the activation of a second argument, which multiplies the result
    gates_input: bool = False  # it multiplies the input instead
    group_size: int | None = None  # a row is normalised in groups
    adds: bool = False  # a second argument is added first
    returns_sum: bool = False  # the result is the norm and that sum
    per_head: bool = False  # the weight has a row for each head
    dtype: torch.dtype = torch.float32  # of the result
    transposed: bool = False  # the result's dims 1 and 2 have changed places in memory
    heeds_autocast: bool = False


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    rows = x.unflatten(-1, (-1, norm.group_size or x.shape[-1]))
    rows = rows - rows.mean(-1, keepdim=True) if norm.style == "layer" else rows
    return (rows * (rows.square().mean(-1, keepdim=True) + norm.eps).rsqrt()).flatten(-2)


def _value(norm: Norm, found: Trace) -> Tensor:
    x, *others = found.inputs
    gate = _GATES[norm.gate](others[0]) if norm.gate else 1.0
    y = _normalised(x + others[0] if norm.adds else x * gate if norm.gates_input else x, norm)
    y = y * (found.tensors[norm.weight] + norm.offset) if norm.weight else y
    y = y + found.tensors[norm.bias] if norm.bias else y
    return y if norm.gates_input else y * gate


def _candidates(found: Trace) -> Iterator[Norm]:
    x, means = found.inputs[0], [each for each in found.steps if each.name == "mean"]
    epsilons = dict.fromkeys(float(each) for each in found.constants if 0 < each < 0.5)
    names = [name for name, each in found.tensors.items() if each.ndim and each.shape == x.shape[-each.ndim :]]
    pairs = [*itertools.permutations(names, 2), *[(name, None) for name in names], (None, None)]
    seconds: list[dict[str, Any]] = [{}]
    if len(found.inputs) > 1:
        seconds = [dict(gate=gate, gates_input=first) for gate in _GATES for first in (False, True)] + [dict(adds=True)]
    group = means[0].args[0].shape[-1] if means else x.shape[-1]
    group_size = group if group < x.shape[-1] and x.shape[-1] % group == 0 else None
    for (weight, bias), style, offset, eps, second in itertools.product(
        pairs, ("rms", "layer"), (False, True), epsilons, seconds
    ):
        yield Norm(style, eps, weight, bias, offset, group_size=group_size, **second)


def _as_rounded(norm: Norm, found: Trace, call: Call, seen: Tensor) -> Norm:
    """Chooses the style that rounds where the code does, and refuses what no kernel takes."""
    kinds = call.kinds
    dtype = torch.promote_types(kinds[0].dtype, kinds[1].dtype) if norm.adds else kinds[0].dtype
    weight = call.tensors.get(norm.weight or "")
    ranks = {found.tensors[name].ndim for name in (norm.weight, norm.bias) if name}
    per_head = 2 in ranks
    style, is_plain = norm.style, not (norm.gate or per_head)
    if style == "rms" and norm.weight and is_plain:
        unscaled = _value(norm._replace(weight=None, bias=None), found)
        rounds = any(agree(each, unscaled) for each in found.roundings) or seen.dtype != dtype
        style = "gemma" if norm.offset else "llama" if rounds else "rms"
    if style == "llama" or (norm.gate and seen.dtype != dtype):
        dtype = torch.promote_types(dtype, weight.dtype if weight else dtype)
    takes_gate = style == "rms" and not (norm.bias or norm.offset or per_head)
    if seen.dtype != dtype or (norm.gate and not takes_gate) or (norm.group_size and not norm.gate):
        raise Unrecognised(_NO_MATCH)
    if (norm.group_size or found.inputs[0].shape[-1]) > LONGEST_ROW or (
        per_head and (norm.adds or 1 in ranks or not norm.weight)
    ):
        raise Unrecognised("its rows are too long, or its weights differ from row to row")
    norm = norm._replace(dtype=dtype, transposed=not seen.is_contiguous(), heeds_autocast=found.heeds_autocast)
    return norm._replace(style=style, per_head=per_head)


def match_norm(specimen: Specimen, call: Call) -> Norm:
    heads = [each.shape[0] for each in call.tensors.values() if each and len(each.shape) == 2]

    def example(kind: Kind) -> Example:
        shape = kind.example().shape
        return kind.example()._replace(shape=(*shape[:-2], heads[0], shape[-1]) if heads else shape)

    found = call.trace(specimen, example)
    results = found.result if isinstance(found.result, tuple) else (found.result,)
    if found.kinks:
        raise Unrecognised(f"it uses {found.kinks[0].name}")
    if found.calls or not 0 < len(found.inputs) < 3 or found.inputs[0].shape != found.inputs[-1].shape:
        raise Unrecognised(_NO_MATCH)
    returns_sum = len(results) == 2 == len(found.inputs) and agree(results[1], found.inputs[0] + found.inputs[1])
    if returns_sum or isinstance(found.result, Tensor):
        seen = found.seen[0] if returns_sum else found.seen
        for norm in _candidates(found):
            if (norm.adds or not returns_sum) and agree(results[0], _value(norm, found)):
                return _as_rounded(norm._replace(returns_sum=returns_sum), found, call, seen)
    raise Unrecognised(_NO_MATCH)


def norm_of(module: nn.Module) -> Norm | str | None:
    """What the module computes from float32 input, why that is no norm, or None if it is not built like one."""
    if is_opaque(module):
        return None
    registered = [each for each in registered_in(module).values() if each is not None]
    is_small = all(isinstance(each, Tensor) and each.ndim < 3 and each.numel() <= 1 << 16 for each in registered)
    if not is_small or len(registered) > 3 or isinstance(module, (nn.Linear, nn.Embedding, nn.ModuleList)):
        return None
    specimen, count = specimen_of(module), required_arguments(original_class(module).forward) - 1
    if not (
        0 < count < 3 and specimen.words & {"rsqrt", "sqrt", "pow", "norm", "layer_norm", "rms_norm", "mean", "std"}
    ):
        return None
    widths = [shape[-1] for shape in specimen.tensors.values() if shape]
    for value in vars(specimen.blank).values():  # such as `normalized_shape`
        widths += [each for each in (value if isinstance(value, tuple) else [value]) if type(each) is int and each > 1]
    tensors: Any = {name: Example(shape) for name, shape in specimen.tensors.items()}
    found = verdict(match_norm, specimen, Call((Kind(torch.float32, 3, [*widths, 64][0]),) * count, {}, tensors))
    return None if isinstance(found, str) and "norm" not in type(module).__name__.lower() else found
