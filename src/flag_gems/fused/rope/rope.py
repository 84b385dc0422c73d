"""Rotary position embeddings, in FlagGems' layout and in Hugging Face's, and the multimodal form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import cdiv, next_power_of_2
from flag_gems.fused.binding import differentiable, forward_only, needs_grad
from flag_gems.fused.rope.kernels import Heads, Table, gems_mrope, gems_rotary
from flag_gems.fused.rows import writes
from flag_gems.ops.products.gemm import IN_ORDER, Start
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.operands import Opaque, TensorSpec
from flag_gems.runtime.variants import constant

Spec = TensorSpec
_ANGLES = "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"
_DEFAULT_CONFIG = dict(TILE=2048, num_warps=4)


def _strides(tensor: Spec) -> tuple[int, ...]:
    """A dim of one element has any stride at all, which must not select a compiled variant."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.strides)])


def _share_heads(sources: list[Spec], targets: list[Spec], half: int, tile: int) -> tuple[int, list[Heads]]:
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


def _launch(
    p: PlanBuilder,
    sources: list[Spec],
    targets: list[Spec],
    tables: tuple[Spec, Spec],
    positions: Spec | None,
    interleaved: bool,
    inverse: bool,
    start: Start,
) -> None:
    (q, k), cos = sources, tables[0]
    batch, tokens, _, size = q.shape
    valid((*k.shape[:2], k.shape[3]) == (batch, tokens, size), "queries and keys differ in more than their heads")
    valid(all(each.dtype in FLOATS for each in (k, *tables)), "an operand is no float")
    valid(cos.shape == tables[1].shape and cos.ndim in (2, 3), "cos and sin must be alike, with two or three dims")
    half, (rows, width) = size // 2, cos.shape[-2:]
    valid(size % 2 == 0 and (width == half or (width == size and not interleaved)), "cos does not fit the head size")
    if positions is None:
        valid(rows == tokens or (rows > tokens and cos.ndim == 2), "cos does not fit the number of tokens")
    else:
        valid(positions.dtype in INDICES, "positions must be int32 or int64")
        positions = positions.expand((batch, tokens))
    angles = [Table(each, _strides(each.expand((batch, rows, width)))) for each in tables]
    config = p.config("rotary", _DEFAULT_CONFIG, size=size, heads=q.shape[2], dtype=q.dtype)
    compute = compute_type(torch.promote_types(torch.promote_types(q.dtype, k.dtype), cos.dtype))
    programs, heads = _share_heads(sources, targets, half, config["TILE"])
    p.launch(
        gems_rotary,
        (batch * tokens if size else 0, programs),
        *(*heads, *angles, Opaque(positions), positions and Opaque(positions.strides), tokens, rows, half),
        *(width == size, interleaved, inverse, compute, next_power_of_2(half), start.begin),
        num_warps=config["num_warps"],
        **start.options,
    )


def _result_dtype(x: Any, cos: Any, promotes: bool) -> torch.dtype:
    return torch.promote_types(x.dtype, cos.dtype) if promotes else x.dtype


