"""Recognises an MoE router: a matmul, its scores, and a top-k that may be limited to the best groups."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.moe.routing import MOST_EXPERTS, Routing
from flag_gems.models.functions import required_arguments
from flag_gems.models.patching import original_class
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.recording import Step
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.models.recognition.tracing import Trace, agree
from flag_gems.runtime.adapters.torch_private import registered_in

_NO_MATCH = "it chooses or weighs experts in a way that we do not know"
_SELECTING = {"topk", "gather", "scatter", "masked_fill", "bool", "invert"}
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: nn.functional.softplus(logits).sqrt(),
}


class Router(NamedTuple):
    weight: str  # the names of the module's tensors
    bias: str | None
    correction: str | None  # added to the scores for the choice alone
    scores: str  # one of SCORES
    scores_dtype: torch.dtype
    routing: Routing
    dtype: torch.dtype  # of the matmul
    results: tuple[tuple[str, torch.dtype], ...]  # "logits", "weights" and "ids" in its order, one row for each token


def _name_of(value: Any, found: Trace) -> str | None:
    return next((name for name, each in found.tensors.items() if agree(value, each)), None)


def count_of(topk: Step) -> int:
    """Its k, if it takes the largest of each row."""
    given = dict(zip(("k", "dim", "largest"), topk.args[1:]), **topk.kwargs)
    if given.get("dim", -1) not in (-1, topk.args[0].ndim - 1) or not given.get("largest", True):
        raise Unrecognised(_NO_MATCH)
    return given["k"]


def _groups(topks: list[Step], scores: Tensor) -> tuple[int, int] | None:
    """The number of groups and of those kept, if these are the top-ks of that choice among the scores."""
    if len(topks) == 1:
        return (1, 1) if agree(topks[0].args[0], scores) else None
    if len(topks) != 3 or topks[0].args[0].ndim != 3 or count_of(topks[0]) != 2:
        return None
    groups, kept = topks[0].args[0].shape[1], count_of(topks[1])
    grouped = scores.unflatten(1, (groups, -1))
    totals = grouped.topk(2).values.sum(2)
    dropped = torch.ones_like(totals, dtype=torch.bool).scatter(1, totals.topk(kept).indices, False)
    masked = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    inputs = [each.args[0] for each in topks]
    is_same = agree(inputs[0], grouped) and agree(inputs[1], totals) and agree(inputs[2].exp(), masked.exp())
    return (groups, kept) if is_same and count_of(topks[2]) <= kept * grouped.shape[2] else None


def _choice(found: Trace, logits: Tensor, topks: list[Step]) -> tuple[str, str | None, int, int]:
    """The function of the scores, the correction's name, and the groups."""
    if len(topks) == 1 and agree(topks[0].args[0], logits):
        return "softmax", None, 1, 1
    if topks[-1].dtype == torch.float32:  # rounded scores would tie
        if len(topks) == 1 and agree(topks[0].args[0], logits.softmax(1)):
            return "softmax", None, 1, 1
        for (name, each), scores in itertools.product(found.tensors.items(), ("sigmoid", "sqrt_softplus")):
            if each.shape == logits.shape[1:] and (groups := _groups(topks, SCORES[scores](logits) + each)):
                return scores, name, *groups
    raise Unrecognised(_NO_MATCH)


def _scores_dtype(found: Trace, scores: str, logits: Tensor) -> torch.dtype:
    """Scores that are rounded before the correction is added choose other experts. Also accounts for a softplus."""
    kinks = [each for each in found.kinks if each.name not in _SELECTING]
    is_plain = all(each.name == "softplus" and len(each.args) == 1 and not each.kwargs for each in kinks)
    if not is_plain or [agree(each.args[0], logits) for each in kinks] != [True] * (scores == "sqrt_softplus"):
        raise Unrecognised(_NO_MATCH)
    dtypes = {each.dtype for each in found.steps if each.name in ("sigmoid", "softplus", "sqrt")}
    if len(dtypes) > 1:
        raise Unrecognised(_NO_MATCH)
    return dtypes.pop() if dtypes else torch.float32


def match_router(specimen: Specimen, call: Call) -> Router:
    found = call.trace(specimen)
    topks = [each for each in found.kinks if each.name == "topk"]
    if found.calls or len(found.inputs) != 1 or not topks or found.steps[0].name != "linear":
        raise Unrecognised(_NO_MATCH)
    if not isinstance(found.result, tuple):
        raise Unrecognised(_NO_MATCH)
    matmul, x = found.steps[0], found.inputs[0].flatten(0, -2)
    weight, bias = (_name_of(each, found) for each in (*matmul.args, matmul.kwargs.get("bias"))[1:3])
    logits = nn.functional.linear(x, found.tensors[weight], found.tensors.get(bias or "")) if weight else x[:0]
    if not (weight and agree(matmul.result, logits) and logits.shape[1] <= MOST_EXPERTS):
        raise Unrecognised(_NO_MATCH)
    scores, correction, groups, kept = _choice(found, logits, topks)
    dtype = _scores_dtype(found, scores, logits)
    is_scored = correction is not None and (scores, dtype) != ("sigmoid", torch.float32)
    ids, k = topks[-1].result[1], count_of(topks[-1])
    chosen = SCORES[scores](logits).gather(1, ids)
    for renormalises, factor in itertools.product((False, True), dict.fromkeys([1.0, *found.constants])):
        weights = chosen / (chosen.sum(1, keepdim=True) + (1e-20 if correction else 0)) if renormalises else chosen
        values = dict(logits=logits, weights=weights * factor, ids=ids)
        names = [next((name for name in values if agree(each, values[name])), "") for each in found.result]
        if all(names) and {"weights", "ids"} <= set(names) and factor:
            routing = Routing(k, renormalises, float(factor), groups, kept, is_scored)
            results = tuple(zip(names, [each.dtype for each in found.seen]))
            return Router(weight, bias, correction, scores, dtype, routing, matmul.dtype, results)
    raise Unrecognised(_NO_MATCH)


def router_of(module: nn.Module) -> Router | str | None:
    """What the module computes, why that is no router of ours, or None if it is not built like one."""
    weights = [each for each in registered_in(module).values() if isinstance(each, Tensor) and each.ndim == 2]
    if len(weights) != 1 or len(weights[0]) > MOST_EXPERTS or required_arguments(original_class(module).forward) != 2:
        return None
    specimen = specimen_of(module)
    call = Call((Kind(torch.float32, 2, weights[0].shape[1]),), training=module.training)
    return verdict(match_router, specimen, call) if "topk" in specimen.words else None
