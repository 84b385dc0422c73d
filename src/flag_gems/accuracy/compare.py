"""How close a result must be: to the float64 reference, by about the error that stock itself makes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

# Rounding of the result, and for float32 and float64 a few steps of arithmetic before it.
ROUNDING = {
    torch.float8_e5m2: 2**-3,
    torch.float8_e4m3fn: 2**-4,
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 2e-6,
    torch.float64: 1e-13,
}
_MOST_TO_FETCH = 200_000  # elements; more are compared faster where they are


def fetch(groups: Sequence[Sequence[torch.Tensor]]) -> Sequence[Sequence[torch.Tensor]]:
    """Small tensors moved to the CPU in one copy. Processes that share a GPU take turns, so each wait is long."""
    remote = [each for group in groups for each in group if not each.is_cpu and not each.is_meta and each.numel()]
    if not remote or sum(each.numel() for each in remote) > _MOST_TO_FETCH:
        return groups
    remote.sort(key=lambda each: -each.itemsize)  # which keeps each one aligned
    parts = torch.cat([_bytes(each) for each in remote]).cpu().split([each.numel() * each.itemsize for each in remote])
    local = {id(each): part.view(each.dtype).view(each.shape) for each, part in zip(remote, parts)}
    return [[local.get(id(each), each) for each in group] for group in groups]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_neg().resolve_conj().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _quantile(values: torch.Tensor, share: float) -> float:
    """Of the finite magnitudes, from a sample."""
    sample = values.detach().reshape(-1)[:: values.numel() // 4096 | 1].double().abs().cpu()
    sample = sample[sample.isfinite()]
    return sample.quantile(share).item() if len(sample) else 0.0


def cancellation(inputs: Sequence[torch.Tensor], result: torch.Tensor) -> float:
    """The error of accumulating `inputs` in another order, which remains when the terms cancel."""
    floats = [each for each in inputs if each.is_floating_point() and each.numel()]
    if not floats:
        return 0.0
    terms = max(each.numel() for each in floats) / max(result.numel(), 1)
    epsilon = 2.3e-16 if all(each.dtype is torch.float64 for each in (*floats, result)) else 1.2e-7
    return 4 * epsilon * max(_quantile(each, 0.5) for each in floats) * math.sqrt(max(terms, 1))


def assert_accurate(
    ours: torch.Tensor, stock: torch.Tensor, exact: torch.Tensor, floor: float = 0.0, tolerance: float = 1.0
) -> None:
    """Integers must equal stock's. `floor` is an absolute error to allow on top."""
    if not ours.numel():
        return
    stock, exact = stock.to(ours.device), exact.to(ours.device)
    if ours.is_complex():  # a part may be the difference of terms as large as the other part
        floor += ROUNDING[ours.dtype.to_real()] * _quantile(exact.abs(), 0.99)
        ours, stock, exact = (torch.view_as_real(each.resolve_conj()) for each in (ours, stock, exact))
    if ours.dtype in ROUNDING:
        relative, smallest = ROUNDING[ours.dtype], torch.finfo(ours.dtype).tiny * torch.finfo(ours.dtype).eps
        ours, stock, exact = ours.double(), stock.double(), exact.double()
        stock_error = (stock - exact).abs().nan_to_num(0, 0)
        spread = relative * _quantile(exact, 0.5) + 4 * _quantile(stock_error, 0.75) + floor + smallest
        allowed = tolerance * (relative * exact.abs() + spread) + 2 * stock_error
        good = ((ours - exact).abs() <= allowed) & exact.isfinite() & stock.isfinite()
        good |= (ours == stock) | (ours == exact) | (ours.isnan() & stock.isnan())
        # Where only one of the two overflowed, either answer will do.
        good |= ~stock.isfinite() & exact.isfinite() & ((ours - exact).abs() <= allowed)
        good |= ~exact.isfinite() & stock.isfinite() & ((ours - stock).abs() <= relative * stock.abs() + spread)
    else:
        good = (ours == stock) | ((ours != ours) & (stock != stock))
    if not good.all():
        wrong = (~good).nonzero()
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {good.numel()} elements are off; at {list(at)}: "
            f"ours {ours[at].item()!r}, stock {stock[at].item()!r}, float64 {exact[at].item()!r}"
        )


def assert_same_layout(ours: torch.Tensor, stock: torch.Tensor, strides: bool) -> None:
    for what in ("dtype", "shape", "device"):
        if getattr(ours, what) != getattr(stock, what):
            raise AssertionError(f"{what} is {getattr(ours, what)}, stock's is {getattr(stock, what)}")
    if strides and ours.numel() and any(n > 1 and a != b for n, a, b in zip(ours.shape, ours.stride(), stock.stride())):
        raise AssertionError(f"strides are {ours.stride()}, stock's are {stock.stride()}")


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and (not a.numel() or torch.equal(_bytes(a), _bytes(b)))
