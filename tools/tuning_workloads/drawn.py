"""For `flag-gems tune`: common ops at random shapes, layouts and dtypes, to find losses that nobody thought of.

Its argument is the seed.
"""

import math
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import flag_gems

draw = random.Random(int(sys.argv[1]) if sys.argv[1:] else 0)


def size(near: float) -> int:
    multiple = draw.choice((1, 8, 64, 64)) if near >= 64 else 1
    return max(round(near / multiple), 1) * multiple


def between(low: float, high: float) -> int:
    return size(math.exp(draw.uniform(math.log(low), math.log(high))))


def normal(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=flag_gems.device)


def like(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return normal(*(shape or x.shape), dtype=x.dtype)


def indices(below: int, *shape: int) -> torch.Tensor:
    return torch.randint(below, shape, device=flag_gems.device)


def any_tensor() -> torch.Tensor:
    shares = [draw.random() + 0.1 for _ in range(draw.choice((2, 2, 3, 4)))]
    numel = between(1e5, 5e7)
    shape = [size(numel ** (share / sum(shares))) for share in shares]
    x = normal(*shape, dtype=draw.choice((torch.bfloat16, torch.bfloat16, torch.float32)))
    return draw.choice((x, x, x, x, x.transpose(-1, -2), x[..., : shape[-1] // 2 + 1]))


def any_images() -> torch.Tensor:
    channels, side = draw.choice((32, 64, 96, 256, 512)), draw.choice((7, 14, 28, 33, 56, 64, 112))
    batch = max(between(3e5, 4e7) // (channels * side**2), 2)
    dtype = draw.choice((torch.bfloat16, torch.float32))
    if draw.random() < 0.4:
        return normal(batch, side, side, channels, dtype=dtype).permute(0, 3, 1, 2)
    return normal(batch, channels, side, side, dtype=dtype)


def with_backward(function: Callable[..., torch.Tensor], *operands: torch.Tensor) -> None:
    out = function(*(each.requires_grad_() for each in operands))
    torch.autograd.grad(out, operands, torch.randn_like(out))


def weights(x: torch.Tensor, dim: int) -> list[torch.Tensor]:
    return [like(x, x.shape[dim]) for _ in range(2)]


def _group_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x, 32, weight, bias)


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True)


ALONG_A_DIM: list[Callable[[torch.Tensor, int], Any]] = [
    *(torch.sum, torch.mean, torch.amax, torch.argmax, torch.max, torch.var, torch.logsumexp),
    lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    lambda x, dim: with_backward(lambda x: x.softmax(dim), x),
    lambda x, dim: with_backward(lambda x: x.log_softmax(dim), x),
    lambda x, dim: x.float().cumsum(dim),
    lambda x, dim: x.sort(dim),
    lambda x, dim: x.topk(min(draw.choice((2, 8, 50, 500)), x.shape[dim]), dim),
    lambda x, dim: x * like(x, *x.narrow(dim, 0, 1).shape),
    lambda x, dim: x + like(x),
    lambda x, dim: x.masked_fill(like(x, *x.narrow(dim, 0, 1).shape) > 0, 0),
    lambda x, dim: x.transpose(dim, dim - 1).contiguous(),
    lambda x, dim: torch.cat([like(x) for _ in range(draw.choice((2, 3, 8)))], dim),
    lambda x, dim: x.flip(dim),
    lambda x, dim: x.roll(3, dim),
    lambda x, dim: F.pad(x, (1, 2)),
    lambda x, dim: x.tril(),
    lambda x, dim: F.dropout(x, 0.1),
    lambda x, dim: x.index_select(dim, indices(x.shape[dim], x.shape[dim])),
    lambda x, dim: x[indices(len(x), len(x))],
    lambda x, dim: x.gather(dim, indices(x.shape[dim], *x.shape)),
    lambda x, dim: x.scatter_add_(dim, indices(x.shape[dim], *x.shape), like(x)),
    lambda x, dim: x.index_add_(dim, indices(x.shape[dim], x.shape[dim]), like(x)),
    lambda x, dim: with_backward(lambda x, *affine: F.layer_norm(x, x.shape[-1:], *affine), x, *weights(x, -1)),
    lambda x, dim: with_backward(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight), x, like(x, x.shape[-1])),
]
ON_IMAGES: list[Callable[[torch.Tensor], torch.Tensor]] = [
    lambda x: F.max_pool2d(x, *draw.choice(((2,), (3, 2, 1), (5, 1, 2)))),
    lambda x: F.avg_pool2d(x, *draw.choice(((2,), (3, 2, 1), (3, 1, 1)))),
    lambda x: F.adaptive_avg_pool2d(x, draw.choice((1, 3, 7))),
    lambda x: F.interpolate(x, scale_factor=2, mode=draw.choice(("nearest", "bilinear"))),
    lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
]

for function in ALONG_A_DIM * 16:
    x = any_tensor()
    function(x, draw.choice((x.ndim - 1, draw.randrange(x.ndim))))
layers: list[Callable[..., torch.Tensor]] = [_group_norm, _batch_norm, *ON_IMAGES]
for layer in layers * 10:
    x = any_images()
    with_backward(layer, x, *(weights(x, 1) if layer not in ON_IMAGES else ()))
for _ in range(200):
    dtype = draw.choice((torch.bfloat16,) * 6 + (torch.float32,))
    batch = draw.choice(((),) * 5 + ((between(2, 64),),))
    m, n, k = (between(low, 1024 if batch else 8192) for low in (1, 32, 32))
    a = draw.choice((normal(*batch, m, k, dtype=dtype),) * 2 + (normal(*batch, k, m, dtype=dtype).mT,))
    a @ draw.choice((like(a, *batch, k, n), like(a, *batch, n, k).mT))
