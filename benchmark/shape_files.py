"""Cases at a user's own shapes, from a file in FlagGems' form: `op: {shapes: [[...]], shape_desc: "M, N"}`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from flag_gems.benchmark.case import SUITE_OF_SHAPE_FILES, Case, Kind
from flag_gems.harness.calls import tensors_in
from flag_gems.harness.tensors import Tensors
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.dispatch.names import keys_by_name
from flag_gems.runtime.observe import notices
from flag_gems.runtime.planning.schema import Role
from flag_gems.runtime.storage.yaml_files import Items, Table, read_yaml

_BACKWARD = " backward"


class _Recipe(NamedTuple):
    families: tuple[str, ...]  # the entries that give its shapes if it has none of its own, the first one first
    run: Callable[..., Any]
    make: Callable[..., Sequence[Any]] = lambda t, *shape: [t(*shape)]
    sizes: str = ""  # what the numbers of a shape are, if there has to be a certain count of them
    flops: Callable[..., float] = lambda *shape: 0


def _matmul(run: Callable[..., Any], make: Callable[..., Sequence[Any]], batched: bool = False) -> _Recipe:
    return _Recipe(
        ("BlasBenchmark",), run, make, "B, M, N, K", lambda b, m, n, k: 2 * m * n * k * (b if batched else 1)
    )


def _convolution(t: Tensors, n: int, c: int, h: int, w: int, o: int, *rest: int) -> Sequence[Any]:
    kh, kw, stride, padding, groups = rest
    return t(n, c, h, w), t(o, c // groups, kh, kw), None, stride, padding, 1, groups


def _convolution_flops(n: int, c: int, h: int, w: int, o: int, *rest: int) -> float:
    *window, stride, padding, groups = rest
    taps = (((size + 2 * padding - k) // max(stride, 1) + 1) * k for size, k in zip((h, w), window))
    return 2 * n * o * c / max(groups, 1) * math.prod(taps)


def _along_dim_1(name: str) -> Callable[[torch.Tensor], Any]:
    return lambda x: getattr(torch, name)(x, min(1, x.ndim - 1))


def _normalised(t: Tensors, *shape: int) -> Sequence[Any]:
    return t(*shape), shape[1:], t(*shape[1:])


_ANY = ("Benchmark",)
_POINTWISE, _REDUCTION = ("UnaryPointwiseBenchmark", *_ANY), ("UnaryReductionBenchmark", *_ANY)
_ROWS, _NORM = ("GenericBenchmark2DOnly", *_ANY), ("NormBenchmark",)
_REDUCTIONS = "all amax amin any argmax argmin log_softmax logsumexp max mean min prod softmax std sum var var_mean"
_RECIPES = {
    **{name: _Recipe(_REDUCTION, _along_dim_1(name)) for name in _REDUCTIONS.split()},
    **{name: _Recipe(_ROWS, _along_dim_1(name)) for name in ("cumsum", "cummax", "cummin")},
    "vector_norm": _Recipe(_REDUCTION, torch.linalg.vector_norm),
    "sort": _Recipe(_ROWS, lambda x: x.sort().values),
    "topk": _Recipe(_ROWS, lambda x: x.topk(min(5, x.shape[-1])).values),
    "triu": _Recipe(_ROWS, torch.triu),
    "diag": _Recipe((), torch.diag),
    "glu": _Recipe((), F.glu),
    "dropout": _Recipe(_POINTWISE, F.dropout),
    "cat": _Recipe(("ConcatBenchmark",), lambda *parts: torch.cat(parts), lambda t, *s: [t(*s) for _ in range(3)]),
    "stack": _Recipe(("ConcatBenchmark",), lambda *parts: torch.stack(parts), lambda t, *s: [t(*s) for _ in range(3)]),
    "repeat": _Recipe(("TensorRepeatBenchmark",), lambda x: x.repeat([2] * x.ndim)),
    "embedding": _Recipe(("EmbeddingBenchmark",), F.embedding, lambda t, m, n: (t.indices(m, m), t(m, n)), "M, N"),
    "index_select": _Recipe(
        ("TensorSelectBenchmark",), torch.index_select, lambda t, m, n: (t(m, n), 0, t.indices(m, m)), "M, N"
    ),
    "gather": _Recipe(
        ("TensorSelectBenchmark",), torch.gather, lambda t, m, n: (t(m, n), 1, t.indices(n, m, n)), "M, N"
    ),
    "cross_entropy_loss": _Recipe(_ROWS[:1], F.cross_entropy, lambda t, m, n: (t(m, n), t.indices(n, m)), "M, N"),
    "layer_norm": _Recipe(_NORM, F.layer_norm, _normalised),
    "rms_norm": _Recipe(_NORM, F.rms_norm, _normalised),
    "group_norm": _Recipe(_NORM, F.group_norm, lambda t, n, c, *rest: (t(n, c, *rest), max(c // 2, 1), t(c), t(c))),
    "batch_norm": _Recipe(_NORM, F.batch_norm, lambda t, n, c, *rest: (t(n, c, *rest), None, None, t(c), t(c), True)),
    "upsample_nearest2d": _Recipe(("UpsampleBenchmark",), functools.partial(F.interpolate, scale_factor=2)),
    "mm": _matmul(torch.mm, lambda t, b, m, n, k: (t(m, k), t(k, n))),
    "addmm": _matmul(torch.addmm, lambda t, b, m, n, k: (t(m, n), t(m, k), t(k, n))),
    "linear": _matmul(F.linear, lambda t, b, m, n, k: (t(m, k), t(n, k))),
    "bmm": _matmul(torch.bmm, lambda t, b, m, n, k: (t(b, m, k), t(b, k, n)), True),
    "baddbmm": _matmul(torch.baddbmm, lambda t, b, m, n, k: (t(b, m, n), t(b, m, k), t(b, k, n)), True),
    "mv": _Recipe(_ROWS[:1], torch.mv, lambda t, m, n: (t(m, n), t(n)), "M, N", lambda m, n: 2 * m * n),
    "outer": _Recipe((), torch.outer, lambda t, m, n: (t(m), t(n)), "M, N"),
    "dot": _Recipe((), torch.dot, lambda t, m: (t(m), t(m)), "M"),
    "vdot": _Recipe((), torch.vdot, lambda t, m: (t(m), t(m)), "M"),
    "conv2d": _Recipe(
        ("ConvBenchmark",), F.conv2d, _convolution, "N, C, H, W, O, KH, KW, stride, padding, groups", _convolution_flops
    ),
    "scaled_dot_product_attention": _Recipe(
        ("AttentionBenchmark",),
        F.scaled_dot_product_attention,
        lambda t, *shape: [t(*shape) for _ in range(3)],
        "B, H, L, D",
        lambda b, h, length, d: 4 * b * h * length**2 * d,
    ),
}


def _pointwise(name: str) -> _Recipe | None:
    """Any pointwise op of ours that needs nothing but tensors."""
    get_backend_state().load()
    for schema in (schema_for(key) for key in keys_by_name().get(name, ()) if key.partition(".")[0] == name):
        needed = [(each, role) for each, role, must in zip(schema.names, schema.roles, schema.required) if must]
        if torch.Tag.pointwise in schema.overload.tags and all(role is Role.TENSOR for _, role in needed):
            if not schema.destinations or schema.in_place:
                are_masks = [each in ("condition", "mask") for each, _ in needed]
                return _Recipe(_POINTWISE, schema.overload, functools.partial(_operands, are_masks))
    return None


def _operands(are_masks: Sequence[bool], t: Tensors, *shape: int) -> Sequence[Any]:
    return [(t.of(torch.bool) if is_mask else t)(*shape) for is_mask in are_masks]


def _backward(case: Case) -> Case:
    """The gradients of all floating-point inputs. The forward pass is part of making the inputs."""

    def make() -> Sequence[Any]:
        inputs = case.make()
        leaves = [each.requires_grad_() for each in tensors_in(inputs) if each.is_floating_point()]
        result = tensors_in(case.run(*inputs))[0]
        return functools.partial(torch.autograd.grad, result, retain_graph=True), leaves, torch.randn_like(result)

    return replace(case, make=make, run=lambda backward, *operands: backward(*operands), flops=2 * case.flops)


def _cases(name: str, recipe: _Recipe, shapes: Sequence[Sequence[int]], t: Tensors) -> Iterator[Case]:
    for shape in shapes:
        make = functools.partial(recipe.make, t, *shape)
        case = Case(" x ".join(map(str, shape)), make, recipe.run, recipe.flops(*shape))
        yield _backward(case) if name.endswith(_BACKWARD) else case


def _shapes(entries: Table, source: str, name: str, recipe: _Recipe) -> list[list[int]]:
    shapes = entries[source].folded().get("shapes") if isinstance(entries[source], Table) else None
    if not isinstance(shapes, Items) or not shapes:
        raise entries.error("expected a list called `shapes`, such as [[64, 64], [4096, 4096]]", source)
    checked = []
    for position, shape in enumerate(shapes):
        if not (isinstance(shape, list) and shape and all(type(size) is int and size >= 0 for size in shape)):
            raise shapes.error(f"{shape!r} is not a list of sizes", position)
        if recipe.sizes == "B, M, N, K" and len(shape) == 3:
            shape = [1, *shape]
        if recipe.sizes and len(shape) != len(recipe.sizes.split()):
            raise shapes.error(f"a shape of {name} is [{recipe.sizes}], which {shape} is not", position)
        checked.append(shape)
    return checked


def read_kinds(path: str, names: Sequence[str]) -> list[Kind]:
    """Of the named ops. Without names, of those that the file names, and of those in the families that it names."""
    entries = read_yaml(path)
    if not isinstance(entries, Table) or not entries:
        raise ValueError(f"{path}: expected entries such as `softmax: {{shapes: [[4096, 4096]]}}`")
    kinds, used = [], set()
    for name in dict.fromkeys(names or (*entries, "add", "gelu", *_RECIPES)):  # these two stand for the pointwise ops
        op = name.removesuffix(_BACKWARD)
        recipe = _RECIPES.get(op) or _pointwise(op)
        sources = [each.lower() for each in (name, op, *recipe.families)] if recipe else []
        if recipe and (source := next((each for each in sources if each in entries), None)):
            shapes = _shapes(entries, source, op, recipe)
            kinds.append(Kind(name, SUITE_OF_SHAPE_FILES, functools.partial(_cases, name, recipe, shapes)))
            used.update(sources)
        elif names and recipe:
            raise ValueError(f"{path}: has no shapes for {name}, under {' or '.join((name, *recipe.families))}")
        elif names:
            raise ValueError(f"a shape file cannot time {name!r}, but any pointwise op, and {', '.join(_RECIPES)}")
    if not kinds:
        raise ValueError(f"{path}: names no op that can be timed: any pointwise op, and {', '.join(_RECIPES)}")
    if not names and (unused := [each for each in entries if each not in used]):
        notices.warn(f"{path}: there is no benchmark for {', '.join(unused)}")
    return kinds
