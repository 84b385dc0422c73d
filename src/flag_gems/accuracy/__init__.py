"""Every answer to "is this result right?". They differ in what they can afford, and in what they know about the inputs.

| Module | Used by | Judges a result against |
|---|---|---|
| `compare` | the conformance suite | float64 and stock, for each element, on well-scaled random inputs |
| `agreement` | `verify` on a workload | float64, stock and perturbed inputs, for each element, on real data |
| `configs` | `tune` and `Kernel.autotune` | the default config and stock, for each element, at full size |
| `in_norm` | the benchmarks | stock, in the L2 norm, at full size |

It imports nothing else of flag_gems, so every layer can use it.
"""
