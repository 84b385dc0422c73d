"""Recognises gated MLPs, the gate of a layer's experts, and activations that are written out in several ops."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.activation.reference import ACTIVATIONS, gated
from flag_gems.models.functions import required_arguments
from flag_gems.models.patching import is_opaque, original_class
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.recording import Step
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen, specimen_of, widths_of
from flag_gems.models.recognition.tracing import Trace, agree
from flag_gems.models.recognition.words import has_effects
from flag_gems.runtime.adapters.torch_private import registered_in

_NO_MATCH = "it is no SiLU, GELU or ReLU of one projection times another"
_PACKINGS = ("gate_first", "up_first", "interleaved")


class GatedMLP(NamedTuple):
    """`activation(gate * gate_scale) * up`, and then the steps of `tail`."""

    gate: str | None  # the names of children. None: the module's input is gate and up
    up: str | None  # the same as `gate` if `packing` is set
    activation: str
    packing: str | None = None  # how one tensor holds both: one of _PACKINGS
    limit: float | None = None  # gate is at most this, and up within plus and minus this
    gate_scale: float = 1.0
    tail: tuple[tuple[str, Any], ...] = ()  # ("child", name), ("scale", factor) or ("dropout", probability)
    projections: tuple[str, ...] = ()  # gate and up, in the order in which they are called

    @property
    def down(self) -> str | None:
        """The down projection, if nothing else follows the product."""
        return self.tail[0][1] if [kind for kind, _ in self.tail] == ["child"] else None


class Activation(NamedTuple):
    name: str  # one of ACTIVATIONS, or "relu_squared"
    heeds_autocast: bool


def unpack(x: Tensor, packing: str) -> tuple[Tensor, Tensor]:
    """Gate and up."""
    if packing == "interleaved":
        return x[..., ::2], x[..., 1::2]
    first, second = x.chunk(2, -1)
    return (first, second) if packing == "gate_first" else (second, first)


def _operands(found: Trace, heads: list[Step]) -> Iterator[tuple[GatedMLP, Tensor, Tensor]]:
    if len(heads) == 2 and heads[0].result.shape == heads[1].result.shape:
        for gate, up in (heads, heads[::-1]):
            yield GatedMLP(gate.name, up.name, "", projections=(heads[0].name, heads[1].name)), gate.result, up.result
    elif len(heads) < 2:
        name, packed = (heads[0].name, heads[0].result) if heads else (None, found.inputs[0])
        for packing in _PACKINGS if packed.shape[-1] % 2 == 0 else ():
            yield GatedMLP(name, name, "", packing), *unpack(packed, packing)


def bounds(clamp: Step) -> tuple[Any, Any]:
    given = dict(zip(("max",) if clamp.name == "clamp_max" else ("min", "max"), clamp.args[1:]), **clamp.kwargs)
    return given.get("min"), given.get("max")


def _limit(found: Trace, gate: Tensor, up: Tensor, activation: str) -> float | None:
    """Accounts for every kink: a ReLU of the gate, and the two clamps."""
    relus = [each for each in found.kinks if each.name == "relu"]
    others = [each for each in found.kinks if each.name != "relu"]
    if len(relus) != (activation == "relu") or (relus and not agree(relus[0].args[0], gate)):
        raise Unrecognised(_NO_MATCH)
    if not others:
        return None
    if len(others) == 2 and all(each.name.startswith(("clamp", "clip")) for each in others):
        for of_gate, of_up in (others, others[::-1]):
            low, limit = bounds(of_gate)
            is_symmetric = type(limit) in (int, float) and low is None and bounds(of_up) == (-limit, limit)
            if is_symmetric and agree(of_gate.args[0], gate) and agree(of_up.args[0], up):
                return float(limit)
    raise Unrecognised(f"it uses {others[0].name}, other than to limit gate and up alike")


def _tail(value: Tensor, calls: list[Step], found: Trace, scales: list[float]) -> tuple[tuple[str, Any], ...] | None:
    steps: list[tuple[str, Any]] = []
    for call in [*calls, None]:
        wanted = call.args[0] if call else found.result
        scale = next((each for each in scales if agree(wanted, value * each)), None)
        if scale is None or (call and (len(call.args) > 1 or (call.name and call.kwargs))):
            return None
        steps += [("scale", scale)] if scale != 1 else []
        if call:
            steps.append(("child", call.name) if call.name else ("dropout", call.kwargs["p"]))
            value = call.result
    return tuple(steps)


def match_mlp(specimen: Specimen, call: Call) -> GatedMLP:
    found = call.trace(specimen)
    if len(found.inputs) != 1 or not isinstance(found.result, Tensor) or found.seen.dtype != call.kinds[0].dtype:
        raise Unrecognised(_NO_MATCH)
    heads = [each for each in found.calls[:2] if each.name and not each.kwargs and len(each.args) == 1]
    heads = list(itertools.takewhile(lambda each: agree(each.args[0], found.inputs[0]), heads))
    scales = [1.0, *dict.fromkeys(float(each) for each in found.constants if each != 1)]
    reasons = []
    for (mlp, gate, up), activation, scale in itertools.product(_operands(found, heads), ACTIVATIONS, scales):
        try:
            limit = _limit(found, gate * scale, up, activation)
        except Unrecognised as why:
            reasons += [str(why)] if str(why) != _NO_MATCH else []
            continue
        reasons.insert(0, _NO_MATCH)
        tail = _tail(gated(gate * scale, up, activation, limit), found.calls[len(heads) :], found, scales)
        if tail is not None:
            return mlp._replace(activation=activation, limit=limit, gate_scale=scale, tail=tail)
    raise Unrecognised([*reasons, _NO_MATCH][0])


def match_activation(specimen: Specimen, call: Call) -> Activation:
    found = call.trace(specimen)
    if len(found.inputs) == 1 and not found.calls and len(found.steps) > 1 and isinstance(found.result, Tensor):
        x, kinks = found.inputs[0], found.kinks
        formulas = {name: ACTIVATIONS[name](x) for name in ("silu", "gelu", "gelu_tanh")} if not kinks else {}
        if [each.name for each in kinks] == ["relu"] and agree(kinks[0].args[0], x):
            formulas["relu_squared"] = x.relu().square()
        for name, value in formulas.items():
            if agree(found.result, value) and found.seen.dtype == call.kinds[0].dtype:
                return Activation(name, found.heeds_autocast)
    raise Unrecognised("it is one op already, or no activation that we know")


def mlp_of(module: nn.Module) -> GatedMLP | Activation | str | None:
    """What the module computes, why that is no gated MLP, or None if it is not built like one."""
    children = [each for each in registered_in(module).values() if each is not None]
    if is_opaque(module) or len(children) > 8 or any(isinstance(each, (Tensor, nn.ModuleList)) for each in children):
        return None
    if isinstance(module, (nn.Sequential, nn.ModuleList)) or required_arguments(original_class(module).forward) != 2:
        return None
    is_named_so = re.search("mlp|feedforward|ffn|glu", type(module).__name__.lower())
    if not is_named_so and has_effects(original_class(module).forward):
        return None  # as attention has, whose layers would each need a specimen of their own
    specimen = specimen_of(module)
    width = next(filter(None, [widths_of(each)[0] for each in children]), 64)
    call = Call((Kind(torch.float32, 3, width),), training=module.training)
    found = verdict(match_mlp, specimen, call)
    if isinstance(found, str) and not children:
        found = verdict(match_activation, specimen, call)
    has_gate = sum(hasattr(each, "in_features") for each in children) + ("chunk" in specimen.words) == 3
    return None if isinstance(found, str) and not (is_named_so and has_gate) else found
