"""One attention call as the planners of its kernels see it, whichever op it came from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from flag_gems.engines.layout import cdiv
from flag_gems.ops.attention.scores import Band, Bias, Scoring
from flag_gems.ops.attention.tiles import Statistic, padded
from flag_gems.ops.products.gemm import strides_of
from flag_gems.runtime.builder import PlanBuilder
from flag_gems.runtime.declines import supported, valid
from flag_gems.runtime.operands import Int64, Multiple, Number, Opaque, TensorSpec

LARGEST_HEAD = 256
_LONGEST = 2**29  # positions and their sums are int32


@dataclass
class Attention:
    """`q` is (batch, heads, queries, size); `k` and `v` are (batch, a divisor of heads, keys, size)."""

    backend: str  # the stock kernel that this call replaces, for routing; "none" for our own ops
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    scale: Number | None = None
    bias: TensorSpec | None = None  # expanded to (batch, heads, queries, keys)
    before: int | None = None  # these three as in `Band`
    after: int | None = None
    from_end: bool = False
    softcap: Number | None = None
    slopes: TensorSpec | None = None  # (batch, heads)
    dropout: Number | None = None
    random_state: TensorSpec | None = None  # see `Dropout`
    unseen_lse: float = 0.0  # the logsumexp of a query that sees no key
    may_split: bool = True  # the keys among programs, which makes rounding depend on the batch size

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def head_block(self) -> int:
        return padded(max(self.q.shape[3], self.v.shape[3]))

    @property
    def is_plain(self) -> bool:
        unadorned = self.bias is None and self.softcap is None and self.slopes is None
        return unadorned and (self.scale is None or self.scale.within(1e-30, 1e30))

    @property
    def scale_argument(self) -> Number | float:
        return 1 / math.sqrt(self.q.shape[3] or 1) if self.scale is None else self.scale.as_float()

    def band(self) -> Any:
        before, after = (False if side is None else min(side, _LONGEST) for side in (self.before, self.after))
        return Opaque(Band(before, after, self.from_end))

    def scoring(self, vector_bias: bool = True) -> Scoring:
        """Without `vector_bias`, a bias is read element by element, and its length selects no variant."""
        return Scoring(
            self.scale_argument,
            self.bias is not None and _bias_argument(self.bias, vector_bias),
            self.softcap is not None and self.softcap.as_float(),
            self.slopes is not None and Opaque((self.slopes, *strides_of(self.slopes))),
            self.is_plain,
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
            group=self.group,
            causal=self.after is not None,
            bias="none" if self.bias is None else "matrix" if strides_of(self.bias)[2] else "vector",
        )


class Gradients(NamedTuple):
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    bias: TensorSpec | None = None  # (batch, heads, queries, keys), with a last stride of 1


def check_operands(q: TensorSpec, k: TensorSpec, v: TensorSpec, paged: bool = False) -> None:
    valid(q.ndim == k.ndim == v.ndim == 4, "query, key and value must have four dims")
    valid(q.dtype is k.dtype is v.dtype, "query, key and value must have one dtype")
    valid(k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3], "the shapes of query, key and value do not match")
    valid(paged or q.shape[0] == k.shape[0], "query and key differ in their batch size")
    valid(k.shape[1] and not q.shape[1] % k.shape[1], "the key's heads must divide the query's")
    supported(q.shape[3] <= LARGEST_HEAD and v.shape[3] <= LARGEST_HEAD, "a head size above 256")
    supported(q.shape[2] < _LONGEST and k.shape[2] < _LONGEST, "a sequence of 2**29 tokens or more")


def statistic(x: TensorSpec | None) -> Any:
    """A (batch, heads, queries) tensor as a kernel argument. Only its last stride selects a variant."""
    if x is None:
        return False
    return Statistic(x, Opaque(x.strides[0]), Opaque(x.strides[1]), x.strides[2], Opaque(x.shape[2]))


def fit_stages(p: PlanBuilder, config: dict[str, Any], resident: int, per_stage: int) -> dict[str, Any]:
    """`config` with no more pipeline stages than shared memory holds. The sizes are in bytes."""
    room = (p.hardware.shared_memory - resident - 1024) // per_stage
    return config if config["num_stages"] <= room else {**config, "num_stages": max(room, 1)}


def bias_tile_bytes(a: Attention, config: dict[str, Any]) -> int:
    if a.bias is None:
        return 0
    return (config["BLOCK_M"] if strides_of(a.bias)[2] else 1) * config["BLOCK_N"] * a.bias.itemsize


def _bias_argument(bias: TensorSpec, vectors: bool) -> Bias:
    batch, head, row, _ = strides_of(bias)
    keys, column = bias.shape[3], bias.strides[3] if bias.shape[3] > 1 else 1
    lanes = 16 // bias.itemsize
    steps: list[Any]
    if vectors and bias.aligned and column == 1 and not (batch % lanes or head % lanes or row % lanes):
        steps = [Multiple(each, lanes) for each in (batch, head, row, cdiv(keys, lanes) * lanes)]
    else:
        steps = [Opaque(each) for each in (batch, head, row, keys)]
    return Bias(
        bias,
        steps[0],
        steps[1] if head or row else False,
        steps[2] if row else False,
        Int64(column) if column * (keys + 256) >= 2**31 else column,
        steps[3],
    )
