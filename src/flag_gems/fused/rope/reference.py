"""The rotary embeddings in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from flag_gems.runtime.dispatch.reference import widened


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, per_pair: bool = True, inverse: bool = False
) -> Tensor:
    """`x` is (..., heads, D). The tables (..., n) have a column for each pair that rotates, or for each feature."""
    if per_pair:
        cos, sin = (each.repeat_interleave(2, -1) if interleaved else each.tile(2) for each in (cos, sin))
    cos, sin, width = cos.unsqueeze(-2), sin.unsqueeze(-2), cos.shape[-1]
    x, rest = widened(x).split([width, x.shape[-1] - width], -1)

    def quarter_turn(x: Tensor) -> Tensor:
        first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return torch.stack((-second, first), -1 if interleaved else -2).flatten(-2)

    return torch.cat((x * cos - quarter_turn(x * sin) if inverse else x * cos + quarter_turn(x) * sin, rest), -1)


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    """Unlike indexing, `index_select` refuses a negative position, as the kernel does."""
    if table.ndim == 3:
        return table.take_along_dim(torch.atleast_2d(positions).long()[..., None], 1)
    return table.index_select(0, positions.flatten()).view(*positions.shape, table.shape[-1])


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool, heads_first: bool,
    inverse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens = q.shape[-2 if heads_first else -3]
    cos, sin = (each[..., :tokens, :] if positions is None else _rows(each, positions) for each in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        if not heads_first:
            return rotated(x, cos, sin, interleaved, inverse=inverse).to(x.dtype).reshape(x.shape)
        result = rotated(x.transpose(1, 2), cos, sin, interleaved, per_pair=False, inverse=inverse)
        return result.to(x.dtype if inverse else torch.promote_types(x.dtype, cos.dtype)).transpose(1, 2)

    return rotate(q), rotate(k)


def rotate(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, pairing: str, per_feature: bool, inverse: bool,
    dtype: torch.dtype, heads_outer: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    width = cos.shape[-1] * (1 if per_feature else 2)

    def reordered(x: Tensor, shape: tuple[int, int]) -> Tensor:
        if pairing != "deinterleaves":
            return x
        return torch.cat((x[..., :width].unflatten(-1, shape).mT.flatten(-2), x[..., width:]), -1)

    def one(x: Tensor) -> Tensor:
        x = x if inverse else reordered(x, (width // 2, 2))
        y = rotated(x, cos, sin, pairing == "interleaved", not per_feature, inverse)
        y = (reordered(y, (2, width // 2)) if inverse else y).to(dtype)
        return y.transpose(1, 2).contiguous().transpose(1, 2) if heads_outer else y.contiguous()

    return one(q), q.new_empty(0, dtype=dtype) if k is None else one(k)


def rotary_inplace(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool) -> None:
    for target, result in zip((q, k), rotary(q, k, cos, sin, positions, interleaved, False, False)):
        target.copy_(result)


def mrope(
    q: Tensor, k: Tensor, table: Tensor, positions: Tensor, sections: Sequence[int], head_size: int, alternates: bool,
    interleaved: bool, axis_map: Tensor | None,
) -> None:  # fmt: skip
    half = table.shape[1] // 2
    pair = torch.arange(half, device=q.device)
    if axis_map is not None:
        axis = axis_map.long()
    elif alternates:
        axis = torch.where(pair < 3 * torch.where(pair % 3 == 1, sections[1], sections[2]), pair % 3, 0)
    else:
        axis = (pair >= sections[0]).long() + (pair >= sections[0] + sections[1])
    rows = positions[axis].t().long()
    cos, sin = (each.gather(0, rows) for each in table.chunk(2, 1))
    for x in (q, k):
        heads = x.unflatten(1, (x.shape[1] // head_size, head_size))
        heads.copy_(rotated(heads, cos, sin, interleaved))
