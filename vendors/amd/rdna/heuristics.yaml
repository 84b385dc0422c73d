# Reasoned from the hardware and from the compiler's output, not measured. See docs/tuning.md.
version: 1

# RDNA 3's WMMA holds each operand twice in registers, so steps are shallow and tiles are spread over eight waves.
matmul: &products
  - when: {dtype: [float16, bfloat16], m: {min: 512}, n: {min: 512}}
    use: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 32, num_warps: 8, num_stages: 2}
grouped_mm: *products
conv: &convolutions
  - {when: {dtype: [float16, bfloat16]}, use: {BLOCK_K: 32, num_stages: 2}}
conv_filter_grad: *convolutions

attention_forward:
  - {when: {dtype: [float16, bfloat16]}, use: {BLOCK_M: 64, BLOCK_N: 32, num_warps: 4, num_stages: 1}}
