# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 1

# 256 threads need 2,048 half-precision elements for each to load 16 bytes.
elementwise:
  - {when: {itemsize: [1], numel: {min: 1048576}}, use: {BLOCK: 4096}}
  - {when: {itemsize: [2], numel: {min: 1048576}}, use: {BLOCK: 2048}}

# 160 KB of shared memory hold two buffers of this tile.
matmul:
  - when: {dtype: [float16, bfloat16], m: {min: 4096}, n: {min: 4096}, k: {min: 512}}
    use: {BLOCK_M: 256, BLOCK_N: 256, BLOCK_K: 64, num_warps: 8, num_stages: 2, matrix_instr_nonkdim: 16}

# One wave for each 32 rows of MFMA, and room to load the next keys meanwhile.
attention_forward:
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [none], queries: {min: 256}}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 4, num_stages: 2}
