"""A workload for `flag-gems tune --export`: common ops at shapes between the benchmarks', so that rules rest on more.

flag-gems tune tools/tuning_shapes.py --measurements FOLDER
"""

import torch
import torch.nn.functional as F

import flag_gems

aten = torch.ops.aten
ELEMENTS = 40_000_000


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=flag_gems.device)


def rows_of(length: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return normal(2 * ELEMENTS // dtype.itemsize // length, length, dtype=dtype)


for length in (1024, 1536, 2048, 2999, 3072, 6144, 8192):
    x, weight = rows_of(length), normal(length)
    _, mean, rstd = aten.native_layer_norm(x, [length], weight, weight, 1e-5)
    aten.native_layer_norm_backward(normal(*x.shape), x, [length], mean, rstd, weight, weight, [True] * 3)
    x.softmax(-1), x.sum(0), torch.var_mean(x, -1)
    rows_of(length, torch.float32).cumsum(0)

for vocabulary in (30522, 49152, 65536, 100277, 151936, 256000):
    logits = rows_of(vocabulary)
    logits.log_softmax(-1), logits.argmax(-1)
    rows_of(vocabulary, torch.float32).topk(50)

for height, width in ((8192, 8192), (5001, 7003), (768, 65536), (16384, 3001), (3001, 16384)):
    turned = normal(width, height).t()
    turned.contiguous(), turned + normal(height, width)

for length in (1000, 1024, 1500, 4096):
    rows_of(length, torch.float32).sort()

for shape in ((32, 256, 64, 64), (16, 640, 64, 64), (8, 128, 192, 192), (128, 512, 28, 28), (48, 384, 47, 47)):
    F.group_norm(normal(*shape), 32, normal(shape[1]), normal(shape[1]))

for tokens, vocabulary, size in ((16384, 50304, 2048), (32768, 32000, 1024), (8191, 151936, 3584)):
    indices = torch.randint(vocabulary, (tokens,), device=flag_gems.device)
    aten.embedding_dense_backward(normal(tokens, size), indices, vocabulary, -1, False)
