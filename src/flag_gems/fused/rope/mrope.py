"""M-RoPE (Qwen2-VL): RoPE with a position on each of three axes, time, height and width."""

from __future__ import annotations

from torch import Tensor

from flag_gems.engines.elementwise import contiguous
from flag_gems.engines.layout import next_power_of_2
from flag_gems.fused.binding import forward_only
from flag_gems.fused.rope import reference
from flag_gems.fused.rope.kernels import Table, gems_mrope
from flag_gems.fused.rope.rope import DEFAULT_CONFIG, split_heads
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.gemm import IN_ORDER, Start
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import FLOATS, INDICES, compute_type
from flag_gems.runtime.planning.operands import Opaque, TensorSpec

Spec = TensorSpec


@op(
    "flag_gems::mrope(Tensor(a!) q, Tensor(b!) k, Tensor table, Tensor positions, int[] sections, int head_size,"
    " bool alternates, bool interleaved, Tensor? axis_map) -> ()",
    reference=reference.mrope,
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
    valid(k.dtype in FLOATS and table.dtype in FLOATS, "operands must be floating point")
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
    config = p.config("rotary", DEFAULT_CONFIG, size=2 * half, heads=both[0].shape[2], dtype=q.dtype)
    programs, heads = split_heads(both, both, half, config["TILE"])
    p.launch(
        gems_mrope, (tokens, programs),
        q=heads[0], k=heads[1], table=Table(table, (0, *table.strides)), positions=Opaque(positions),
        position_strides=Opaque(positions.strides), axis_map=axis_map and contiguous(p, axis_map),
        sections=Opaque(sections), table_rows=table.shape[0], half=half, ALTERNATES=alternates,
        INTERLEAVED=interleaved, COMPUTE=compute_type(q.dtype), HALF=next_power_of_2(half), BEGIN=start.begin,
        num_warps=config["num_warps"], **start.options,
    )  # fmt: skip


_mrope = forward_only("mrope")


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
