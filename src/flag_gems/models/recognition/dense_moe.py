"""Recognises an MoE block that gives every token to every expert, scaled by a score that is 0 for all but k (Llama 4):

    out = shared(x) + sum_e expert_e(x * scores[e])

An expert without biases maps 0 to 0, so only the k count. The block, its router and its experts are traced apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.models.functions import required_arguments
from flag_gems.models.patching import original_class
from flag_gems.models.recognition.calls import Call, Kind, verdict
from flag_gems.models.recognition.experts import Experts, keeps_dtype, layouts, obstacle, stacked_weights, with_gate
from flag_gems.models.recognition.indexing import Miniature
from flag_gems.models.recognition.routers import count_of
from flag_gems.models.recognition.sizes import Unrecognised, leading_sizes
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.models.recognition.tracing import Example, agree
from flag_gems.runtime.adapters.torch_private import registered_in

_NO_MATCH = "it is no sum over all experts of tokens that a top-k's scores scale"


class DenseMoE(NamedTuple):
    """It returns its result, one row for each token, and the second result of its router."""

    router: str  # the names of children
    experts: str
    shared: str


def match_batched(specimen: Specimen, call: Call) -> Experts:
    """Experts whose input has the same number of rows for each of them, one expert after another."""
    (x,) = call.kinds
    for layout, hidden in layouts(specimen):
        shapes = [specimen.tensors[name] for name in (layout.w1, layout.w2)]
        if hidden == x.width and not (layout.b1 or layout.b2) and shapes[0][0] == shapes[1][0]:
            small, ids = Miniature(shapes), torch.arange(shapes[0][0]).repeat_interleave(5)[:, None]
            rows = Example((len(ids), small.widths[hidden]), x.dtype)
            found = small.trace(specimen, call.tensors, rows, training=call.training)
            experts = keeps_dtype(found, x.dtype) and with_gate(found, layout, found.inputs[0], ids, ids * 0 + 1.0)
            if experts and not experts.gate.offset:  # or an unused expert's score would have a gradient
                return experts
    raise Unrecognised(_NO_MATCH)


def match_sparse_scores(specimen: Specimen, call: Call) -> int:
    """The k of a router whose first result is the sigmoid of each token's k best logits, and otherwise 0."""
    (x,), shapes = call.kinds, [shape for shape in specimen.tensors.values() if len(shape) == 2]
    if len(shapes) == 1 and shapes[0][1] == x.width:
        small = Miniature(shapes)
        rows = Example((small.tokens(15), small.widths[x.width]), x.dtype)
        found = small.trace(specimen, call.tensors, rows, training=call.training)
        if [each.name for each in found.kinks] == ["topk", "scatter"] and isinstance(found.result, tuple):
            topk, scatter = found.kinks
            best, ids = topk.result
            scores = torch.zeros_like(topk.args[0]).scatter(1, ids, best.sigmoid())
            is_sparse = bool(scatter.args[0].isneginf().all()) and agree(found.result[0], scores)
            if is_sparse and len(found.result) == 2 and found.seen[0].dtype is x.dtype:
                return count_of(topk)
    raise Unrecognised(_NO_MATCH)


def match_block(specimen: Specimen, call: Call) -> DenseMoE:
    routers = {name: widths for name, widths in specimen.leaves.items() if None not in widths}
    if len(routers) != 1 or len(specimen.leaves) != 3 or len(call.kinds) != len(call.args) or len(call.args) != 1:
        raise Unrecognised(_NO_MATCH)
    (x,), ((router, (_, count)),) = call.kinds, routers.items()
    small = Miniature([(count or 0, x.width)])

    def route(rows: Tensor) -> Any:
        return (Example((len(rows), count or 0), rows.dtype),) * 2

    tokens = Example((*leading_sizes(x.ndim - 1), small.widths[x.width]), x.dtype)
    found = small.trace(specimen, call.tensors, tokens, training=call.training, answers={router: route})
    calls = {each.name: each for each in found.calls if len(each.args) == 1 and not each.kwargs}
    rows = found.inputs[0].flatten(0, -2)
    if len(found.calls) == len(calls) == 3 and router in calls and not found.kinks:
        (scores, logits), others = calls[router].result, [name for name in calls if name != router]
        scaled = (scores.t()[..., None] * rows).flatten(0, 1)
        for experts, shared in (others, others[::-1]):
            inputs = {router: rows, experts: scaled, shared: rows}
            if all(agree(calls[name].args[0], each) for name, each in inputs.items()):
                total = calls[shared].result + calls[experts].result.unflatten(0, (count, -1)).sum(0)
                is_pair = type(found.result) is tuple and [each.dtype for each in found.seen] == [x.dtype] * 2
                if is_pair and agree(found.result[0], total) and agree(found.result[1], logits):
                    return DenseMoE(router, experts, shared)
    raise Unrecognised(_NO_MATCH)


def dense_moe_of(module: nn.Module) -> DenseMoE | str | None:
    """What the module computes, why that is no such block, or None if it is not built like one."""
    children = {name: each for name, each in registered_in(module).items() if isinstance(each, nn.Module)}
    if len(children) != 3 or required_arguments(original_class(module).forward) != 2:
        return None
    stacked = [each for each in children.values() if len(stacked_weights(each)) == 2]
    routers = [each for each in children.values() if isinstance(each, nn.Linear)]
    if len(stacked) != 1 or len(routers) != 1 or required_arguments(original_class(stacked[0]).forward) != 2:
        return None
    verdicts = [obstacle(stacked[0])]
    for matcher, part, ndim in (
        (match_batched, stacked[0], 2),
        (match_sparse_scores, routers[0], 2),
        (match_block, module, 3),
    ):
        call = Call((Kind(torch.float32, ndim, routers[0].in_features),), training=part.training)
        verdicts.append(verdict(matcher, specimen_of(part), call))
    return next((each for each in verdicts if isinstance(each, str)), verdicts[-1])
