# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 2

# `mma.sync` reads its operands through registers, so a wide tile saves loads. Two buffers take 96 KB, which Ada has too.
matmul:
  - when: {dtype: [float16, bfloat16], m: {min: 2048}, n: {min: 2048}, k: {min: 512}}
    use: {BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, num_warps: 8, num_stages: 3}

# Stock computes float32 attention from three TF32 matmuls (3xTF32) as well. Keeping denormal weights would triple the cost of exp2.
attention_forward:
  - &float32 {when: {dtype: [float32]}, use: {PRECISION: tf32x3, enable_reflect_ftz: true}}
  - when: {dtype: [float16, bfloat16], head: {max: 64}, bias: [none], queries: {min: 256}}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 4, enable_reflect_ftz: true}
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [none], queries: {min: 256}}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 8, enable_reflect_ftz: true}
  - &flush {use: {enable_reflect_ftz: true}}
attention_backward_queries: [*float32, *flush]
attention_backward_keys: [*float32, *flush]
attention_packed: [*float32, *flush]
