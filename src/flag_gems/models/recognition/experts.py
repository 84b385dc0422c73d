"""Recognises the experts of an MoE layer, whose weights are stacked and who are called with each token's choices.

A class that uses transformers' `ExpertsInterface` declares how its weights are laid out, and has the gate in a method
that can be traced. Any other class is traced whole.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flag_gems.fused.moe.gate import Gate
from flag_gems.fused.moe.steps import DTYPES, MOST_EXPERTS
from flag_gems.models.functions import required_arguments
from flag_gems.models.origins import is_stock
from flag_gems.models.patching import original_class
from flag_gems.models.recognition.calls import Call, Kind, Matcher, verdict
from flag_gems.models.recognition.gates import match_gate, possible_gates
from flag_gems.models.recognition.indexing import Count, Miniature
from flag_gems.models.recognition.sizes import Unrecognised
from flag_gems.models.recognition.specimen import Specimen, specimen_of
from flag_gems.models.recognition.tracing import Example, Trace, agree
from flag_gems.runtime.adapters.torch_private import has_hooks, registered_in

NO_MATCH = "it is no sum of gated MLPs over each token's experts"
_INTEGRATION = "transformers.integrations.moe"
_GENERIC = ("grouped_mm", "batched_mm")
_KNOWN_FLAGS = ("is_concatenated", "is_transposed", "has_bias", "has_gate")
_MATMULS = ("linear", "matmul", "mm", "bmm")


class Experts(NamedTuple):
    """The operands of `moe_experts`, by the names of the module's tensors.

    If w1 has more experts than w2, as in LongCat, those return their input.
    """

    gate: Gate
    w1: str = "gate_up_proj"
    w2: str = "down_proj"
    b1: str | None = None
    b2: str | None = None
    transposed: bool = False  # the weights are (E, in, out)


class GroupedLinear(NamedTuple):
    """`forward(rows, counts)`: one layer of all experts, on rows that are sorted by expert, with a list of counts."""

    weight: str
    transposed: bool


def stacked_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in registered_in(module).items() if isinstance(each, Tensor) and each.ndim == 3}


def obstacle(module: nn.Module) -> str | None:
    if any(each.dtype not in DTYPES or len(each) > MOST_EXPERTS for each in stacked_weights(module).values()):
        return f"its weights are no 16- or 32-bit floats, or it has more than {MOST_EXPERTS} experts"
    return None


def uses_interface(module: Any) -> bool:
    return hasattr(module, "is_concatenated")


def _follows_interface(module: Any) -> bool:
    """Whether the code that its config selects is that of transformers, which keeps to what the class declares."""
    name = module.config._experts_implementation
    if name in (None, "eager"):
        return module.__module__.startswith("transformers.models.")
    return name in _GENERIC or is_stock(sys.modules[_INTEGRATION].ALL_EXPERTS_FUNCTIONS.get(name))


def gate_specimen(module: Any) -> Specimen:
    return specimen_of(module, "_apply_gate") if module.has_gate else specimen_of(module.act_fn)


def is_as_declared(module: Any, gate: Specimen) -> bool:
    """Whether a module that uses the interface still computes what it did. Cheap enough for a call."""
    if module.has_gate:
        return gate.holds(module) and _follows_interface(module)
    is_same = original_class(module.act_fn) is type(gate.blank) and not has_hooks(module.act_fn)
    return is_same and gate.holds(module.act_fn) and _follows_interface(module)


def _unknown_flags(module: Any) -> list[str]:
    """Releases of transformers add flags to the declaration, and each one changes what the experts compute."""
    flags = inspect.signature(sys.modules[_INTEGRATION].use_experts_implementation).parameters.values()
    changed = [each.name for each in flags if getattr(module, each.name, each.default) != each.default]
    return [name for name in changed if name not in _KNOWN_FLAGS]


def _declared(module: Any) -> Experts | str:
    forward, first = original_class(module).forward, "gate_up_proj" if module.has_gate else "up_proj"
    if getattr(forward, "__globals__", {}).get("__name__") != _INTEGRATION:
        return "something else has replaced its forward"
    if flags := _unknown_flags(module):
        return f"it declares {flags[0]}"
    is_eager = module.config._experts_implementation in (None, "eager")
    if not _follows_interface(module) or (is_eager and not is_stock(inspect.unwrap(forward))):
        return "its experts_implementation is not one of transformers' own"
    if not (module.has_gate or isinstance(module.act_fn, nn.Module)):
        return "its activation is no module"
    width = getattr(module, first).shape[2 if module.is_transposed else 1]
    gate = verdict(match_gate, gate_specimen(module), Call((Kind(torch.float32, 2, width),)))
    b1, b2 = (f"{first}_bias", "down_proj_bias") if module.has_bias else (None, None)
    return gate if isinstance(gate, str) else Experts(gate, first, "down_proj", b1, b2, module.is_transposed)


def layouts(specimen: Specimen) -> Iterator[tuple[Experts, int]]:
    """The roles that the shapes allow the module's tensors, each with its hidden size. The gate is yet to be found."""
    stacks, vectors = ({name: s for name, s in specimen.tensors.items() if len(s) == ndim} for ndim in (3, 2))
    for (w1, w2), transposed in itertools.product(itertools.permutations(stacks, 2), (False, True)):
        first, second = ((e, b, a) if transposed else (e, a, b) for e, a, b in (stacks[w1], stacks[w2]))
        if first[0] >= second[0] and first[2] == second[1] and first[1] in (second[2], 2 * second[2]):
            biases = [[None, *[name for name, shape in vectors.items() if shape == w[:2]]] for w in (first, second)]
            for b1, b2 in itertools.product(*biases):
                yield Experts(Gate(), w1, w2, b1, b2, transposed), first[2]


