"""One attention call as the planners of its kernels see it, whichever op it came from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention.dropout_mask import Dropout
from flag_gems.ops.attention.online_softmax import LseFormat
from flag_gems.ops.attention.scores import AlibiSlopes, Bias, Scoring, Window
from flag_gems.ops.attention.tiles import Matrices, matrices, padded
from flag_gems.ops.attention.varlen import Lengths
from flag_gems.ops.matmul.gemm import strides_of
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.planning.builder import PlanBuilder
from flag_gems.runtime.planning.operands import Int64, Multiple, Number, Opaque, RandomState, TensorSpec

LARGEST_HEAD = 256
_LONG_CALL = 4e11  # flops, about a millisecond
_LONGEST = 2**29  # positions and their sums are int32


class Inputs(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    acc_dtype: tl.dtype  # last: Triton 3.6 loses a nested tuple's constants unless one of the outer tuple's follows


class Sizes(NamedTuple):
    queries: int
    keys: int
    visible_keys: int  # see `Attention.visible_keys`
    group: int  # query heads for each KV head, or for each of its splits
    splits: int  # see `group_split.py`


@dataclass
class Attention:
    """`q` is (batch, heads, queries, size); `k` and `v` are (batch, KV heads, keys, size)."""

    backend: str  # the stock kernel that this call replaces, for routing; "none" for our own ops
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    scale: Number | None = None
    bias: TensorSpec | None = None  # expanded to (batch, heads, queries, keys)
    window_left: int | None = None  # these three as in `Window`
    window_right: int | None = None
    bottom_right: bool = False
    softcap: Number | None = None
    slopes: TensorSpec | None = None  # ALiBi: (batch, heads)
    dropout: Number | None = None
    random_state: tuple[TensorSpec, ...] = ()  # dropout's seed and offset
    lse_format: LseFormat = LseFormat(empty_row=math.inf, lowest=-math.inf)
    may_split: bool = True  # split-KV, which makes rounding depend on the batch size
    sinks: TensorSpec | None = None  # (heads,)
    lengths: Lengths = Lengths()
    grad_lse: TensorSpec | None = None  # in the backward pass, (batch, heads, queries)

    @property
    def is_dense(self) -> bool:
        """Whether each batch entry is one sequence, with all of its keys."""
        return self.lengths == Lengths()

    @property
    def has_cudnns_dropout(self) -> bool:
        return self.dropout is not None and self.backend == "cudnn"

    def without_bias(self) -> Attention:
        return replace(self, bias=None)

    @property
    def group(self) -> int:
        """GQA: the query heads for each KV head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def head_block(self) -> int:
        return padded(max(self.q.shape[3], self.v.shape[3]))

    @property
    def is_plain(self) -> bool:
        only_scaled = self.bias is None and self.softcap is None and self.slopes is None
        return only_scaled and (self.scale is None or self.scale.within(1e-30, 1e30))

    @property
    def scale_argument(self) -> Number | float:
        return 1 / math.sqrt(self.q.shape[3] or 1) if self.scale is None else self.scale.as_float()

    @property
    def visible_keys(self) -> int:
        """No query sees the keys from here on. Kernels do not load them: a static KV cache may hold NaN there."""
        keys = self.k.shape[2]
        if self.window_right is None or self.bottom_right:
            return keys
        return min(keys, max(self.q.shape[2] + self.window_right, 1))

    def visible(self, x: TensorSpec) -> TensorSpec:
        """K or V up to `visible_keys`, past which a tensor descriptor then reads zeros."""
        return x.narrow(2, 0, self.visible_keys)

    def inputs(self, q_tma_rows: int = 0, kv_tma_rows: int = 0, in_parts: bool = False) -> Inputs:
        k, v = (matrices(self.visible(x) if kv_tma_rows else x, kv_tma_rows, in_parts) for x in (self.k, self.v))
        q = matrices(self.q, q_tma_rows, in_parts)
        return Inputs(q, k, v, tl.float64 if self.q.dtype is torch.float64 else tl.float32)

    def sizes(self, splits: int = 1) -> Sizes:
        return Sizes(self.q.shape[2], self.k.shape[2], self.visible_keys, self.group // splits, splits)

    def window(self) -> Opaque:
        left, right = (side is not None and min(side, _LONGEST) for side in (self.window_left, self.window_right))
        return Opaque(Window(left, right, int(self.bottom_right)))

    def dropout_argument(self, generator: RandomState | Literal[False] = False) -> Dropout | Literal[False]:
        if self.dropout is None:
            return False
        seed, offset = map(Opaque, self.random_state)
        return Dropout(self.dropout.as_float(), seed, offset, generator, self.has_cudnns_dropout)

    def new_dropout(self, p: PlanBuilder) -> Dropout | Literal[False]:
        """For the forward pass, which advances the generator: as far as stock does, if the mask is stock's."""
        words = math.prod(self.q.shape[:3]) * self.k.shape[2] if self.has_cudnns_dropout else 1
        return self.dropout is not None and self.dropout_argument(p.random(None, cdiv(words, 4) * 4))

    def scoring(self, vector_bias: bool = True) -> Scoring:
        """Without `vector_bias`, a bias is read element by element, and its length selects no variant."""
        return Scoring(
            scale=self.scale_argument,
            bias=self.bias is not None and _bias_argument(self.bias, vector_bias),
            softcap=self.softcap is not None and self.softcap.as_float(),
            slopes=self.slopes is not None and Opaque(_slopes_argument(self.slopes)),
            has_boolean_mask=self.bias is not None and self.bias.dtype is torch.bool,
            has_additive_mask=self.bias is not None and self.bias.dtype is not torch.bool,
            plain=self.is_plain,
        )

    def features(self) -> dict[str, Any]:
        """What heuristics and routing rules can ask about."""
        batch, heads, queries, size = self.q.shape
        return dict(
            backend=self.backend,
            dtype=self.q.dtype,
            head=max(size, self.v.shape[3]),
            queries=queries,
            keys=self.k.shape[2],
            rows=batch * heads * queries,
            key_rows=math.prod(self.k.shape[:3]),
            ragged=self.k.shape[2] % 8 != 0,
            recurs=recurs(self.q.shape, self.k.shape[2]),
            group=self.group,
            dropout=self.dropout is not None,
            causal=self.window_right is not None,
            bias="none" if self.bias is None else "matrix" if strides_of(self.bias)[2] else "vector",
        )


class Gradients(NamedTuple):
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    bias: TensorSpec | None = None  # (batch, heads, queries, keys), with a last stride of 1
    sinks: TensorSpec | None = None  # (batch, heads, queries): each query's term


def recurs(q_shape: Sequence[int], keys: int) -> bool:
    """Whether a shape may repay a stock kernel's set-up: its lengths are round, and so few, or its calls are long."""
    return not (q_shape[2] % 128 or keys % 128) or 4 * math.prod(q_shape) * keys >= _LONG_CALL


def check_operands(q: TensorSpec, k: TensorSpec, v: TensorSpec, paged: bool = False) -> None:
    valid(q.ndim == k.ndim == v.ndim == 4, "query, key and value must have four dims")
    valid(q.dtype is k.dtype is v.dtype, "query, key and value must have one dtype")
    valid(k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3], "the shapes of query, key and value do not match")
    valid(paged or q.shape[0] == k.shape[0], "query and key differ in their batch size")
    valid(k.shape[1] and not q.shape[1] % k.shape[1], "the number of KV heads must divide the number of query heads")


