# Configs for Hopper. The first rule that matches is used.
# `flag-gems tune --export` maintains this file: see docs/tuning.md. Brackets give our speed over stock's in each class.
version: 1

# Left alone, the compiler spends registers on loading early, and fewer programs fit on a processor.
norm_rows:
  - {when: {dtype: [float16, bfloat16], length: {min: 14337, max: 16384}}, use: {maxnreg: 64}}
  - {when: {dtype: [float16, bfloat16], ragged: true, length: {min: 4097, max: 5120}}, use: {maxnreg: 48}}
norm_planes:
  - {when: {dtype: [float16, bfloat16], ragged: false}, use: {maxnreg: 64}}
  - {when: {dtype: [float16, bfloat16]}, use: {maxnreg: 72}}  # ragged planes spill at 64

sort_items:
  - {when: {}, use: {DOUBLES: 1}}  # float64 runs at half the rate of float32

# Stock computes float32 attention from three TF32 products as well.
# Keeping denormal weights would triple the cost of exp2.
attention_forward:
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [vector, matrix]}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
  - when: {dtype: [float16, bfloat16], head: {max: 64}}
    use: {BLOCK_M: 64, BLOCK_N: 128, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 2}
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 128, BLOCK_N: 128, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 3}
  - when: {dtype: [float16, bfloat16]}
    use: {BLOCK_M: 128, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 2}
attention_backward_queries:
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
  - when: {dtype: [float16, bfloat16], head: {max: 64}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 128, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 3}
attention_backward_keys:
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 2}
attention_packed:
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
  - when: {streams: {min: 32}, head: {max: 128}, packed: {max: 32}, keys: {min: 1025}, bias: none}
    use: {enable_reflect_ftz: true, BLOCK_N: 128, PER_PROCESSOR: 1, num_warps: 4, num_stages: 3}
  - when: {streams: {min: 64}, head: {max: 128}}
    use: {enable_reflect_ftz: true, num_stages: 4}
  - use: {enable_reflect_ftz: true}
