"""RoPE, in FlagGems' layout and in Hugging Face's. Tables that are narrower than a head rotate its first features."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import differentiable, forward_only, needs_grad
from flag_gems.fused.rope import reference
from flag_gems.fused.rope.kernels import Heads, Pairing, Table, gems_rotary
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec
from flag_gems.runtime.planning.variants import constant

Spec = TensorSpec
_ANGLES = "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"
DEFAULT_CONFIG = dict(TILE=2048, num_warps=4)


def _strides(tensor: Spec) -> tuple[int, ...]:
    """A dim of one element has any stride at all, which must not select a compiled variant."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides)])


def split_heads(sources: list[Spec], targets: list[Spec], half: int, tile: int) -> tuple[int, list[Heads]]:
    """The number of programs for a token, if each takes up to `tile` pairs of q and of k, and their arguments."""
    programs = cdiv(max(each.shape[2] for each in sources), max(tile // next_power_of_2(half), 1))
    heads = []
    for source, target in zip(sources, targets):
        count, in_place = source.shape[2], constant(source.operand_index == target.operand_index)
        block = constant(next_power_of_2(cdiv(count, programs or 1)))
        heads.append(Heads(source, _strides(source), target, _strides(target), Opaque(count), block, in_place))
    return programs, heads


def _by_token(x: Spec, heads_first: bool) -> Spec:
    """As (batch, token, head, feature)."""
    valid(x.ndim == 4 or (x.ndim == 3 and not heads_first), "queries and keys have the wrong number of dims")
    return x.unsqueeze(0) if x.ndim == 3 else x.transpose(1, 2) if heads_first else x


def launch_rotary(
    p: PlanBuilder,
    sources: list[Spec],
    targets: list[Spec],
    tables: tuple[Spec, Spec],
    positions: Spec | None,
    interleaved: bool,
    start: Start,
    per_feature: bool = False,
    inverse: bool = False,
    interleaved_out: bool | None = None,
) -> None:
    """`sources` are q and k, or q alone, as (batch, token, head, feature)."""
    q, k, cos = sources[0], sources[-1], tables[0]
    batch, tokens, _, size = q.shape
    valid((*k.shape[:2], k.shape[3]) == (batch, tokens, size), "q and k may differ only in their number of heads")
    valid(all(each.dtype in FLOATS for each in (k, *tables)), "operands must be floating point")
    valid(cos.shape == tables[1].shape and cos.ndim in (2, 3), "cos and sin must be alike, with two or three dims")
    rows, width = cos.shape[-2:]
    half = width // 2 if per_feature else width
    if per_feature:
        valid(width % 2 == 0, "cos must have a column for each feature of whole pairs")
    valid(2 * half <= size and (half or not size), "cos must cover at least one pair of features, and at most a head")
    if positions is None:
        valid(rows == tokens or (rows > tokens and cos.ndim == 2), "cos does not fit the number of tokens")
    else:
        valid(positions.dtype in INDICES, "positions must be int32 or int64")
        positions = positions.expand((batch, tokens))
    angles = [Table(each, _strides(each.expand((batch, rows, width)))) for each in tables]
    config = p.config("rotary", DEFAULT_CONFIG, size=size, heads=q.shape[2], dtype=q.dtype)
    compute = compute_type(torch.promote_types(torch.promote_types(q.dtype, k.dtype), cos.dtype))
    programs, heads = split_heads(sources, targets, half, config["TILE"])
    rest = 0 if sources is targets else size - 2 * half
    orders = (interleaved, interleaved if interleaved_out is None else interleaved_out)
    pairing = Pairing(half, *map(constant, (next_power_of_2(half), *orders, per_feature, rest)))
    heads.append(heads[0]._replace(num_heads=Opaque(0), BLOCK=constant(1)))  # stands in for a missing k
    p.launch(
        gems_rotary, (batch * tokens if size else 0, programs),
        q=heads[0], k=heads[1], cos=angles[0], sin=angles[1], positions=Opaque(positions),
        position_strides=positions and Opaque(positions.strides), tokens=tokens, table_rows=rows, pairing=pairing,
        INVERSE=inverse, COMPUTE=compute, BEGIN=start.begin, num_warps=config["num_warps"], **start.options,
    )  # fmt: skip


def _result_dtype(x: Any, cos: Any, promotes: bool) -> torch.dtype:
    return torch.promote_types(x.dtype, cos.dtype) if promotes else x.dtype


@op(
    f"flag_gems::rotary(Tensor q, Tensor k, {_ANGLES}, bool heads_first, bool inverse) -> (Tensor, Tensor)",
    reference=reference.rotary,
    name="rotary",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_rotary(
    p: PlanBuilder,
    q: Spec,
    k: Spec,
    cos: Spec,
    sin: Spec,
    positions: Spec | None,
    interleaved: bool,
    heads_first: bool,
    inverse: bool,
    *,
    start: Start = IN_ORDER,
) -> tuple[Spec, ...]:
    """`heads_first` is Hugging Face's form: the tables have a column for each feature, and their dtype promotes.

    Otherwise they have one for each pair. In memory, results always have tokens before heads.
    """
    valid(not (heads_first and interleaved), "Hugging Face's form has two equal halves")
    sources = [_by_token(each, heads_first) for each in (q, k)]
    outs = []
    for x in (q, k):
        strides = (
            (x.shape[1] * x.shape[2] * x.shape[3], x.shape[3], x.shape[1] * x.shape[3], 1) if heads_first else None
        )
        outs.append(p.empty(x.shape, _result_dtype(x, cos, heads_first and not inverse), strides))
    targets = [_by_token(each, heads_first) for each in outs]
    launch_rotary(
        p, sources, targets, (cos, sin), positions, interleaved, start, per_feature=heads_first, inverse=inverse
    )
    return tuple(outs)


@op(
    f"flag_gems::rotary_inplace(Tensor(a!) q, Tensor(b!) k, {_ANGLES}) -> ()",
    reference=reference.rotary_inplace,
    name="rotary",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_in_place(
    p: PlanBuilder, q: Spec, k: Spec, cos: Spec, sin: Spec, positions: Spec | None, interleaved: bool,
    *, start: Start = IN_ORDER,
) -> None:  # fmt: skip
    writes(p, q, k)
    p.interleaved = () if q.is_dense() else (q, k)
    both = [_by_token(each, False) for each in (q, k)]
    launch_rotary(p, both, both, (cos, sin), positions, interleaved, start)


def _fake(q: Tensor, k: Tensor, cos: Tensor, *rest: Any) -> Any:
    heads_first, inverse = rest[-2:]

    def result(x: Tensor) -> Tensor:
        order = (0, 2, 1, 3) if heads_first else tuple(range(x.ndim))
        dtype = _result_dtype(x, cos, heads_first and not inverse)
        return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)

    return result(q), result(k)


def _save(ctx: Any, result: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any, *options: Any) -> None:
    ctx.save_for_backward(cos, sin, positions)
    ctx.options = options


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Any:
    interleaved, heads_first, inverse = ctx.options
    return *rotary(grad_q, grad_k, *ctx.saved_tensors, interleaved, heads_first, not inverse), *[None] * 6


rotary = differentiable("rotary", _fake, _save, _backward, constants=(2, 3))
_in_place = forward_only("rotary_inplace")


def model_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, per_pair: bool = False
) -> tuple[Tensor, Tensor]:
    """Hugging Face's `apply_rotary_pos_emb`: q and k are (B, H, S, D), cos and sin (B or 1, S, R).

    The first R features of each head rotate. With `per_pair`, the tables are (B or 1, S, R / 2), as in gpt-oss.
    """
    if not per_pair:
        return rotary(q, k, cos, sin, None, False, True, False)
    q, k = (each.to(torch.promote_types(each.dtype, cos.dtype)).transpose(1, 2) for each in (q, k))
    q, k = rotary(q, k, cos, sin, None, False, False, False)
    return q.transpose(1, 2), k.transpose(1, 2)


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate q (*, Hq, D) and k (*, Hk, D) by the rows `position_ids` (*) of cos and sin (positions, R / 2).

    The first R features of each head rotate. Without `position_ids`, q is (B, S, H, D) and positions count from 0.
    """
    is_flat = q.ndim in (3, 4)
    if inplace and is_flat and not needs_grad(q, k, cos, sin):
        _in_place(q, k, cos, sin, position_ids, rotary_interleaved)
        return q, k
    # The tables' gradient needs the values that are about to be overwritten.
    sources = (q.clone(), k.clone()) if inplace and needs_grad(cos, sin) else (q, k)
    if position_ids is None or is_flat:
        new_q, new_k = rotary(*sources, cos, sin, position_ids, rotary_interleaved, False, False)
    else:
        positions = position_ids.expand(q.shape[:-2]).flatten()
        flat = [each.reshape(len(positions), *each.shape[-2:]) for each in sources]
        new_q, new_k = rotary(*flat, cos, sin, positions, rotary_interleaved, False, False)
        new_q, new_k = new_q.view(q.shape), new_k.view(k.shape)
    return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q, new_k)