def check_limits(q: TensorSpec, k: TensorSpec, v: TensorSpec) -> None:
    supported(q.shape[3] <= LARGEST_HEAD and v.shape[3] <= LARGEST_HEAD, "a head size above 256")
    supported(q.shape[2] < _LONGEST and k.shape[2] < _LONGEST, "a sequence of 2**29 tokens or more")


def fit_stages(p: PlanBuilder, config: dict[str, Any], resident: int, per_stage: int) -> dict[str, Any]:
    """`config` with no more pipeline stages than shared memory holds. The sizes are in bytes."""
    room = (p.hardware.shared_memory - resident - 1024) // per_stage
    return config if config["num_stages"] <= room else {**config, "num_stages": max(room, 1)}


def bias_tile_bytes(a: Attention, config: dict[str, Any]) -> int:
    if a.bias is None:
        return 0
    return (config["BLOCK_M"] if strides_of(a.bias)[2] else 1) * config["BLOCK_N"] * a.bias.itemsize


def _slopes_argument(slopes: TensorSpec) -> AlibiSlopes:
    batch_stride, head_stride = strides_of(slopes)
    return AlibiSlopes(slopes, batch_stride, head_stride, slopes.shape[0])


def has_aligned_rows(bias: TensorSpec) -> bool:
    *outer, column = strides_of(bias)
    is_contiguous = column == 1 or bias.shape[3] <= 1
    return bias.aligned and is_contiguous and not any(stride * bias.itemsize % 16 for stride in outer)


def _bias_argument(bias: TensorSpec, vectors: bool) -> Bias:
    batch, head, row, _ = strides_of(bias)
    keys, column = bias.shape[3], bias.strides[3] if bias.shape[3] > 1 else 1
    lanes = 16 // bias.itemsize
    is_vectorised = vectors and has_aligned_rows(bias)

    def hinted(n: int) -> Multiple | Opaque:
        return Multiple(n, lanes) if is_vectorised else Opaque(n)

    return Bias(
        bias,
        batch_stride=hinted(batch),
        head_stride=hinted(head) if head or row else False,
        row_stride=hinted(row) if row else False,
        column_stride=Int64(column) if column * (keys + 256) >= 2**31 else column,
        length=hinted(cdiv(keys, lanes) * lanes if is_vectorised else keys),
    )
