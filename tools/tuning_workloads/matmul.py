"""For `flag-gems tune`: matrix products in the classes that no benchmark reaches."""

import torch
import torch.nn.functional as F

import flag_gems


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=flag_gems.device).to(dtype)


for batch, m, n, k in ((4, 128, 128, 256), (8, 256, 256, 512), (2, 128, 256, 8192)):
    normal(batch, m, k) @ normal(batch, n, k).mT
for m, n, k in ((128, 256, 8192), (256, 512, 2048), (512, 768, 1280)):
    F.linear(normal(m, k), normal(n, k))
for m, n, k in ((2048, 2048, 2), (8192, 4096, 4), (100_000, 64, 3)):
    normal(m, k, dtype=torch.float32) @ normal(k, n, dtype=torch.float32)
for m, n, k in ((2048, 2048, 512), (4096, 4096, 4096)):
    normal(m, 2 * k)[:, ::2] @ normal(k, n)

one = torch.ones((), device=flag_gems.device)
for m, n, k in ((128, 1024, 4096), (256, 2048, 4096), (512, 768, 768)):
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16)
for m, n, k in ((128, 4096, 4096), (1024, 1024, 1024), (2048, 4096, 2048), (512, 4096, 11008)):
    torch._int_mm(normal(m, k, dtype=torch.int8), normal(n, k, dtype=torch.int8).t())

for groups, m, n, k in ((8, 64, 2048, 768), (64, 96, 1536, 2048), (128, 64, 768, 2048)):
    ends = (torch.arange(1, groups + 1, device=flag_gems.device) * m // groups).int()
    torch._grouped_mm(normal(m, n).t(), normal(m, k), ends)  # a weight's gradient, from few tokens
for groups, m, n, k in ((8, 4096, 2048, 1024), (64, 8192, 768, 1024)):
    ends = (torch.arange(1, groups + 1, device=flag_gems.device) * m // groups).int()
    torch._grouped_mm(normal(m, k, dtype=torch.float32), normal(groups, n, k, dtype=torch.float32).mT, ends)

for batch, m, n, k in ((32, 1, 1024, 128), (64, 1, 128, 2048), (32, 16, 1024, 128), (8, 32, 4096, 1024)):
    normal(batch, m, k) @ normal(batch, n, k).mT
for m, n, k in ((1, 32768, 256), (16, 4096, 4096), (64, 11008, 4096), (250, 251, 253), (1001, 1003, 999)):
    F.linear(normal(m, k), normal(n, k)), normal(m, k) @ normal(k, n)
torch.backends.cuda.matmul.fp32_precision = "tf32"
for m, n, k in ((16, 4096, 4096), (512, 768, 768), (4096, 4096, 4096)):
    F.linear(normal(m, k, dtype=torch.float32), normal(n, k, dtype=torch.float32))
