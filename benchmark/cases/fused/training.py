"""Fused ops, forward plus backward: against the eager formula in the suite `fused`, and against Liger in `liger`.

Tiny tensors cost the host more than the device, so `liger-wall` times them by the wall clock too.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import flag_gems
from flag_gems.benchmark.case import Case, kind
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import Tensors

Function = Callable[..., Any]


class _Problem(NamedTuple):
    label: str
    make: Callable[[], tuple[Sequence[Any], Sequence[Tensor]]]  # the arguments, and the gradients of the results
    flops: float = 0


def step(fn: Function, arguments: Sequence[Any], grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Kept light, since on tiny tensors it is timed too. Without `grads` there is no backward."""
    with torch.enable_grad():
        results = fn(*arguments)
    results = (results,) if isinstance(results, Tensor) else tuple(results)
    leaves = [each for each in arguments if each.requires_grad]
    return (*results, *torch.autograd.grad(results, leaves, grads)) if grads else results


def agree(tolerance: float, ours: Any, theirs: Any) -> bool:
    """In norm: the eager formulas round after every step."""
    pairs = [
        (a.detach().float(), b.detach().float()) for a, b in zip(tensors_in(ours), tensors_in(theirs), strict=True)
    ]
    return all(bool((a - b).norm() <= tolerance * b.norm()) for a, b in pairs)


def _liger(name: str) -> Function:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def _compare(
    name: str, ours: Function, eager: Function | None, liger: Function, tolerance: float = 0.02
) -> Callable[[Function], None]:
    """Register the `_Problem`s of the decorated function, which takes a `Tensors` and whether they are to be tiny."""
    tunes = name == "moe_experts"  # for minutes, so they are timed only when asked for

    def register(problems: Function) -> None:
        def cases(t: Tensors, other: Function, tiny: bool, **options: Any) -> Iterator[Case]:
            for label, make, flops in problems(t, tiny):
                run, stock = functools.partial(step, ours), functools.partial(step, other)
                yield Case(label, make, run, flops, check=functools.partial(agree, tolerance), stock=stock, **options)

        def against_liger(t: Tensors, on_wall: bool = False) -> Iterator[Case]:
            if importlib.util.find_spec("liger_kernel"):
                for tiny in [True] if on_wall else [False, True]:
                    yield from cases(t, liger, tiny, on_wall=on_wall, tunes=tunes)

        if eager:
            kind(f"fused {name}", "fused")(lambda t: cases(t, eager, False))
        suites = ["autotuned-liger"] * 2 if tunes else ["liger", "liger-wall"]
        kind(f"against Liger: {name}", suites[0])(against_liger)
        kind(f"by the clock against Liger: {name}", suites[1])(functools.partial(against_liger, on_wall=True))

    return register


def _eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _norm_problems(
    t: Tensors, tiny: bool, inputs: int = 1, parameters: int = 1, results: int = 1
) -> Iterator[_Problem]:
    for m, n in [(8, 2048)] if tiny else [(8192, 2048), (16384, 4096), (8191, 3584), (262144, 128)][: 5 - inputs]:

        def make(m: int = m, n: int = n) -> Any:
            shapes = [(m, n)] * inputs + [(n,)] * parameters
            return [t(*shape, grad=True) for shape in shapes], [t(m, n) for _ in range(results)]

        yield _Problem(f"{m} x {n}", make)


_compare(
    "rms_norm",
    lambda x, weight: flag_gems.model_rms_norm(x, weight, 1e-6),
    _eager_rms_norm,
    lambda x, weight: _liger("rms_norm")(x, weight, 1e-6),
)(_norm_problems)

_compare(
    "gemma_rms_norm",
    lambda x, weight: flag_gems.model_rms_norm(x, weight, 1e-6, "gemma"),
    None,
    lambda x, weight: _liger("rms_norm")(x, weight, 1e-6, 1.0, "gemma"),
)(_norm_problems)

