"""Recognises what lies between an expert's two matmuls."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flag_gems.fused.activation.reference import ACTIVATIONS
from flag_gems.fused.moe.gate import PACKINGS, Gate
from flag_gems.models.recognition.calls import Call
from flag_gems.models.recognition.mlps import bounds
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen
from flag_gems.models.recognition.tracing import Trace, agree

NO_GATE = "its experts' activation is no gate that we know"
Clamps = dict[tuple[Any, Any], Tensor]  # for each pair of bounds, all the values that it is applied to, sorted


def _clamps(found: Trace) -> Clamps:
    clamps = collections.defaultdict(list)
    for kink in found.kinks:
        if not kink.name.startswith(("relu", "clamp", "clip")):
            raise Unrecognised(f"it uses {kink.name}")
        low, high = (0, None) if kink.name == "relu" else bounds(kink)
        if not {type(low), type(high)} <= {int, float, type(None)}:
            raise Unrecognised(NO_GATE)
        if (key := (None if low == -math.inf else low, None if high == math.inf else high)) != (None, None):
            clamps[key].append(kink.args[0].flatten())
    return {key: torch.cat(values).sort().values for key, values in clamps.items()}


def _accounts_for(gate: Gate, gate_up: Tensor, clamps: Clamps) -> bool:
    """Whether the gate has these very clamps, in any order of the rows, and the examples lie on both sides of each."""
    (values, up), limit = gate.split(gate_up), gate.limit
    expected: Clamps = {}
    if limit is not None:
        activated = ACTIVATIONS[gate.activation](values * gate.alpha) / gate.alpha
        expected = {(None, limit): activated if gate.limits_activation else values, (-limit, limit): up}
        if not min(expected[None, limit].max(), up.max(), -up.min()) > limit:
            return False
    if gate.activation == "relu":
        expected[0, None] = values if limit is None or gate.limits_activation else values.clamp(max=limit)
    if expected.keys() != clamps.keys():
        return False
    return all(agree(clamps[key], each.flatten().sort().values) for key, each in expected.items())


def possible_gates(found: Trace, gate_up: Tensor, inner: int) -> Iterator[Gate]:
    """Those that account for the trace's kinks, if `gate_up` is all that it gated, into rows of `inner`."""
    clamps, numbers = _clamps(found), [float(each) for each in dict.fromkeys(found.constants) if each]
    limit = next((float(high) for _, high in clamps if high is not None), None)
    offsets = dict.fromkeys([0.0, *numbers, *[-each for each in numbers]])
    places = (False,) if limit is None else (False, True)
    for activation, place, alpha in itertools.product(ACTIVATIONS, places, dict.fromkeys([1.0, *numbers])):
        for gate in (Gate(activation, packing, limit, alpha, 0.0, place) for packing in PACKINGS):
            if gate.parts * inner == gate_up.shape[-1] and _accounts_for(gate, gate_up, clamps):
                yield from (gate._replace(offset=each) for each in offsets)


def match_gate(specimen: Specimen, call: Call) -> Gate:
    found = call.trace(specimen)
    if not found.calls and not found.tensors and isinstance(found.result, Tensor) and found.result.ndim == 2:
        for gate in possible_gates(found, found.inputs[0], found.result.shape[1]):
            if agree(found.result, gate.apply(found.inputs[0])):
                return gate
    raise Unrecognised(NO_GATE)
