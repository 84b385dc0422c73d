"""Times each provider against our kernel, to help decide what to prefer. In bfloat16, with the host's time."""

import time

import torch

import flag_gems

print(flag_gems.extern.enable())


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def microseconds(kernel, arguments, calls=30):
    kernel(*arguments)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        kernel(*arguments)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


ends = torch.arange(1, 9, device="cuda", dtype=torch.int32) * 1024
CALLS = [
    ("rms_norm", "standard", "16 x 4096", (random(16, 4096), random(4096), 1e-6)),
    ("rms_norm", "standard", "16384 x 4096", (random(16384, 4096), random(4096), 1e-6)),
    ("swiglu", "standard", "8192 x 14336", random(8192, 28672).chunk(2, -1)),
    ("attention", "standard", "causal, 4 x 32 x 2048 x 128", (*random(3, 4, 32, 2048, 128), None, 0.0, True)),
    ("mm", "default", "4096 x 4096 x 4096", tuple(random(2, 4096, 4096))),
    ("_grouped_mm", "default", "8 x 1024 x 4096 x 4096", (random(8192, 4096), random(8, 4096, 4096).mT, ends)),
]

for op, variant, size, arguments in CALLS:
    names = ["auto", *{"flashinfer", "cutlass"} & set(flag_gems.KERNEL_REGISTRY.list_available(op, variant))]
    kernels = {name: flag_gems.KERNEL_REGISTRY.resolve(op, variant, name) for name in names}
    rounds = [{name: microseconds(kernel, arguments) for name, kernel in kernels.items()} for _ in range(3)]
    print(f"{op}, {size}:", ", ".join(f"{name} {min(each[name] for each in rounds):.0f} µs" for name in names))
