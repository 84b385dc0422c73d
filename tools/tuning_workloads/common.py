"""For `flag-gems tune`: common ops at shapes between the benchmarks', so that rules rest on more."""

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

for length in (1001, 5001, 9999):
    rows_of(length, torch.float32).cumsum(0)

for height, width in ((12289, 4099), (2048, 30523), (30523, 2048)):
    turned = normal(width, height).t()
    turned.contiguous(), turned + normal(height, width)

# The shapes below lie on either side of the routing rules that no benchmark reaches.
for rows, length in ((8, 768), (256, 512), (512, 1024), (4096, 384), (8192, 1024), (128, 2048), (1024, 2048)):
    x, weight = normal(rows, length).requires_grad_(), normal(length).requires_grad_()
    for y in (F.layer_norm(x, [length], weight, weight), F.rms_norm(x, [length], weight)):
        torch.autograd.grad(y, (x, weight), torch.randn_like(y))

for dtype in (torch.bfloat16, torch.float16):  # float16 is cuDNN's
    for shape in ((8, 64, 8, 8), (16, 128, 14, 14), (8, 64, 56, 56), (32, 128, 28, 28), (32, 64, 112, 112)):
        x = normal(*shape, dtype=dtype).requires_grad_()
        mean, variance, weight = (torch.ones(shape[1], device=x.device) for _ in range(3))
        y = F.batch_norm(x, mean, variance, weight.requires_grad_(), weight, training=True)
        torch.autograd.grad(y, (x, weight), torch.randn_like(y))

for shape in ((1, 8, 16, 16), (2, 16, 32, 32), (16, 64, 96, 96)):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = normal(*shape).contiguous(memory_format=layout).requires_grad_()
        F.max_pool2d(x, 7, 2), F.avg_pool2d(x, 7, 2)
        y = F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True)
        torch.autograd.grad(y, x, torch.randn_like(y))

torch.cat([normal(2_000_001) for _ in range(4)])
for rows, width in ((300_000, 4), (1_000_000, 16), (500_000, 48)):
    indices = torch.randint(50_000, (rows,), device=flag_gems.device)
    normal(50_000, width).index_add_(0, indices, normal(rows, width))
    aten.embedding_dense_backward(normal(rows, width), indices, 50_000, -1, False)
normal(8192, 1024).scatter_reduce_(
    0, torch.randint(8192, (8192, 1024), device=flag_gems.device), normal(8192, 1024), "amax"
)

for shape, dtype in (
    *((shape, torch.float16) for shape in ((512, 256, 7, 7), (1024, 512, 7, 7), (4096, 512, 3, 3))),
    *((shape, torch.float64) for shape in ((32, 64, 56, 56), (16, 128, 112, 112), (128, 512, 14, 14))),
):
    x = normal(*shape, dtype=dtype).requires_grad_()
    mean, variance, weight = (normal(shape[1], dtype=torch.promote_types(dtype, torch.float32)).abs() for _ in range(3))
    y = F.batch_norm(x, mean, variance, weight.requires_grad_(), weight, training=True)
    torch.autograd.grad(y, (x, weight), torch.randn_like(y))
for shape in ((8, 64, 56, 56), (8, 256, 56, 56), (16, 1024, 14, 14)):  # frozen, as in a detector's backbone
    x, mean, weight = normal(*shape).requires_grad_(), normal(shape[1]), normal(shape[1]).requires_grad_()
    y = F.batch_norm(x, mean, mean.abs(), weight, weight)
    torch.autograd.grad(y, (x, weight), torch.randn_like(y))

for count, slots in ((100_000, 1001), (4_000_000, 1_000_001)):
    indices = torch.randint(slots, (count,), device=flag_gems.device)
    normal(slots).scatter_add_(0, indices, normal(count))
for rows, width in ((4096, 256), (100_000, 64), (20_000, 2048)):
    indices = torch.randint(5000, (rows,), device=flag_gems.device)
    table, added = (normal(count, width).abs().to(torch.uint8) for count in (5000, rows))
    for deterministic in (True, False):
        torch.set_deterministic_debug_mode(int(deterministic))
        table.index_add_(0, indices, added), table.index_put_((indices,), added, accumulate=True)
