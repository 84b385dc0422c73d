"""The suite `random`: calls drawn from a seed, which show the shapes and layouts that nobody has tuned for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flag_gems.accuracy import in_norm
from flag_gems.benchmark.case import Case, Kind
from flag_gems.benchmark.random_operands import FLOATS, NUMBERS, Draw, Operand, distinct_indices, indices, strided
from flag_gems.harness.tensors import Tensors

SUITE = "random"
_CALLS_OF_EACH = 8
_MOST_SORTED = 2**24

aten = torch.ops.aten


class Call(NamedTuple):
    run: Callable[..., Any]  # takes the operands, and then the arguments
    operands: Sequence[Operand]
    arguments: Sequence[Any] = ()
    check: Callable[[Any, Any], bool] | None = None


def _same_values(ours: Any, stock: Any) -> bool:
    """Ties may be in another order."""
    return torch.equal(ours[0], stock[0])


def _roughly(ours: Tensor, stock: Tensor) -> bool:
    """For sums that stock rounds to a half type at every step, or adds in any order."""
    return in_norm.error_in_norm(ours, stock) < (0.02 if ours.itemsize > 2 else 0.5)


def _unary(run: Any, dtypes: dict, d: Draw) -> Call:
    return Call(run, [d.tensor(d.shape(), d.dtype(dtypes))])


def _binary(run: Any, dtypes: dict, d: Draw) -> Call:
    shape, dtype = d.shape(), d.dtype(dtypes)
    return Call(run, [d.tensor(shape, dtype), d.beside(shape, dtype)])


def _alike(run: Any, d: Draw) -> Call:
    shape, dtype = d.shape(), d.dtype()
    return Call(run, [d.tensor(shape, dtype), d.tensor(shape, dtype)])


def _along(run: Any, dtypes: dict, d: Draw, check: Any = None, **limits: Any) -> Call:
    shape = d.shape(**limits)
    return Call(run, [d.tensor(shape, d.dtype(dtypes))], [d.randrange(len(shape))], check)


def _over(run: Any, dtypes: dict, d: Draw) -> Call:
    """Mostly one dim, and else several or all."""
    shape = d.shape()
    dims = sorted(d.sample(range(len(shape)), 1 if d.random() < 0.7 else d.randint(1, len(shape))))
    return Call(run, [d.tensor(shape, d.dtype(dtypes))], [dims])


def _where(d: Draw) -> Call:
    shape, dtype = d.shape(), d.dtype(NUMBERS)
    return Call(
        lambda x, y, mask: x.where(mask, y), [d.tensor(shape, dtype), *map(d.beside, [shape] * 2, (dtype, torch.bool))]
    )


def _addcmul(d: Draw) -> Call:
    shape, dtype = d.shape(), d.dtype()
    return Call(torch.addcmul, [d.tensor(shape, dtype), d.beside(shape, dtype), d.beside(shape, dtype)])


def _masked_fill(d: Draw) -> Call:
    shape = d.shape()
    return Call(torch.masked_fill, [d.tensor(shape, d.dtype()), d.beside(shape, torch.bool)], [-1.0])


def _cast(d: Draw) -> Call:
    source, target = d.sample(list(FLOATS), 2)
    return Call(Tensor.to, [d.tensor(d.shape(), source)], [target])


def _permute(d: Draw) -> Call:
    shape = d.shape((2, 3, 4, 5))
    while (order := d.sample(range(len(shape)), len(shape))) == sorted(order):
        pass
    return Call(lambda x, order: x.permute(order).contiguous(), [strided(shape, d.dtype(NUMBERS))], [order])


def _join(run: Any, d: Draw) -> Call:
    count, dtype = d.choice([2, 2, 2, 3, 4, 8]), d.dtype(NUMBERS)
    shape = d.shape(most=2**25 // count)
    pieces = [d.tensor(shape, dtype)] * count if d.random() < 0.7 else [d.tensor(shape, dtype) for _ in range(count)]
    dim = d.randrange(len(shape) + (run is torch.stack))
    return Call(lambda *given: run(given[:-1], given[-1]), pieces, [dim])


def _repeat(d: Draw) -> Call:
    shape = d.shape(most=2**23)
    times = [1] * len(shape)
    times[d.randrange(len(shape))] = d.randint(2, 5)
    return Call(Tensor.repeat, [d.tensor(shape, d.dtype())], [times])


def _pad(d: Draw) -> Call:
    shape = d.shape(most=2**23)
    widths = [d.randint(0, 3) for _ in range(2 * d.randint(1, min(len(shape), 2)) - 1)]
    return Call(F.pad, [d.tensor(shape, d.dtype())], [[*widths, 1]])


def _triangle(d: Draw) -> Call:
    return Call(d.choice([torch.tril, torch.triu]), [d.tensor(d.shape((2, 3, 4)), d.dtype())])


def _by_slices(run: Any, d: Draw, *, writes: bool = False, repeats: bool = True) -> Call:
    shape, dtype = d.shape(most=2**24), d.dtype()
    dim = d.choice([0, d.randrange(len(shape))])
    count = d.size(max(shape[dim] / 8, 1), shape[dim] * (2 if repeats else 1))
    operands = [d.tensor(shape, dtype), (indices if repeats else distinct_indices)(shape[dim], count)]
    if writes:
        operands.append(d.tensor((*shape[:dim], count, *shape[dim + 1 :]), dtype))
    return Call(run, operands, [dim])


def _accumulate(x: Tensor, index: Tensor, values: Tensor, dim: int) -> Tensor:
    return aten.index_put(x, [*[None] * dim, index], values, True)


def _by_elements(run: Any, d: Draw, *, writes: bool = False) -> Call:
    shape, dtype = d.shape(most=2**24), d.dtype()
    dim = d.randrange(len(shape))
    taken = (*shape[:dim], d.size(max(shape[dim] / 8, 1), shape[dim]), *shape[dim + 1 :])
    return Call(run, [d.tensor(shape, dtype), indices(shape[dim], *taken), *[d.tensor(taken, dtype)] * writes], [dim])


def _embedding(d: Draw, *, backward: bool = False) -> Call:
    width, dtype = d.choice([d.size(4, 4096), 8 * d.size(1, 512)]), d.dtype()
    words, tokens = d.size(16, min(2**25 // width, 200_000)), d.size(64, 2**24 // width)
    if not backward:
        return Call(F.embedding, [indices(words, tokens), strided((words, width), dtype)])
    operands = [strided((tokens, width), dtype), indices(words, tokens)]
    return Call(aten.embedding_dense_backward, operands, [words, -1, False], _roughly)


def _topk(d: Draw) -> Call:
    shape = d.shape(most=_MOST_SORTED)
    dim = d.choice([len(shape) - 1, d.randrange(len(shape))])
    return Call(torch.topk, [d.tensor(shape, d.dtype())], [d.size(1, min(shape[dim], 256)), dim], _same_values)


def _softmax_backward(d: Draw) -> Call:
    shape, dtype = d.shape(), d.dtype()
    operands = [d.tensor(shape, dtype), strided(shape, dtype)]
    return Call(aten._softmax_backward_data, operands, [d.choice([-1, d.randrange(len(shape))]), dtype])


def _row_norm(run: Any, parameters: int, d: Draw) -> Call:
    shape, dtype = d.shape((2, 3)), d.dtype()
    operands = [d.tensor(shape, dtype), *[strided(shape[-1:], dtype)] * parameters]
    return Call(lambda x, *others: run(x, x.shape[-1:], *others), operands)


def _layer_norm_backward(d: Draw) -> Call:
    def run(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
        return aten.native_layer_norm_backward(grad, x, x.shape[-1:], mean, rstd, weight, weight, [True] * 3)

    shape, dtype = d.shape((2, 3)), d.dtype()
    statistics = [strided((*shape[:-1], 1), torch.float32)] * 2
    return Call(run, [d.tensor(shape, dtype), d.tensor(shape, dtype), *statistics, strided(shape[-1:], dtype)])


def _group_norm(d: Draw) -> Call:
    shape, x = d.image(dtype := d.dtype())
    operands = [x, *[strided(shape[1:2], dtype)] * 2]
    return Call(
        lambda x, w, b, groups: F.group_norm(x, groups, w, b), operands, [math.gcd(shape[1], d.choice([8, 32]))]
    )


def _batch_norm(d: Draw) -> Call:
    shape, x = d.image(d.dtype())
    operands = [x, *[strided(shape[1:2], torch.float32)] * 2]
    return Call(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), operands)


def _on_image(run: Any, choices: Sequence[Sequence[Any]], d: Draw) -> Call:
    return Call(run, [d.image(d.dtype())[1]], d.choice(choices))


def _cross_entropy(d: Draw) -> Call:
    rows, classes = d.shape((2,))
    return Call(F.cross_entropy, [d.tensor((rows, classes), d.dtype()), indices(classes, rows)])


def _linear(d: Draw) -> Call:
    unit, dtype = d.choice([1, 8, 64]), d.dtype()
    m, n, k = d.size(1, 4096), *(unit * d.size(max(16 / unit, 1), 4096 / unit) for _ in range(2))
    return Call(F.linear, [strided((m, k), dtype), strided((n, k), dtype), *[strided((n,), dtype)] * d.randrange(2)])


def _bmm(d: Draw) -> Call:
    unit, dtype = d.choice([1, 8]), d.dtype()
    batch, m, n, k = d.size(2, 128), *(unit * d.size(max(4 / unit, 1), 512 / unit) for _ in range(3))
    return Call(torch.bmm, [strided((batch, m, k), dtype), strided((batch, k, n), dtype)])


def _of(family: Callable[..., Call], *first: Any, **options: Any) -> Callable[[Draw], Call]:
    return functools.partial(family, *first, **options)


FAMILIES: dict[str, Callable[[Draw], Call]] = {
    "add": _of(_binary, torch.add, NUMBERS),
    "mul": _of(_binary, torch.mul, NUMBERS),
    "div": _of(_binary, torch.div, FLOATS),
    "compare": _of(_binary, torch.gt, NUMBERS),
    "addcmul": _addcmul,
    "where": _where,
    "masked_fill": _masked_fill,
    "gelu": _of(_unary, F.gelu, FLOATS),
    "silu": _of(_unary, F.silu, FLOATS),
    "exp": _of(_unary, torch.exp, FLOATS),
    "tanh": _of(_unary, torch.tanh, FLOATS),
    "pow": _of(_unary, lambda x: x.pow(3), FLOATS),
    "clamp": _of(_unary, lambda x: x.clamp(-1, 1), NUMBERS),
    "gelu backward": _of(_alike, aten.gelu_backward),
    "cast": _cast,
    "permute": _permute,
    "copy_": _of(_alike, lambda x, y: torch.empty_like(x).copy_(y)),
    "cat": _of(_join, torch.cat),
    "stack": _of(_join, torch.stack),
    "repeat": _repeat,
    "flip": _of(_along, lambda x, dim: x.flip(dim), NUMBERS),
    "roll": _of(_along, lambda x, dim: x.roll(3, dim), FLOATS),
    "pad": _pad,
    "reflection_pad2d": _of(_on_image, F.pad, [([1] * 4, "reflect"), ([3] * 4, "reflect")]),
    "triangle": _triangle,
    "sum": _of(_over, torch.sum, NUMBERS),
    "mean": _of(_over, torch.mean, FLOATS),
    "prod": _of(_along, torch.prod, FLOATS),
    "amax": _of(_over, torch.amax, NUMBERS),
    "max": _of(_along, torch.max, NUMBERS),
    "argmax": _of(_along, torch.argmax, FLOATS),
    "norm": _of(_over, lambda x, dims: torch.linalg.vector_norm(x, dim=dims), FLOATS),
    "std": _of(_over, torch.std, FLOATS),
    "var_mean": _of(_over, torch.var_mean, FLOATS),
    "logsumexp": _of(_over, torch.logsumexp, {torch.bfloat16: 1, torch.float32: 1}),  # stock overflows in float16
    "count_nonzero": _of(_over, torch.count_nonzero, NUMBERS),
    "any": _of(_along, torch.any, {torch.bool: 1}),
    "cumsum": _of(_along, torch.cumsum, NUMBERS, check=_roughly, most=2**22),
    "cummax": _of(_along, torch.cummax, FLOATS, most=2**21),
    "softmax": _of(_along, torch.softmax, FLOATS),
    "log_softmax": _of(_along, torch.log_softmax, FLOATS),
    "softmax backward": _softmax_backward,
    "sort": _of(_along, torch.sort, NUMBERS, check=_same_values, most=_MOST_SORTED),
    "topk": _topk,
    "median": _of(_along, torch.median, FLOATS, check=_same_values, most=2**22),
    "index_select": _of(_by_slices, lambda x, index, dim: x.index_select(dim, index)),
    "index": _of(_by_slices, lambda x, index, dim: x[(*[slice(None)] * dim, index)]),
    "index_add": _of(_by_slices, lambda x, index, y, dim: x.index_add(dim, index, y), writes=True),
    "index_copy": _of(_by_slices, lambda x, index, y, dim: x.index_copy(dim, index, y), writes=True, repeats=False),
    "index_fill": _of(_by_slices, lambda x, index, dim: x.index_fill(dim, index, 1.0)),
    "index_put": _of(_by_slices, _accumulate, writes=True),
    "gather": _of(_by_elements, lambda x, index, dim: x.gather(dim, index)),
    "scatter": _of(_by_elements, lambda x, index, dim: x.scatter(dim, index, 1.0)),
    "scatter_add": _of(_by_elements, lambda x, index, y, dim: x.scatter_add(dim, index, y), writes=True),
    "embedding": _embedding,
    "embedding backward": _of(_embedding, backward=True),
    "layer_norm": _of(_row_norm, F.layer_norm, 2),
    "layer_norm backward": _layer_norm_backward,
    "rms_norm": _of(_row_norm, F.rms_norm, 1),
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "max_pool2d": _of(_on_image, F.max_pool2d, [(2,), (3, 2, 1)]),
    "avg_pool2d": _of(_on_image, F.avg_pool2d, [(2,), (3, 1, 1)]),
    "adaptive_avg_pool2d": _of(_on_image, F.adaptive_avg_pool2d, [(1,), (7,)]),
    "interpolate": _of(_on_image, F.interpolate, [(None, 2.0, "nearest"), (None, 1.5, "bilinear")]),
    "cross_entropy": _cross_entropy,
    "mse_loss": _of(_alike, F.mse_loss),
    "linear": _linear,
    "bmm": _bmm,
}


def _case(call: Call, t: Tensors) -> Case:
    label = ", ".join([*(each.label for each in call.operands), *map(str, call.arguments)])

    def run(*operands: Tensor) -> Any:
        return call.run(*operands, *call.arguments)

    return Case(label, lambda: [each.make(t) for each in call.operands], run, check=call.check, is_brief=True)


def _cases(name: str, seed: int, t: Tensors) -> Iterator[Case]:
    """Each family has its own stream of numbers, so that adding one leaves the others' calls as they are."""
    draw = Draw(f"{name} {seed}")
    return (_case(FAMILIES[name](draw), t) for _ in range(_CALLS_OF_EACH))


def kinds(seed: int) -> list[Kind]:
    return [Kind(f"{SUITE} {name}", SUITE, functools.partial(_cases, name, seed)) for name in FAMILIES]
