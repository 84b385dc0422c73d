"""The ops for a group of adapters of one rank. kernels.py has their formulas.

Inputs and outputs are [tokens, width], one for each adapter or one for all. `hidden` is [adapters, tokens, rank] in
float32, and `masks` is [adapters, tokens, width]. A weight is [rank, width], or [width, rank] if `transposed`.
With `rounds`, operands are rounded to bfloat16, as under autocast.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from flag_gems.engines import random
from flag_gems.engines.layout import cdiv
from flag_gems.fused.binding import batch_as_reference, forward_only
from flag_gems.fused.lora import kernels, reference
from flag_gems.fused.rows import writes
from flag_gems.ops.matmul.split_k import even_split
from flag_gems.ops.matmul.tiled import precision_of
from flag_gems.runtime.adapters.torch_private import below_autograd
from flag_gems.runtime.declare import op
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.dtypes import compute_type
from flag_gems.runtime.planning.operands import Number, Opaque, TensorSpec

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
Specs = Sequence[TensorSpec]
_LEAST_SLOTS = 3  # tuples are padded to this length, so that q, k and v share a compiled variant with one layer
_OPTIONS = "Tensor[] weights, Tensor? masks, bool transposed, bool rounds"
DECLARATION: dict[str, Any] = dict(name="lora", dtypes=DTYPES, checks_own_dtypes=True, opinfos=[])


def slots(items: Sequence[Any]) -> tuple[Any, ...]:
    return (*items, *[items[0]] * (_LEAST_SLOTS - len(items)))


class _Group:
    """Checks the operands, and gives the arguments that all three kernels take."""

    def __init__(
        self, p: PlanBuilder, matrices: Specs, hidden: TensorSpec | None, weights: Specs, masks: TensorSpec | None,
        transposed: bool, rounds: bool,
    ) -> None:  # fmt: skip
        valid(weights and len(matrices) in (1, len(weights)), "expected one matrix, or one for each weight")
        valid(all(each.ndim == 2 for each in (*matrices, *weights)), "operands must be 2-d")
        self.count, self.tokens, self.rank = len(weights), matrices[0].shape[0], weights[0].shape[transposed]
        self.matrices = [matrices[i % len(matrices)] for i in range(self.count)]
        self.widths = [each.shape[1] for each in self.matrices]
        for matrix, weight, width in zip(self.matrices, weights, self.widths):
            wanted = (width, self.rank) if transposed else (self.rank, width)
            valid(matrix.shape[0] == self.tokens and weight.shape == wanted, "the shapes do not match")
            valid(masks is None or masks.shape == (self.count, *matrix.shape), "the masks have the wrong shape")
            supported(matrix.dtype is matrices[0].dtype and weight.dtype is weights[0].dtype, "mixed dtypes")
            supported(matrix.strides[1] == 1 or width == 1, "rows are not contiguous")
            supported(matrix.dtype in DTYPES and weight.dtype in DTYPES, "not float32 or a half type")
            supported(0 < weight.numel < 2**31, "the weight is empty or too large")
        valid(masks is None or masks.dtype is torch.bool, "the masks must be bool")
        valid(hidden is None or hidden.shape == (self.count, self.tokens, self.rank), "hidden has the wrong shape")
        supported(hidden is None or hidden.dtype is torch.float32, "hidden is not float32")
        is_contiguous = all(each is None or each.is_contiguous() for each in (*weights, masks, hidden))
        supported(is_contiguous or not self.tokens, "not contiguous")
        is_half = matrices[0].itemsize == 2
        precision = "bfloat16" if rounds else "split" if is_half else precision_of(p, torch.float32)
        self.block_rank = min(max(triton.next_power_of_2(int(self.rank)), 16), 64 if is_half else 32)
        self.features = dict(tokens=self.tokens, rank=self.rank, dtype=matrices[0].dtype, masked=masks is not None)
        self.arguments = dict(
            strides=slots([each.strides[0] for each in self.matrices]),
            widths=slots(self.widths),
            masks=masks,
            tokens=Opaque(self.tokens),
            RANK=int(self.rank),
            TRANSPOSED=transposed,
            PRECISION=precision,
            BLOCK_R=self.block_rank,
        )


def _combine(p: PlanBuilder, outs: Specs, partials: TensorSpec) -> None:
    splits, count, pitch = partials.shape
    p.launch(
        kernels.gems_lora_combine,
        (cdiv(pitch, 256), count),
        outs=slots(outs),
        sizes=Opaque(slots([each.numel for each in outs])),
        partials=partials,
        pitch=Opaque(pitch),
        splits=Opaque(splits),
        PARTS=4,
        BLOCK=256,
    )


@op(
    "flag_gems::lora_shrink(Tensor[] xs, Tensor[] weights, Tensor? masks, float scale, bool transposed, bool rounds) "
    "-> Tensor",
    reference=reference.shrink,
    **DECLARATION,
)
def plan_shrink(
    p: PlanBuilder, xs: Specs, weights: Specs, masks: TensorSpec | None, scale: Number, transposed: bool, rounds: bool
) -> TensorSpec:
    group = _Group(p, xs, None, weights, masks, transposed, rounds)
    hidden = p.empty((group.count, group.tokens, group.rank), torch.float32)
    if not group.tokens:
        return hidden
    is_wide = xs[0].itemsize == 2 and group.block_rank == 16
    default = dict(BLOCK_T=64, BLOCK_W=128 if is_wide else 64, num_warps=4, num_stages=3, waves=2)
    config = dict(p.config("lora_shrink", default, **group.features))
    blocks, rank_blocks = group.count * cdiv(group.tokens, config["BLOCK_T"]), cdiv(group.rank, group.block_rank)
    steps = cdiv(max(group.widths), config["BLOCK_W"])
    wanted = config.pop("waves") * p.hardware.sm_count // (blocks * rank_blocks)
    splits, steps = even_split(steps, min(wanted, steps // 4))
    partials = hidden if splits == 1 else p.empty((splits, 1, hidden.numel), torch.float32)
    p.launch(
        kernels.gems_lora_shrink,
        (blocks, splits, rank_blocks),
        partials=partials,
        xs=slots(group.matrices),
        weights=slots(weights),
        scale=scale.as_float(),
        division=kernels.Division(adapters=Opaque(group.count), steps=Opaque(steps)),
        **group.arguments,
        **config,
    )
    if splits > 1:
        _combine(p, [hidden], partials)
    return hidden


def _expand(
    p: PlanBuilder, group: _Group, addends: Specs | None, hidden: TensorSpec, weights: Specs, terms: int
) -> None:
    rows, columns = (64, 128) if group.matrices[0].itemsize == 2 else (32, 64)
    config = p.config("lora_expand", dict(BLOCK_T=rows, BLOCK_W=columns, num_warps=4, num_stages=1), **group.features)
    column_blocks = cdiv(max(group.widths), config["BLOCK_W"])
    p.launch(
        kernels.gems_lora_expand,
        (cdiv(group.tokens, config["BLOCK_T"]) * column_blocks, group.count // terms),
        outs=slots(group.matrices),
        addends=addends and slots(addends),
        hidden=hidden,
        weights=slots(weights),
        work=kernels.Expansion(Opaque(terms), Opaque(column_blocks)),
        **group.arguments,
        **config,
    )


@op(
    f"flag_gems::lora_expand(Tensor(a!)[] outs, Tensor hidden, {_OPTIONS}) -> ()",
    reference=reference.expand,
    **DECLARATION,
)
def plan_expand(
    p: PlanBuilder, outs: Specs, hidden: TensorSpec, weights: Specs, masks: TensorSpec | None, transposed: bool,
    rounds: bool,
) -> None:  # fmt: skip
    group = _Group(p, outs, hidden, weights, masks, transposed, rounds)
    writes(p, *outs)
    _expand(p, group, group.matrices, hidden, weights, group.count // len(outs))


@op(
    f"flag_gems::lora_expanded(Tensor like, bool adds, Tensor hidden, {_OPTIONS}) -> Tensor",
    reference=reference.expanded,
    **DECLARATION,
)
def plan_expanded(
    p: PlanBuilder, like: TensorSpec, adds: bool, hidden: TensorSpec, weights: Specs, masks: TensorSpec | None,
    transposed: bool, rounds: bool,
) -> TensorSpec:  # fmt: skip
    """`expand` into a new tensor, which starts as a copy of `like` if `adds`, and otherwise as zeros."""
    out = p.empty(like.shape, like.dtype)
    group = _Group(p, [out], hidden, weights, masks, transposed, rounds)
    supported(like.is_contiguous() or not adds, "not contiguous")
    _expand(p, group, [like] * group.count if adds else None, hidden, weights, group.count)
    return out


@op(
    f"flag_gems::lora_weight_gradients(Tensor[] xs, Tensor hidden, {_OPTIONS}) -> Tensor[]",
    reference=reference.weight_gradients,
    **DECLARATION,
)
def plan_weight_gradients(
    p: PlanBuilder, xs: Specs, hidden: TensorSpec, weights: Specs, masks: TensorSpec | None, transposed: bool,
    rounds: bool,
) -> list[TensorSpec]:  # fmt: skip
    """`weights` give only the shapes and the dtype."""
    group = _Group(p, xs, hidden, weights, masks, transposed, rounds)
    default = dict(BLOCK_T=64, BLOCK_W=256 // xs[0].itemsize, num_warps=4, num_stages=3, waves=2)
    config = dict(p.config("lora_weight_gradient", default, **group.features))
    blocks, rank_blocks = [cdiv(each, config["BLOCK_W"]) for each in group.widths], cdiv(group.rank, group.block_rank)
    steps = cdiv(group.tokens, config["BLOCK_T"])
    wanted = config.pop("waves") * p.hardware.sm_count // (sum(blocks) * rank_blocks)
    splits, steps = even_split(steps, min(wanted, steps // 4))
    gradients = [p.empty(each.shape, each.dtype) for each in weights]
    partials = p.empty((splits, group.count, max(group.widths) * group.rank), torch.float32)
    p.launch(
        kernels.gems_lora_weight_gradient,
        (group.count * max(blocks), splits, rank_blocks),
        partials=partials,
        pitch=partials.shape[2],
        xs=slots(group.matrices),
        hidden=hidden,
        division=kernels.Division(adapters=Opaque(group.count), steps=Opaque(steps)),
        **group.arguments,
        **config,
    )
    _combine(p, gradients, partials)
    return gradients


@triton.jit
def _lora_mask(sample, dtype: tl.constexpr, rate):
    return sample < (1.0 - rate).to(tl.float32)


@op(
    "flag_gems::lora_dropout_masks(Tensor x, int count, float rate, ScalarType dtype) -> Tensor",
    reference=reference.dropout_masks,
    **DECLARATION,
)
def plan_masks(p: PlanBuilder, x: TensorSpec, count: int, rate: Number, dtype: torch.dtype) -> TensorSpec:
    """The masks of `count` calls of stock's CUDA dropout, on a contiguous tensor of this dtype and x's shape."""
    valid(count > 0 and rate.within(0, 1), "the count or the probability is out of range")
    supported(dtype in DTYPES and not (rate.equals(0) or rate.equals(1)), "float64, or nothing to draw")
    masks, n = p.empty((count, *x.shape), torch.bool), x.numel
    if n:
        run, words = int(min(16 // dtype.itemsize, n & -n)), random.words_for(p, n, 4)
        state, sampler = random.reserve(p, None, count * words), random.uniform(torch.float32)
        for i in range(count):
            order = dict(run=run, pieces=4 if run == 1 else 1, skipped=i * words)
            mask = masks.as_strided((n,), (1,), i * n)
            random.draw(p, state, sampler, _lora_mask, [mask], [], [rate.as_float()], **order)
    return masks


def _fake_shrink(
    xs: list[Tensor], weights: list[Tensor], masks: Any, scale: float, transposed: bool, rounds: bool
) -> Tensor:
    shape = (len(weights), xs[0].shape[0], weights[0].shape[transposed])
    return xs[0].new_empty(shape, dtype=compute_type(torch.promote_types(xs[0].dtype, weights[0].dtype)))


def _fake_gradients(xs: list[Tensor], hidden: Tensor, weights: list[Tensor], *options: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in weights]


def _fake_masks(x: Tensor, count: int, *options: Any) -> Tensor:
    return x.new_empty((count, *x.shape), dtype=torch.bool)


def bound(name: str, *fake: Any) -> Any:
    batch_as_reference(f"lora_{name}", getattr(reference, name))
    return below_autograd(forward_only(f"lora_{name}", *fake))  # type: ignore[arg-type]


shrink = bound("shrink", _fake_shrink)
expand = bound("expand")
expanded = bound("expanded", lambda like, *rest: like.new_empty(like.shape))
weight_gradients = bound("weight_gradients", _fake_gradients)
dropout_masks = bound("dropout_masks", _fake_masks)