_compare(
    "add_rms_norm",
    lambda x, residual, weight: flag_gems.model_rms_norm(x, weight, 1e-6, residual=residual),
    lambda x, residual, weight: (_eager_rms_norm(total := x + residual, weight), total),
    lambda x, residual, weight: _liger("fused_add_rms_norm")(x, residual, weight, 1e-6),
)(functools.partial(_norm_problems, inputs=2, results=2))

_compare(
    "skip_layer_norm",
    lambda x, residual, weight, bias: flag_gems.skip_layer_norm(x, residual, weight.shape, weight, bias),
    lambda x, residual, weight, bias: F.layer_norm(x + residual, weight.shape, weight, bias),
    lambda x, residual, weight, bias: _liger("layer_norm")(x + residual, weight, bias, 1e-5),
)(functools.partial(_norm_problems, inputs=2, parameters=2))

# The next three are aten ops, which are ours under `enable()`.
_compare(
    "layer_norm",
    lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    None,
    lambda x, weight, bias: _liger("layer_norm")(x, weight, bias, 1e-5),
)(functools.partial(_norm_problems, parameters=2))

_compare("softmax", lambda x: x.softmax(-1), None, lambda x: _liger("softmax")(x))(
    functools.partial(_norm_problems, parameters=0)
)


@_compare(
    "group_norm",
    lambda x, weight, bias: F.group_norm(x, 32, weight, bias),
    None,
    lambda x, weight, bias: _liger("group_norm")(x, weight, bias, len(weight), 32, 1e-5),
    tolerance=0.06,  # Liger keeps its statistics in bfloat16
)
def _group_norm_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for shape in [(1, 64, 64)] if tiny else [(10, 320, 16384), (64, 256, 3136)]:

        def make(shape: tuple[int, ...] = shape) -> Any:
            return [t(*each, grad=True) for each in (shape, shape[1:2], shape[1:2])], [t(*shape)]

        yield _Problem("{} x {} x {}".format(*shape), make)


def _eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    half = q.shape[-1] // 2
    return [x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), -1) * sin[:, None] for x in (q, k)]


