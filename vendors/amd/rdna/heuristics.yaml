# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 2

# RDNA 3's WMMA holds each operand twice in registers, so BLOCK_K is small and tiles are spread over eight waves.
# It has no float8 instructions, and emulating them over a large tile takes half a minute to compile.
matmul: &matmul
  - when: {dtype: [float8_e4m3fn, float8_e5m2]}
    use: {BLOCK_M: 32, BLOCK_N: 32, BLOCK_K: 32, num_warps: 4, num_stages: 2}
  - when: {dtype: [float16, bfloat16, int8], m: {min: 512}, n: {min: 512}}
    use: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 32, num_warps: 8, num_stages: 2}
grouped_mm: *matmul
scaled_matmul:
  - {when: {dtype: [float8_e4m3fn, float8_e5m2]}, use: {BLOCK_M: 16, BLOCK_N: 32, num_warps: 4, num_stages: 1}}
conv: &convolutions
  - {when: {dtype: [float16, bfloat16]}, use: {BLOCK_K: 32, num_stages: 2}}
conv_filter_grad: *convolutions

attention_forward:
  - {when: {dtype: [float16, bfloat16]}, use: {BLOCK_M: 64, BLOCK_N: 32, num_warps: 4, num_stages: 1}}
