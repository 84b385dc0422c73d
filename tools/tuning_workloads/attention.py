"""For `flag-gems tune`: attention in the classes that no benchmark reaches, against each of stock's backends."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flag_gems

CUDNN, FLASH, EFFICIENT = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def attend(
    backend: SDPBackend, batch: int, heads: int, keys: int, size: int, *, group: int = 1, queries: int = 0,
    causal: bool = False, bias_rows: int = 0, backward: bool = False, dtype: torch.dtype = torch.bfloat16,
) -> None:  # fmt: skip
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=flag_gems.device)

    q = normal(batch, heads, queries or keys, size).requires_grad_(backward)
    k, v = (normal(batch, heads // group, keys, size).requires_grad_(backward) for _ in range(2))
    bias = normal(batch, 1, bias_rows, keys) if bias_rows else None
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=group > 1)
    if backward:
        torch.autograd.grad(out, (q, k, v), torch.randn_like(out))


# Head sizes that are padded to a power of two, and wide ones.
for size, (batch, keys) in itertools.product((32, 40, 80, 96), ((16, 512), (2, 4096))):
    attend(CUDNN, batch, 16, keys, size, causal=True, backward=True)
for size, (batch, keys) in itertools.product((160, 192), ((8, 512), (1, 4096))):
    attend(FLASH, batch, 16, keys, size, causal=True, backward=True)
attend(CUDNN, 8, 16, 512, 160, causal=True)
attend(CUDNN, 1, 16, 4096, 192, causal=True)
attend(CUDNN, 1, 8, 8192, 256, causal=True)
attend(CUDNN, 1, 8, 16384, 256, group=2, causal=True)
attend(CUDNN, 8, 8, 512, 256, bias_rows=512)
attend(CUDNN, 2, 8, 2048, 256, bias_rows=2048)

# Encoders, diffusion models and their cross attention.
for size, (batch, keys) in itertools.product((64, 128), ((128, 128), (16, 577), (4, 1500), (1, 8192))):
    attend(CUDNN, batch, 16, keys, size, backward=True)
for size, keys in itertools.product((64, 128), (77, 256, 512)):
    attend(CUDNN, 4, 16, keys, size, queries=4096, backward=True)
for size, (batch, keys) in itertools.product((64, 128), ((32, 256), (4, 2048))):
    attend(CUDNN, batch, 16, keys, size, bias_rows=keys, backward=True)
for backend, size in itertools.product((CUDNN, FLASH), (64, 128)):
    attend(backend, 16, 12, 1500, size, queries=128, backward=True)
attend(CUDNN, 1, 16, 8192, 128, causal=True, backward=True)
attend(EFFICIENT, 4, 8, 1024, 256, dtype=torch.float32)

# Few key heads at small batches.
for backend, (keys, size, group) in itertools.product(
    (CUDNN, FLASH), ((512, 128, 4), (1024, 64, 4), (2048, 128, 8), (3072, 64, 8))
):
    attend(backend, 1, 32, keys, size, group=group, causal=True, backward=True)

for size, (batch, keys) in itertools.product((40, 64, 128), ((16, 256), (2, 2048))):
    attend(EFFICIENT, batch, 12, keys, size, backward=True, dtype=torch.float32)
attend(EFFICIENT, 8, 8, 512, 160, backward=True)
attend(EFFICIENT, 2, 8, 2048, 256, causal=True, backward=True)

# Decoding, of one token or of a few drafted ones.
for batch, keys, size in ((16, 2048, 128), (64, 4096, 64), (4, 16384, 128), (6, 32768, 64)):
    attend(CUDNN, batch, 32, keys, size, group=4, queries=12)
    attend(CUDNN, batch, 32, keys, size, group=4, queries=1, bias_rows=1)
    attend(CUDNN, batch, 16, keys, 256, group=2, queries=1)
for batch, keys, size in ((16, 512, 128), (64, 1024, 64), (256, 200, 128), (1, 65536, 128), (2, 32768, 64)):
    attend(CUDNN, batch, 32, keys, size, group=4, queries=1)
attend(CUDNN, 1, 32, 262144, 128, group=4, queries=1)
for backend, (batch, keys, size) in itertools.product((CUDNN, FLASH), ((1, 4096, 128), (4, 1024, 64))):
    attend(backend, batch, 32, keys, size, group=8, queries=16)
attend(EFFICIENT, 8, 16, 1500, 64, queries=1, dtype=torch.float32)

# Draws from the whole space, so that no rule takes one feature's effect for another's.
draw = random.Random(0)
for _ in range(110):
    backend = draw.choice((CUDNN, CUDNN, CUDNN, FLASH, EFFICIENT))
    keys, size = draw.choice((64, 128, 197, 384, 1024, 2048, 4096)), draw.choice((32, 48, 64, 64, 72, 96, 128, 128))
    kind = draw.choice(("causal", "plain") if backend is FLASH else ("causal", "plain", "bias"))
    attend(
        backend, max(draw.choice((1024, 8192, 32768)) // keys, 1), 16, keys, size,
        group=1 if backend is EFFICIENT else draw.choice((1, 1, 4)), causal=kind == "causal",
        bias_rows=keys * (kind == "bias"), backward=True,
    )  # fmt: skip
for _ in range(70):
    keys, queries = draw.choice((100, 512, 2000, 8192, 32768)), draw.choice((1, 1, 1, 4, 16))
    attend(
        CUDNN, min(draw.choice((1, 4, 16, 64)), 2**18 // keys), 32, keys, draw.choice((64, 128, 128, 256)),
        group=draw.choice((1, 4, 4, 8)), queries=queries, bias_rows=queries * draw.choice((0, 0, 1)),
    )  # fmt: skip