@_compare("rope", lambda *args: flag_gems.model_rotary_pos_emb(*args), _eager_rope, lambda *args: _liger("rope")(*args))
def _rope_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for shape in [(1, 8, 32, 8, 64)] if tiny else [(4, 2048, 32, 8, 64), (4, 4096, 32, 8, 128), (5, 2047, 28, 4, 128)]:

        def make(shape: tuple[int, ...] = shape) -> Any:
            batch, tokens, *heads, size = shape
            q, k, *grads = (t(batch, tokens, count, size).transpose(1, 2) for count in heads * 2)
            angles = t(1, tokens, size // 2).tile(2)
            return [q.requires_grad_(), k.requires_grad_(), angles.cos(), angles.sin()], grads

        yield _Problem("{} x {} x ({} + {}) x {}".format(*shape), make)


_SECTIONS = (16, 24, 24)


def _mrope(q: Tensor, k: Tensor, table: Tensor, positions: Tensor, *gathered: Tensor) -> Any:
    return flag_gems.mrope(q, k, table, positions, *_SECTIONS, 128, 128)


def _liger_mrope(q: Tensor, k: Tensor, table: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """It is given each token's angles, which ours has to look up."""
    _liger("qwen2vl_mrope")(*[x.view(1, len(x), -1, 128).transpose(1, 2) for x in (q, k)], cos, sin, _SECTIONS)
    return q, k


@_compare("mrope, forward only", _mrope, None, _liger_mrope)
def _mrope_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    tokens = 8 if tiny else 16384

    def make() -> Any:
        angles, positions = t(4096, 64), t.indices(4096, 3, tokens)
        halves = angles.cos(), angles.sin()
        gathered = [each[positions].tile(2)[:, None] for each in halves]
        return [t(tokens, 28 * 128), t(tokens, 4 * 128), torch.cat(halves, 1), positions, *gathered], []

    yield _Problem(f"{tokens} x (28 + 4) x 128", make)


def _gated_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for m, n in [(8, 8192)] if tiny else [(8192, 8192), (4095, 14336)]:
        yield _Problem(f"{m} x {n}", lambda m=m, n=n: ([t(m, n, grad=True), t(m, n, grad=True)], [t(m, n)]))  # type: ignore


_compare(
    "swiglu",
    lambda gate, up: flag_gems.silu_and_mul(gate, up),
    lambda gate, up: F.silu(gate) * up,
    lambda gate, up: _liger("swiglu")(gate, up),
)(_gated_problems)

_compare(
    "geglu",
    lambda gate, up: flag_gems.gelu_and_mul(gate, up, "tanh"),
    lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    lambda gate, up: _liger("geglu")(gate, up),
)(_gated_problems)


@_compare(
    "cross_entropy",
    lambda x, target: flag_gems.cross_entropy_loss(x, target),
    lambda x, target: F.cross_entropy(x.float(), target),
    lambda x, target: _liger("cross_entropy")(x, target),
)
def _loss_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for m, n in [(8, 32000)] if tiny else [(4096, 128256), (8192, 32000), (4099, 50257)]:

        def make(m: int = m, n: int = n) -> Any:
            return [t(m, n, grad=True), t.indices(n, m)], [torch.ones((), device=t.device, dtype=t.dtype)]

        yield _Problem(f"{m} x {n}", make)


@_compare(
    "linear_cross_entropy",
    lambda x, weight, target: flag_gems.fused_linear_cross_entropy(x, weight, target),
    lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    lambda x, weight, target: _liger("fused_linear_cross_entropy")(x, weight, target),
)
def _linear_loss_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for m, k, n in [(8, 256, 4096)] if tiny else [(8192, 2048, 128256), (4099, 4096, 32000)]:

        def make(m: int = m, k: int = k, n: int = n) -> Any:
            weight = (t(n, k) * k**-0.5).requires_grad_()
            return [t(m, k, grad=True), weight, t.indices(n, m)], [torch.ones((), device=t.device)]

        yield _Problem(f"{m} x {k} x {n}", make, 6 * m * k * n)


def _eager_experts(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """As transformers runs them by default: sorted, with PyTorch's grouped product."""
    sorted_ids, order = ids.flatten().sort()
    ends = torch.histc(sorted_ids.int(), len(w1), 0, len(w1) - 1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends).chunk(2, -1)
    y = F.grouped_mm(F.silu(gate) * up, w2.mT, offs=ends)[order.argsort()]
    return (y.view(*ids.shape, -1) * weights[..., None]).sum(1)


def _liger_experts(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return importlib.import_module("liger_kernel.ops").LigerFusedMoEFunction.apply(x, w1, w2, ids.int(), weights)


@_compare("moe_experts", lambda *args: flag_gems.moe_experts(*args), _eager_experts, _liger_experts)
def _expert_problems(t: Tensors, tiny: bool) -> Iterator[_Problem]:
    for shape in [(8, 8, 128, 2048, 768)] if tiny else [(8192, 8, 128, 2048, 768), (4099, 2, 8, 4096, 3584)]:

        def make(shape: tuple[int, ...] = shape) -> Any:
            tokens, k, experts, hidden, inner = shape
            w1, w2 = t(experts, 2 * inner, hidden) * hidden**-0.5, t(experts, hidden, inner) * inner**-0.5
            weights, ids = t(tokens, experts).softmax(1).topk(k)
            return [*(each.requires_grad_() for each in (t(tokens, hidden), w1, w2, weights)), ids], [t(tokens, hidden)]

        flops = 18 * math.prod(shape) / shape[2]
        yield _Problem("{} tokens, {} of {} experts, {} x {}".format(*shape), make, flops)
