"""The calls that stock may serve while their kernel is compiled."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import flag_gems
from flag_gems.runtime.background import same_bits
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.declare import DECLARED, schema_for
from flag_gems.runtime.planning.describe import describe

aten = torch.ops.aten
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WITH_TWO_DTYPES = ("to", "cat", "add tensor", "mul tensor", "div tensor", "lt tensor", "mixed alpha", "mixed where")


def _values(dtype, seed):
    """Half of them ordinary, and half any bits at all: NaN, infinities, subnormals and the largest integers."""
    generator = torch.Generator().manual_seed(seed)
    ordinary = (torch.randn(128, 512, generator=generator) * 3).to(dtype)
    if dtype is torch.bool:
        return torch.rand(256, 512, generator=generator) < 0.5
    any_bits = torch.randint(256, (128, 512 * dtype.itemsize), generator=generator, dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0], dtype=dtype)
        any_bits[:4] = special[torch.randint(len(special), (4, 512), generator=generator)]
    return torch.cat((ordinary, any_bits))


def _calls(x, y, device):
    """`y` has another dtype in some."""
    rows, mask = torch.arange(255, -1, -3, device=device), _values(torch.bool, 2).to(device)
    binary = "add sub rsub mul div eq ne lt le gt ge logical_and logical_or bitwise_and bitwise_or".split()
    for name in binary:
        for label, other in {"tensor": y, "float": 0.3, "int": 7, "0-dim": y[0, 0], "host": y[0, 0].cpu()}.items():
            if label == "tensor" or (y.dtype is x.dtype and name in ("add", "rsub", "mul", "div", "lt")):
                yield f"{name} {label}", lambda name=name, other=other: getattr(torch, name)(x, other)
    for name in ("add", "sub", "mul", "div", "lt") if y.dtype is x.dtype else ():
        yield f"{name} host first", lambda name=name: getattr(torch, name)(y[9, 9].cpu(), x)
        yield f"{name} 0-dim first", lambda name=name: getattr(torch, name)(y[9, 9], x)
    yield "mixed alpha", lambda: torch.add(x, y, alpha=3)
    yield "mixed where", lambda: torch.where(mask, x, y)
    yield "to", lambda: x.to(y.dtype, copy=True)
    yield "copy", lambda: torch.empty_like(y).copy_(x)
    yield "cat", lambda: torch.cat((x, y))
    yield "add_", lambda: x.clone().add_(y)
    if y.dtype is not x.dtype:
        return
    for name in ("add", "sub", "rsub"):
        yield f"{name} alpha", lambda name=name: getattr(torch, name)(x, y, alpha=0.3)
        yield f"{name} strided alpha", lambda name=name: getattr(torch, name)(x[:, ::2], y[:, 1::2], alpha=0.3)
        yield f"{name} host first alpha", lambda name=name: getattr(torch, name)(y[9, 9].cpu(), x, alpha=0.3)
        yield f"{name} number alpha", lambda name=name: getattr(torch, name)(x, 0.7, alpha=0.3)
    for name in "isnan isinf logical_not bitwise_not tril triu".split():
        yield name, lambda name=name: getattr(torch, name)(x)
    yield "threshold_backward", lambda: aten.threshold_backward(x, y, 0)
    yield "where", lambda: torch.where(mask, x, y)
    yield "masked_fill", lambda: x.masked_fill(mask, 0.3)
    yield "fill", lambda: torch.empty_like(x).fill_(0.3)
    yield "zero", lambda: torch.empty_like(x).zero_()
    yield "pad", lambda: F.pad(x, (1, 2), value=0.3)
    yield "stack", lambda: torch.stack((x, y))
    yield "slice_backward", lambda: aten.slice_backward(x, (256, 520), 1, 3, 515, 1)
    yield "select_backward", lambda: aten.select_backward(x, (2, 256, 512), 0, 1)
    yield "repeat", lambda: x.repeat(2, 1)
    yield "roll", lambda: x.roll(3, 1)
    yield "flip", lambda: x.flip(0)
    yield "embedding", lambda: F.embedding(rows, x)
    yield "gather", lambda: x.gather(1, rows.expand(256, -1))
    yield "index", lambda: x[rows]
    yield "index_select", lambda: x.index_select(1, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", same_bits.DTYPES, ids=str)
def test_what_stock_may_serve_has_our_bits(device, dtype):
    differing = []
    for other in same_bits.DTYPES:
        x, y = _values(dtype, 0).to(device), _values(other, 1).to(device)
        for label, run in _calls(x, y, device):
            if other is not dtype and label not in _WITH_TWO_DTYPES:
                continue
            try:
                expected = run()
            except (RuntimeError, TypeError):  # such as the difference of bools
                continue
            with flag_gems.use_gems(policy="triton"):
                result = run()
            wrong = result.view(_BITS[result.itemsize]) != expected.view(_BITS[result.itemsize])
            if wrong.any():
                differing.append(
                    f"{label} with {other}: {int(wrong.sum())}, {result[wrong][0]} for {expected[wrong][0]}"
                )
    assert not differing, "\n".join(differing)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", same_bits.INTEGERS, ids=str)
def test_stocks_sort_of_integers_is_stable_where_it_may_serve(device, dtype):
    x = _values(dtype, 0).to(device)  # its first half is full of ties
    for lines in (x[:, : same_bits.LONGEST_UNSTABLE_SORT + 1], x[:, :100], x, x.T, x.view(-1, 4096), x.flatten()):
        for descending in (False, True):
            expected = lines.cpu().sort(descending=descending, stable=True)
            assert all(map(torch.equal, (each.cpu() for each in lines.sort(descending=descending)), expected))


def test_stock_may_serve_a_sum_or_a_long_sort_only_of_integers():
    def may_serve(key, x, *arguments):
        call = describe(schema_for(key), [x, *arguments], "cuda", pretend=True)
        planned = Planned(key, call, True, dict(routing=True), False)
        return same_bits.stock_may_serve(planned, SimpleNamespace(has_stocks_bits=True))

    x = torch.empty(32, 33, dtype=torch.int64)
    assert may_serve("sum", x, None) and may_serve("sort.stable", x, False, -1, False)
    assert not may_serve("sum", x, torch.float32) and not may_serve("sum", x.float(), None)
    assert not may_serve("sort.stable", x, False, 0, False) and not may_serve("sort", x.float(), 1, False)


def test_the_ops_that_stock_may_serve_exist():
    assert same_bits.OPS | same_bits.INTEGER_OPS <= {each.name for each in DECLARED.values()}
