"""Cases for linear attention and state spaces, and for the convolution and the gated norm around them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from flag_gems.fused.recurrence import reference
from flag_gems.harness.calls import AtenCall
from flag_gems.harness.tensors import Tensors
from flag_gems.testing.cases.fused.layers import own
from flag_gems.testing.hooks import Cases, cases, comparison

TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-5}  # of the error's norm, relative


def operands(t: Tensors, batch: int, length: int, heads: tuple[int, int], dims: tuple[int, int], kda: bool) -> Any:
    """q, k, v, g and beta. The first three are slices of one projection."""
    widths = [heads[0] * dims[0]] * 2 + [heads[1] * dims[1]]
    q, k, v = (t(batch, length, sum(widths)) / 4).split(widths, 2)
    g = F.logsigmoid(t.of(torch.float32)(batch, length, heads[1], *dims[:kda]) + 2)
    q, k, v = (
        q.unflatten(2, (heads[0], dims[0])),
        k.unflatten(2, (heads[0], dims[0])),
        v.unflatten(2, (heads[1], dims[1])),
    )
    return q, k, v, g, t(batch, length, heads[1]).sigmoid()


@comparison("flag_gems::chunked_recurrence", "flag_gems::chunked_recurrence_backward")
def in_norm(call: AtenCall, ours: Any, stock: Any, exact: Any) -> None:
    """The matmuls' operands have v's dtype, which therefore bounds the float32 results' accuracy too."""
    for position, (mine, wanted) in enumerate(zip(ours, exact, strict=True)):
        error = (mine.cpu().double() - wanted.cpu()).norm() / wanted.norm().cpu().clamp(min=1e-30)
        assert error <= TOLERANCES[ours[0].dtype], f"result {position}: relative error {error:.1e}"


@cases("chunked_recurrence")
def chunks(t: Tensors) -> Cases:
    chunk, wide = 64 if t.dtype.itemsize == 2 else 16, t.of(torch.float32)
    bounds = torch.tensor([0, 3, 3, chunk + 9], device=t.device)
    for shape, cu_seqlens, has_states, delta in (
        ((1, chunk + 5, (1, 1), (128, 128), False), None, False, True),
        ((1, chunk + 9, (1, 2), (24, 12), False), bounds, True, True),
        ((2, chunk + 5, (1, 2), (16, 16), False), None, True, False),
        ((1, chunk + 5, (1, 1), (32, 16), True), None, True, True),
    ):
        inputs = operands(t, *shape)
        state = (shape[0] if cu_seqlens is None else 3, shape[2][1], *shape[3])
        saves = reference.chunk_size(*inputs[2:4])
        arguments: Any = (*inputs, wide(*state) if has_states else None, cu_seqlens, 0.5, delta, delta, saves)
        yield own("chunked_recurrence", *arguments)
        saved = reference.chunked(*arguments)[2:]
        grads = t(*inputs[2].shape), wide(*state) if has_states else None
        yield own("chunked_recurrence_backward", *grads, *saved, *arguments)
    yield own("chunked_recurrence", *operands(t, 2, 0, (1, 1), (16, 16), False), None, None, 0.5, True, True, 0)
    inputs = operands(t, 1, chunk, (1, 1), (16, 16), False)
    yield own("chunked_recurrence", *inputs, None, bounds, 0.5, True, True, 0).but(faults=True)


@cases("stepwise_recurrence")
def steps(t: Tensors) -> Cases:
    wide = t.of(torch.float32)
    state = wide(2, 2, 24, 40)
    inputs = operands(t, 2, 1, (1, 2), (24, 40), False)
    yield own("stepwise_recurrence", *inputs, state, None, 0.5, True, t(2), t(2), True, state).but(tolerance=2.0)
    pool = wide(3, 2, 24, 40)
    for indices, faults in (([2, -1], False), ([0, 3], True)):
        arguments = (*inputs, pool, None, 0.5, True, None, None, False, pool, torch.tensor(indices, device=t.device))
        yield own("stepwise_recurrence", *arguments).but(tolerance=2.0, faults=faults)
    inputs, bounds = operands(t, 1, 4, (2, 2), (16, 8), True), torch.tensor([0, 3, 3, 4], device=t.device)
    yield own("stepwise_recurrence", *inputs, None, bounds, 0.5, False, t(2), t(32), False, wide(3, 2, 8, 16).mT)


@cases("selective_state_update")
def state_updates(t: Tensors) -> Cases:
    rate, per_head = -t.of(torch.float32)(4, 1, 1).exp().expand(4, 12, 20), t(4, 1).expand(4, 12)
    tied = (t(2, 4, 12), t(2, 4, 1).expand(2, 4, 12), rate, t(2, 2, 20), t(2, 2, 20), per_head, None, per_head, True)
    yield own("selective_state_update", t(2, 4, 12, 20), *tied).but(tolerance=2.0)
    yield own("selective_state_update", t(3, 4, 12, 20), *tied, torch.tensor([-1, 1], device=t.device)).but(
        tolerance=2.0
    )
    free = (t(2, 1, 70), t(2, 1, 70).abs(), -t(70, 16).abs(), t(2, 1, 16), t(2, 1, 16), None, t(2, 1, 70), None, False)
    yield own("selective_state_update", t(2, 1, 70, 16), *free).but(tolerance=2.0)


@cases("causal_conv1d")
def convolutions(t: Tensors) -> Cases:
    seq_idx = (t.indices(3, 2, 9) == 0).cumsum(1).int()
    for x, width, bias, ids, silu in (
        (t(1, 70, 150)[..., 6:142].mT, 4, None, None, True),
        (t(2, 9, 10).mT, 4, t(10), seq_idx, True),
        (t(2, 20, 5), 3, t(20), None, False),
        (t(2, 0, 8).mT, 2, t(8), None, True),
    ):
        arguments = (x, t(x.shape[1], width), bias, ids, silu)
        yield own("causal_conv1d", *arguments)
        yield own("causal_conv1d_backward", t(*x.shape), *arguments).but(tolerance=2.0)
    yield own("causal_conv1d_update", t(2, 1, 300).mT, t(2, 300, 4), t(300, 4), None, True)
    yield own("causal_conv1d_update", t(2, 10, 5), t(2, 2, 10).mT, t(10, 3), t(10), False)
    indices = torch.tensor([3, -1, 0], dtype=torch.int32, device=t.device)
    yield own("causal_conv1d_update", t(3, 10, 1), t(4, 10, 3), t(10, 4), None, True, indices)
    yield own("causal_conv1d_update", t(2, 10, 1), t(2, 10, 3), t(10, 4), t(10), True)


@cases("gated_rms_norm")
def gated_norms(t: Tensors) -> Cases:
    for arguments in (
        (t(37, 128), t(37, 128), t(128), 1e-6, "silu", True, 128),
        (t(2, 5, 72), t(2, 5, 100)[..., :72], t.of(torch.float32)(72), 1e-5, "silu", False, 24),
        (t(20, 3).t(), t(3, 20), None, 1e-5, "sigmoid", True, 20),
        (t(0, 8), t(0, 8), t(8), 1e-5, "silu", True, 8),
    ):
        yield own("gated_rms_norm", *arguments)
        yield own("gated_rms_norm_backward", t(*arguments[0].shape), *arguments).but(tolerance=2.0)