def _layer(found: Trace, weight: str, bias: str | None, transposed: bool, rows: Tensor, ids: Tensor) -> Tensor:
    matrices = found.tensors[weight][ids]
    result = ((matrices.mT if transposed else matrices) @ rows[..., None])[..., 0]
    return result + found.tensors[bias][ids] if bias else result


def with_gate(found: Trace, layout: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Experts | None:
    """The layout with the gate for which the trace's result is that of these choices, if there is one."""
    (w1, w2), transposed = (found.tensors[name] for name in (layout.w1, layout.w2)), layout.transposed
    tokens, places = (ids < len(w2)).nonzero(as_tuple=True)
    chosen, passed = ids[tokens, places], x * (weights * ((ids >= len(w2)) & (ids < len(w1)))).sum(1, keepdim=True)
    gate_up = _layer(found, layout.w1, layout.b1, transposed, x[tokens], chosen)
    for gate in possible_gates(found, gate_up, w2.shape[1 if transposed else 2]):
        rows = _layer(found, layout.w2, layout.b2, transposed, gate.apply(gate_up), chosen)
        if agree(found.result, passed.index_add(0, tokens, rows * weights[tokens, places, None])):
            return layout._replace(gate=gate)
    return None


def keeps_dtype(found: Trace, dtype: torch.dtype) -> bool:
    """Whether it multiplies in its input's dtype, and returns that."""
    is_plain = isinstance(found.seen, Tensor) and found.seen.dtype is dtype and not found.calls
    return is_plain and all(each.dtype is dtype for each in found.steps if each.name in _MATMULS)


def _traced_on(specimen: Specimen, call: Call, small: Miniature, layout: Experts, ids: Tensor) -> Experts | None:
    x, *routing = call.args
    examples = [Example(tuple(ids.shape), each.dtype, values=None if each.dtype in DTYPES else ids) for each in routing]
    rows = Example((len(ids), small.widths[x.width]), x.dtype)
    found = small.trace(specimen, call.tensors, rows, *examples, training=call.training)
    weights = next(each for each in found.inputs[1:] if each.is_floating_point())
    return with_gate(found, layout, found.inputs[0], ids, weights) if keeps_dtype(found, x.dtype) else None


def _holds_for_any_choice(
    specimen: Specimen, call: Call, small: Miniature, experts: Experts, few: Tensor, most: int
) -> bool:
    """Each expert must be like the others. One past the last must add nothing, unless the code raises for it."""
    count, k = max(small.experts), few.shape[1]
    tried = min(count, most)
    everyone = (torch.arange(small.tokens(max(tried // k + 1, 15)) * k).view(-1, k) - tried // 2) % count
    if _traced_on(specimen, call, small, experts, everyone) != experts:
        return False
    for beyond in (count, count + 1):
        ids = few.clone()
        ids[1, 0] = beyond
        try:
            if _traced_on(specimen, call, small, experts, ids) != experts:
                return False
        except Unrecognised as reason:
            if reason.__cause__ is None:
                raise
    return True


def match_experts(specimen: Specimen, call: Call, most: int = MOST_EXPERTS) -> Experts:
    """Of a call with tokens, and then their experts and weights in either order. `most` experts are tried."""
    if call.kwargs or [getattr(each, "ndim", 0) for each in call.args] != [2] * 3 or specimen.leaves:
        raise Unrecognised(NO_MATCH)
    (x, first, second), k = call.args, call.args[1].width
    dtypes = {first.dtype, second.dtype}
    if k and k == second.width and x.dtype in DTYPES and dtypes & {*DTYPES} and dtypes & {torch.int32, torch.int64}:
        for layout in (each for each, hidden in layouts(specimen) if hidden == x.width):
            small = Miniature([specimen.tensors[name] for name in (layout.w1, layout.w2)])
            used = max(min(min(small.experts) - 1, k + 1), k)  # some expert stays idle
            few = (torch.arange(small.tokens(15))[:, None] + torch.arange(k)) % used
            experts = _traced_on(specimen, call, small, layout, few)
            if experts and _holds_for_any_choice(specimen, call, small, experts, few, most):
                return experts
    raise Unrecognised(NO_MATCH)


def _match_quickly(specimen: Specimen, call: Call) -> Experts:
    """For `apply_kernels`. The first real call tries every expert, at about 2 ms each."""
    return match_experts(specimen, call, 64)


def match_grouped_linear(specimen: Specimen, call: Call) -> GroupedLinear:
    """Of a call with the rows alone. The trace supplies the counts."""
    if len(specimen.tensors) == 1 and not call.kwargs and [each.ndim for each in call.kinds] == [2]:
        ((name, shape),), x = specimen.tensors.items(), call.kinds[0]
        small, matches = Miniature([shape]), {each for each in (False, True) if x.width == shape[2 - each]}
        for idle in (0, 1) if matches else ():
            counts = torch.tensor([(expert + 1) % 3 + 1 - idle for expert in range(shape[0])])
            rows = Example((int(counts.sum()), small.widths[x.width]), x.dtype)
            sizes = list(map(Count, counts.tolist()))
            found = small.trace(specimen, call.tensors, rows, sizes, training=call.training)
            operands = found.inputs[0], torch.repeat_interleave(counts)
            matches = {each for each in matches if agree(found.result, _layer(found, name, None, each, *operands))}
            matches = matches if keeps_dtype(found, x.dtype) and not found.kinks else set()
        if matches:
            return GroupedLinear(name, matches.pop())
    raise Unrecognised("it is no linear layer for each expert's rows")


def _traced(module: nn.Module, stacks: list[Tensor]) -> Experts | GroupedLinear | str:
    specimen, reasons = specimen_of(module), []
    matcher: Matcher
    rests: list[tuple[Kind, ...]]
    if len(stacks) == 1:
        matcher, rests, widths = match_grouped_linear, [()], list(stacks[0].shape[:0:-1])
    else:
        choices = Kind(torch.int64, 2, k := min(len(stacks[0]), 2)), Kind(torch.float32, 2, k)
        matcher, rests, widths = _match_quickly, [choices, choices[::-1]], [each for _, each in layouts(specimen)]
    for width, rest in itertools.product(dict.fromkeys(widths), rests):
        found = verdict(matcher, specimen, Call((Kind(torch.float32, 2, width), *rest), training=module.training))
        if not isinstance(found, str):
            return found
        reasons.append(found)
    return [*reasons, NO_MATCH][0]


def experts_of(module: Any) -> Experts | GroupedLinear | str | None:
    """What the module computes, why that is nothing of ours, or None if it is not built like experts."""
    if uses_interface(module):
        return obstacle(module) or _declared(module)
    stacks, is_named_so = list(stacked_weights(module).values()), type(module).__name__.endswith("Experts")
    if len(stacks) in (1, 2) and required_arguments(original_class(module).forward) == len(stacks) + 2:
        found = obstacle(module) or _traced(module, stacks)
        return found if is_named_so or not isinstance(found, str) else None
    return "its weights are not stacked, or it is not called with the experts' tokens" if is_named_so else None
