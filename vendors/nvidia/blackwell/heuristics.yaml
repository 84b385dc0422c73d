# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 2

# `tcgen05.mma` is at its fastest with 128 rows, and keeps its accumulator in tensor memory, which leaves room for 256 columns.
matmul:
  - when: {dtype: [float16, bfloat16], m: {min: 2048}, n: {min: 2048}, k: {min: 512}}
    use: {BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, num_warps: 8, num_stages: 4}

# Twice Hopper's bandwidth for about as many SMs: each needs more bytes in flight.
elementwise:
  - {when: {itemsize: [2], dense: true, numel: {min: 4194304}}, use: {BLOCK: 2048}}

# Stock computes float32 attention from three TF32 matmuls (3xTF32) as well. Keeping denormal weights would triple the cost of exp2.
attention_forward:
  - &float32 {when: {dtype: [float32]}, use: {PRECISION: tf32x3, enable_reflect_ftz: true}}
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [none], queries: {min: 256}}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 8, num_stages: 2, enable_reflect_ftz: true}
  - &flush {use: {enable_reflect_ftz: true}}
attention_backward_queries: [*float32, *flush]
attention_backward_keys: [*float32, *flush]
attention_packed: [*float32, *flush]
