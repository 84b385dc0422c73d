# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 2

# 256 threads need 2,048 half-precision elements for each to load 16 bytes.
elementwise:
  - {when: {itemsize: [1], numel: {min: 1048576}}, use: {BLOCK: 4096}}
  - {when: {itemsize: [2, 4], numel: {min: 1048576}}, use: {BLOCK: 2048}}

# A tile of 256 x 256 would fit the 160 KB of shared memory, but spills registers. A deeper pipeline uses the room.
matmul:
  - when: {dtype: [float16, bfloat16], m: {min: 4096}, n: {min: 2048}, k: {min: 512}}
    use: {BLOCK_M: 256, BLOCK_N: 128, BLOCK_K: 64, num_warps: 8, num_stages: 3, matrix_instr_nonkdim: 16}

# One wave for each 32 rows of MFMA, and room to load the next keys meanwhile.
attention_forward:
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [none], queries: {min: 256}}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 4, num_stages: 2}