@op(
    f"flag_gems::rotary(Tensor q, Tensor k, {_ANGLES}, bool heads_first, bool inverse) -> (Tensor, Tensor)",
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
    """`heads_first` is Hugging Face's form, which also promotes. In memory, results always have tokens first."""
    sources = [_by_token(each, heads_first) for each in (q, k)]
    outs = []
    for x in (q, k):
        strides = (
            (x.shape[1] * x.shape[2] * x.shape[3], x.shape[3], x.shape[1] * x.shape[3], 1) if heads_first else None
        )
        outs.append(p.empty(x.shape, _result_dtype(x, cos, heads_first and not inverse), strides))
    targets = [_by_token(each, heads_first) for each in outs]
    _launch(p, sources, targets, (cos, sin), positions, interleaved, inverse, start)
    return tuple(outs)


@op(f"flag_gems::rotary_inplace(Tensor(a!) q, Tensor(b!) k, {_ANGLES}) -> ()", name="rotary", dtypes=FLOATS, opinfos=[])
def plan_in_place(
    p: PlanBuilder, q: Spec, k: Spec, cos: Spec, sin: Spec, positions: Spec | None, interleaved: bool,
    *, start: Start = IN_ORDER,
) -> None:  # fmt: skip
    writes(p, q, k)
    p.interleaved = () if q.is_dense() else (q, k)
    both = [_by_token(each, False) for each in (q, k)]
    _launch(p, both, both, (cos, sin), positions, interleaved, False, start)


@op(
    "flag_gems::mrope(Tensor(a!) q, Tensor(b!) k, Tensor table, Tensor positions, int[] sections, int head_size,"
    " bool alternates, bool interleaved, Tensor? axis_map) -> ()",
    name="mrope",
    dtypes=FLOATS,
    opinfos=[],
)
def plan_mrope(
    p: PlanBuilder,
    q: Spec,
    k: Spec,
    table: Spec,
    positions: Spec,
    sections: tuple[int, ...],
    head_size: int,
    alternates: bool,
    interleaved: bool,
    axis_map: Spec | None,
    *,
    start: Start = IN_ORDER,
) -> None:
    valid(q.ndim == k.ndim == table.ndim == 2 and q.shape[0] == k.shape[0], "q, k and the cache must be matrices")
    valid(k.dtype in FLOATS and table.dtype in FLOATS, "an operand is no float")
    tokens, half = q.shape[0], table.shape[1] // 2
    valid(positions.shape == (3, tokens) and positions.dtype in INDICES, "positions must be integers, three a token")
    valid(0 < table.shape[1] == 2 * half <= head_size, "rotary_dim must be even, and at most the head size")
    valid(q.shape[1] % head_size == k.shape[1] % head_size == 0, "the head size does not divide the features")
    valid(len(sections) == 3 and sum(sections) == half, "the sections must add up to half of rotary_dim")
    valid(axis_map is None or axis_map.shape == (half,), "axis_map needs an entry for each pair of features")
    writes(p, q, k)
    p.interleaved = () if q.is_dense() else (q, k)
    both = []
    for x in (q, k):
        token_stride, step = x.strides
        x = x.as_strided((1, tokens, x.shape[1] // head_size, head_size), (0, token_stride, head_size * step, step))
        both.append(x)
    config = p.config("rotary", _DEFAULT_CONFIG, size=2 * half, heads=both[0].shape[2], dtype=q.dtype)
    programs, heads = _share_heads(both, both, half, config["TILE"])
    p.launch(
        gems_mrope,
        (tokens, programs),
        *(*heads, Table(table, (0, *table.strides)), Opaque(positions), Opaque(positions.strides)),
        *(axis_map and contiguous(p, axis_map), Opaque(sections), table.shape[0], half),
        *(alternates, interleaved, compute_type(q.dtype), next_power_of_2(half), start.begin),
        num_warps=config["num_warps"],
        **start.options,
    )


def _fake(q: Tensor, k: Tensor, cos: Tensor, *rest: Any) -> Any:
    heads_first, inverse = rest[-2:]

    def result(x: Tensor) -> Tensor:
        order = (0, 2, 1, 3) if heads_first else tuple(range(x.ndim))
        dtype = _result_dtype(x, cos, heads_first and not inverse)
        return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)

    return result(q), result(k)


def _save(ctx: Any, result: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any, *options: Any) -> None:
    if cos.requires_grad or sin.requires_grad:
        raise NotImplementedError("flag_gems: the rotary embedding has no gradient for cos and sin")
    ctx.save_for_backward(cos, sin, positions)
    ctx.options = options


def _backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> Any:
    interleaved, heads_first, inverse = ctx.options
    return *rotary(grad_q, grad_k, *ctx.saved_tensors, interleaved, heads_first, not inverse), *[None] * 6


rotary = differentiable("rotary", _fake, _save, _backward)
_in_place = forward_only("rotary_inplace")
_mrope = forward_only("mrope")


def model_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Hugging Face's `apply_rotary_pos_emb`: q and k are (B, H, S, D), cos and sin (B or 1, S, D)."""
    return rotary(q, k, cos, sin, None, False, True, False)


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate q (*, Hq, D) and k (*, Hk, D) by the rows `position_ids` (*) of cos and sin (positions, D / 2).

    Without `position_ids`, q is (B, S, H, D) and positions count from 0.
    """
    is_flat = q.ndim in (3, 4)
    if inplace and is_flat and not needs_grad(q, k):
        _in_place(q, k, cos, sin, position_ids, rotary_interleaved)
        return q, k
    if position_ids is None or is_flat:
        new_q, new_k = rotary(q, k, cos, sin, position_ids, rotary_interleaved, False, False)
    else:
        positions = position_ids.expand(q.shape[:-2]).flatten()
        flat = [each.reshape(len(positions), *each.shape[-2:]) for each in (q, k)]
        new_q, new_k = rotary(*flat, cos, sin, positions, rotary_interleaved, False, False)
        new_q, new_k = new_q.view(q.shape), new_k.view(k.shape)
    return (q.copy_(new_q), k.copy_(new_k)) if inplace else (new_q, new_k)


def mrope(
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    section_t: int,
    section_h: int,
    section_w: int,
    head_size: int,
    rotary_dim: int,
    is_interleaved: bool = False,
    is_interleaved_glm: bool = False,
    is_neox_style: bool = True,
    axis_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate query and key (T, H * head_size) in place by positions (3, T) in time, height and width.

    The frequencies go to the three axes in sections, or in turn with `is_interleaved`, or with `is_interleaved_glm`
    as `axis_map` says. The cache is (positions, rotary_dim): cosines, then sines.
    """
    if cos_sin_cache.shape[-1] != rotary_dim:
        raise ValueError(f"the cache has {cos_sin_cache.shape[-1]} columns, but rotary_dim is {rotary_dim}")
    if is_interleaved_glm and axis_map is None:
        raise ValueError("is_interleaved_glm needs an axis_map")
    sections, axes = (section_t, section_h, section_w), axis_map if is_interleaved_glm else None
    _mrope(query, key, cos_sin_cache, positions, sections, head_size, is_interleaved, not is_neox_style, axes)
    return query, key
