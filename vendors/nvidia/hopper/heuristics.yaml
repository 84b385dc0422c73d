# Configs for Hopper. The first rule that matches is used.
# `flag-gems tune --export` maintains this file: see docs/tuning.md. `measured` is our speed over stock's in each class.
version: 2

# Left alone, the compiler spends registers on loading early, and fewer programs fit on an SM.
norm_rows:
  - when: {dtype: [float16, bfloat16], length: {min: 14337, max: 16384}}
    use: {maxnreg: 64}
    measured: '1 case, 1.68x stock'
  - when: {dtype: [float16, bfloat16], ragged: true, length: {min: 4097, max: 5120}}
    use: {maxnreg: 48}
    measured: '2 cases, 2.83x to 3.19x stock'
  - when: {length: {min: 2049, max: 32768}, rows: {min: 513, max: 1024}, dtype: [float16, bfloat16], ragged: [false]}
    use: {per_thread: 16, least_warps: 4}
    why: gains 1.11x
    measured: '3 cases, 1.75x to 3.00x stock'

norm_planes:
  - when: {dtype: [float16, bfloat16], ragged: false}
    use: {maxnreg: 64}
    measured: '4 cases, 2.38x to 8.10x stock'
  - when: {dtype: [float16, bfloat16]}
    use: {maxnreg: 72}
    why: ragged planes spill at 64
    measured: '12 cases, 0.79x to 15.42x stock'

# Given the registers, the compiler issues all of an iteration's loads before it uses the first.
mla_merge:
  - use: {maxnreg: 168}

sort_items:
  - when: {}
    use: {DOUBLES: 1}
    why: float64 runs at half the rate of float32
    measured: '36 cases, 1.40x to 12.53x stock'

# Stock computes float32 attention from three TF32 matmuls (3xTF32) as well.
# Keeping denormal weights would triple the cost of exp2.
attention_forward:
  - when: {dtype: [float32], head: {max: 128}}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true, BLOCK_M: 128, BLOCK_N: 64, num_warps: 8, num_stages: 3}
    why: gains 1.59x
    measured: '4 cases, 0.83x to 1.59x stock'
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
    measured: unmeasured
  - when: {dtype: [float16, bfloat16], head: {min: 65, max: 128}, bias: [vector, matrix]}
    use: {BLOCK_M: 128, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 3}
    why: gains 1.29x
    measured: '13 cases, 0.39x to 3.01x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 128}, bias: [vector, matrix]}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
    measured: '19 cases, 0.51x to 3.42x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 32}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
    why: gains 1.16x
    measured: '13 cases, 1.03x to 4.05x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 64}}
    use: {BLOCK_M: 64, BLOCK_N: 128, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 2}
    measured: '8 cases, 0.83x to 1.48x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 128, BLOCK_N: 128, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 3}
    measured: '7 cases, 0.54x to 1.41x stock'
  - when: {dtype: [float16, bfloat16]}
    use: {BLOCK_M: 128, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 8, num_stages: 2}
    measured: '11 cases, 0.74x to 3.79x stock'

attention_backward_queries:
  - when: {dtype: [float32], head: {min: 33, max: 64}, bias: [none], queries: {min: 129}}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true, BLOCK_M: 128, BLOCK_N: 128, num_warps: 8, num_stages: 2}
    why: gains 1.19x
    measured: '2 cases, 0.96x to 1.03x stock'
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
    measured: '2 cases, 0.40x to 0.43x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 64}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
    measured: '37 cases, 0.71x to 5.55x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 2}
    why: gains 1.05x
    measured: '22 cases, 0.85x to 2.01x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 256}}
    use: {BLOCK_M: 64, BLOCK_N: 64, num_warps: 4, num_stages: 2}
    why: gains 1.15x
    measured: '4 cases, 0.63x to 7.82x stock'

attention_backward_keys:
  - when: {dtype: [float32], head: {min: 33, max: 64}, bias: [none], queries: {min: 129}}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true, BLOCK_M: 64, BLOCK_N: 128, num_warps: 8, num_stages: 3}
    why: gains 1.18x
    measured: '2 cases, 0.96x to 1.03x stock'
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
    measured: '2 cases, 0.40x to 0.43x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 32}}
    use: {BLOCK_M: 32, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
    why: gains 1.10x
    measured: '16 cases, 0.85x to 5.55x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 64}, keys: {max: 128}, bias: [none]}
    use: {BLOCK_M: 32, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 3}
    why: gains 1.07x
    measured: '11 cases, 1.02x to 2.79x stock'
  - when: {dtype: [float16, bfloat16], head: {max: 128}}
    use: {BLOCK_M: 64, BLOCK_N: 64, DESCRIPTORS: true, enable_reflect_ftz: true, num_warps: 4, num_stages: 2}
    measured: '32 cases, 0.71x to 2.90x stock'

attention_spans:
  - use: {BLOCK_M: 1, BLOCK_N: 512, num_warps: 1}
    why: one warp reduces a row without barriers

attention_packed:
  - when: {dtype: [float32]}
    use: {PRECISION: tf32x3, enable_reflect_ftz: true}
    measured: '1 case, 4.10x stock'
  - when: {streams: {min: 32}, head: {max: 128}, packed: {max: 32}, keys: {min: 1025}, bias: none}
    use: {enable_reflect_ftz: true, BLOCK_N: 128, PER_PROCESSOR: 1, num_warps: 4, num_stages: 3}
    measured: '16 cases, 0.91x to 5.26x stock'
  - when: {streams: {min: 64, max: 132}, head: {min: 65, max: 128}, packed: {min: 33, max: 64}, keys: {min: 1025}, bias:
      [none]}
    use: {enable_reflect_ftz: true, num_stages: 5, BLOCK_N: 64, PER_PROCESSOR: 1, num_warps: 4}
    why: gains 1.46x
    measured: '2 cases, 2.08x stock'
  - when: {streams: {min: 129}, head: {max: 64}, packed: {max: 32}, keys: {min: 2049}, bias: [vector]}
    use: {enable_reflect_ftz: true, num_stages: 4, BLOCK_N: 64, PER_PROCESSOR: 2, num_warps: 4}
    why: gains 1.15x
    measured: '2 cases, 0.99x stock'
  - when: {streams: {min: 64}, head: {max: 128}}
    use: {enable_reflect_ftz: true, num_stages: 4}
    measured: '5 cases, 0.90x to 2.87x stock'
  - when: {streams: {min: 17}, head: {max: 64}, packed: {max: 32}, keys: {min: 16385}, bias: [vector]}
    use: {enable_reflect_ftz: true, BLOCK_N: 64, PER_PROCESSOR: 3, num_warps: 4, num_stages: 3}
    why: gains 1.21x
    measured: '1 case, 1.00x stock'
  - when: {}
    use: {enable_reflect_ftz: true}
    measured: '45 cases, 0.81x to 6.40x stock'

index_segments:
  - when: {rows: {min: 513}, columns: {min: 9, max: 1024}, slots: {max: 131072}, dtype: [float16, bfloat16]}
    use: {TILE: 512, UNROLL: 4, num_warps: 2}
    why: gains 1.11x
    measured: '8 cases, 1.92x to 7.08x stock'

norm_rows_backward:
  - when: {length: [896, 1664, 1792]}
    use: {per_thread: 16}
    keep: true
    why: a row of seven pieces spills with 32
  - when: {length: {min: 3073, max: 3584}}
    use: {per_thread: 16}
    keep: true
    why: 'the same, which took 1.5x the time'
  - when: {length: {min: 257, max: 4096}, rows: {min: 257, max: 65536}, dtype: [float16, bfloat16], sums: [2], ragged:
      [false]}
    use: {per_thread: 32, resident: 5120, stages: 5}
    why: gains 1.05x
    measured: '11 cases, 1.18x to 3.53x stock'
  - when: {length: {min: 257, max: 1024}, rows: {min: 1025, max: 16384}, dtype: [float16, bfloat16], sums: [1], ragged:
      [false]}
    use: {per_thread: 32, resident: 5120, stages: 5}
    why: gains 1.13x
    measured: '2 cases, 1.63x to 2.39x stock'

elementwise_tiled:
  - when: {rows: {min: 257}, cols: {min: 1025}, itemsize: [2], inputs: [1], ragged: [true]}
    use: {ROWS: 128, COLS: 128, num_warps: 16}
    why: gains 1.21x
    measured: '5 cases, 3.97x to 4.53x stock'
  - when: {rows: {min: 8193}, cols: {min: 2049, max: 4096}, itemsize: [2], inputs: [3], ragged: [true]}
    use: {ROWS: 128, COLS: 64, num_warps: 16}
    why: gains 1.21x
    measured: '1 case, 3.84x stock'
  - when: {rows: {min: 513, max: 4096}, cols: {min: 8193}, itemsize: [2], inputs: [3], ragged: [true]}
    use: {ROWS: 64, COLS: 128, num_warps: 4}
    why: gains 1.09x
    measured: '2 cases, 3.48x to 3.82x stock'

reduce_rows:
  - when: {key: [argmax], dtype: [float16, bfloat16], outputs: {min: 513}, length: {min: 16385, max: 32768}, aligned:
      [false]}
    use: {LANES: 64, UNROLL: 4, num_warps: 2}
    why: gains 1.22x
    measured: '1 case, 1.60x stock'

reduce_columns:
  - when: {key: [sum.dim_IntList], dtype: [float16, bfloat16], outputs: {min: 257, max: 8192}, length: {min: 513, max:
      2048}, aligned: [true]}
    use: {LANES: 2, UNROLL: 8, FILL: 1, num_warps: 8}
    why: gains 1.07x
    measured: '2 cases, 1.97x to 3.78x stock'

softmax_board:
  - when: {rows: {min: 129}, length: {min: 32769, max: 131072}, dtype: [float16, bfloat16], backward: [false], lags:
      [true]}
    use: {HELD: 2048, LAGS: true, num_warps: 2}
    why: gains 1.03x
    measured: '4 cases, 1.16x to 1.80x stock'

random_runs:
  - when: {numel: {min: 524289, max: 8388608}, dtype: [float16, bfloat16], op: [dropout]}
    use: {BLOCK: 4096, num_warps: 8}
    why: gains 1.09x
    measured: '2 cases, 1.28x to 1.34x stock'

scan_across:
  - when: {ragged: [true], length: {min: 2049, max: 8192}, lines: {min: 1025, max: 16384}, dtype: [float32], op:
      [cumsum]}
    use: {LANES: 32, BLOCK: 16, DEPTH: 8, num_warps: 4}
    why: gains 1.88x
    measured: '2 cases, 15.59x to 27.71x stock'
  - when: {ragged: [true], length: {min: 1025, max: 2048}, lines: {min: 4097, max: 32768}, dtype: [float32], op:
      [cumsum]}
    use: {LANES: 64, BLOCK: 8, DEPTH: 8, num_warps: 4}
    why: gains 1.41x
    measured: '1 case, 10.11x stock'
  - when: {ragged: [false], length: {min: 513, max: 16384}, lines: {min: 513, max: 2048}, dtype: [float32], op:
      [cumsum]}
    use: {LANES: 16, BLOCK: 64, DEPTH: 8, num_warps: 8}
    why: gains 1.15x
    measured: '2 cases, 62.08x to 74.33x stock'
  - when: {ragged: [false], length: {min: 1025, max: 4096}, lines: {min: 2049, max: 32768}, dtype: [float32], op:
      [cumsum]}
    use: {LANES: 64, BLOCK: 16, DEPTH: 8, num_warps: 8}
    why: gains 1.07x
    measured: '2 cases, 9.11x to 19.60x stock'

stencil:
  - when: {op: [upsample_antialiased_backward], dims: [2], taps: {min: 3, max: 4}, numel: {min: 4194305}, dtype:
      [float16, bfloat16]}
    use: {per_thread: 2, REPEAT: 8}
    why: gains 1.24x
    measured: '2 cases, 12.17x to 35.92x stock'
  - when: {op: [max_pool], dims: [2], taps: {min: 33, max: 64}, numel: {min: 524289, max: 4194304}, dtype: [float16,
      bfloat16]}
    use: {per_thread: 2, REPEAT: 8}
    why: gains 1.22x
    measured: '1 case, 1.90x stock'
  - when: {op: [upsample_linear], dims: [2], taps: {min: 3, max: 4}, numel: {min: 16777217}, dtype: [float16, bfloat16]}
    use: {per_thread: 2, REPEAT: 8}
    why: gains 1.18x
    measured: '1 case, 19.45x stock'

upsample_repeat:
  - when: {across: [2], numel: {min: 16777217}}
    use: {elements: 1024}
    why: gains 1.08x
    measured: '2 cases, 2.59x to 2.60x stock'

fused_optimizer:
  - when: {numel: {min: 524289, max: 4194304}, tensors: {min: 129, max: 256}, itemsize: [4], operands: [4]}
    use: {BLOCK: 512, steps: 16}
    why: gains 1.15x
    measured: '1 case, 2.27x stock'

index_read:
  - when: {numel: {min: 16777217}, columns: [1], itemsize: [2]}
    use: {TILE: 4096, num_warps: 16}
    why: gains 1.22x in rows of 50,257
    measured: '2 cases, 1.28x to 1.46x stock'

index_atomic:
  - when: {numel: {min: 4194305}, columns: [1], itemsize: [4]}
    use: {TILE: 2048, num_warps: 8}
    why: gains 1.12x
    measured: '2 cases, 1.70x to 2.92x stock'

batch_norm_channels:
  - when: {size: {min: 8193, max: 16384}, channels: {min: 513, max: 1024}, lanes: [4], dtype: [float16, bfloat16]}
    use: {per_thread: 32, num_warps: 8}
    why: gains 1.07x
    measured: '2 cases, 1.16x to 3.10x stock'

batch_norm_channels_backward:
  - when: {size: {min: 8193, max: 16384}, channels: {min: 513, max: 1024}, lanes: [4], dtype: [float16, bfloat16]}
    use: {per_thread: 32, num_warps: 16}
    why: gains 1.11x
    measured: '2 cases, 1.23x to 2.41x stock'

matmul_unaligned:
  - when: {dtype: [float16, bfloat16], batch: [1], m: {min: 2049, max: 4096}, n: {min: 513, max: 1024}, k: {min: 32769,
      max: 65536}, gflop: {min: 128.0}, layout: [nn], addend: [false], has_lines: [true]}
    use: {STAGING_BYTES: 67108864}
    why: gains 1.24x
    measured: '1 case, 2.78x stock'

# `fill` is the share of the waves' tiles that holds results. cuBLAS has other tiles for the sizes that leave ours empty.
matmul_epilogue:
  - when: {dtype: [float32]}
    use: {FUSES: false}
  - when: {gluon: false}
    use: {FUSES: false}
  - when: {epilogue: [gated], m: {min: 1024}, k: {min: 512, max: 2048}, waves: {min: 3}, fill: {min: 0.88}}
    use: {FUSES: true}
    measured: '10 cases, 1.12x to 1.56x stock, and 1.03x or more with the backward pass'
  - when: {epilogue: [gated], m: {min: 1024}, k: {min: 512, max: 8192}, waves: {min: 3}, fill: {min: 0.94}}
    use: {FUSES: true}
    measured: '3 cases, 1.06x to 1.08x stock'
  - when: {epilogue: [head], m: {min: 512}, k: {min: 512}, waves: {min: 8}, fill: {min: 0.88}}
    use: {FUSES: true}
    measured: '7 cases, 1.16x to 1.41x stock'
  - when: {epilogue: [head_details], m: {min: 1024}, k: {min: 1536}, waves: {min: 8}, fill: {min: 0.88}}
    use: {FUSES: true}
    measured: '3 cases, 1.04x to 1.11x stock'
  - when: {epilogue: [merged], m: {min: 1024}, k: {min: 1024, max: 4096}, waves: {min: 4}, fill: {min: 0.95}}
    use: {FUSES: true}
    measured: '4 cases, 1.02x to 1.11x stock'
  - when: {epilogue: [summed, residual], m: {min: 1024}, k: {min: 1024, max: 16384}, fill: {min: 0.95}}
    use: {FUSES: true}
    measured: '13 cases, 0.99x to 1.20x stock'
  - when: {epilogue: [summed], m: {min: 1024}, k: {min: 1024, max: 2048}, fill: {min: 0.84}}
    use: {FUSES: true}
    measured: '2 cases, 1.27x to 1.46x stock'

matvec:
  - when: {dtype: [float16, bfloat16], batch: [1], m: [1], n: {min: 257, max: 512}, k: {min: 1025, max: 2048}, gflop:
      {min: 0.0009766, max: 0.007812}, layout: [nt], addend: [false]}
    use: {BLOCK_N: 2, BLOCK_K: 2048, num_warps: 8}
    why: gains 1.22x
    measured: '1 case, 2.59x stock'

topk_short:
  - when: {length: {min: 1025, max: 2048}, lines: {min: 1025}, dtype: [float16, bfloat16]}
    use: {PER_THREAD: 32}
    why: gains 1.17x
    measured: '1 case, 5.08x stock'

attention_forward_specialised:
  - when: {backend: [cudnn], dtype: [float16, bfloat16], head: [64], queries: {min: 2049, max: 4096}, keys: {min: 65,
      max: 256}, rows: {min: 65537}, key_rows: {min: 2049, max: 32768}, group: [1], causal: [false], bias: [none]}
    use: {CONSUMERS: 2}
    why: gains 1.10x
    measured: '2 cases, 0.93x to 1.14x stock'

matmul:
  - when: {precision: [ieee], terms: [1], dtype: [float32], batch: [1], m: {min: 65, max: 512}, n: {min: 513, max:
      2048}, k: {min: 513, max: 1024}, gflop: {min: 0.0625, max: 8.0}, layout: [nt], addend: [false]}
    use: {BLOCK_M: 128, BLOCK_N: 64, num_warps: 4, num_stages: 3}
    why: gains 1.68x
    measured: '2 cases, 0.60x to 0.78x stock'
  - when: {precision: [native], terms: [1], dtype: [float16, bfloat16], batch: [1], m: {min: 129, max: 256}, n: {min:
      129, max: 256}, k: {min: 129, max: 256}, gflop: {min: 0.01562, max: 0.125}, layout: [nt], addend: [false]}
    use: {BLOCK_M: 32, BLOCK_N: 64, num_warps: 4, num_stages: 3}
    why: gains 1.71x
    measured: '1 case, 1.68x stock'
  - when: {precision: [ieee], terms: [1], dtype: [float32], batch: [1], m: {min: 1025, max: 8192}, n: {min: 1025, max:
      4096}, k: {min: 2, max: 4}, gflop: {min: 0.007812}, layout: [nn], addend: [false]}
    use: {BLOCK_M: 64, BLOCK_N: 64, num_warps: 4, num_stages: 4}
    why: gains 1.23x
    measured: '2 cases, 0.97x to 0.98x stock'

matvec_across:
  - when: {dtype: [float16, bfloat16], batch: [1], m: [1], n: {min: 16385, max: 32768}, k: {min: 129, max: 256}, gflop:
      {min: 0.007812, max: 0.0625}, layout: [nn], addend: [false]}
    use: {BLOCK_N: 64, BLOCK_K: 128, num_warps: 8}
    why: gains 1.18x
    measured: '1 case, 0.98x stock'

recurrence_scan_backward:
  - {when: {block: 32, chunk: 64}, use: {num_warps: 8}}

# Keeping denormal decays and sigmoids would triple the cost of exp2.
recurrence_channel_prepare: &flush_denormals
  - use: {enable_reflect_ftz: true}
recurrence_channel_gradients: *flush_denormals
causal_conv1d: *flush_denormals
causal_conv1d_tiled: *flush_denormals
causal_conv1d_backward: *flush_denormals

matmul_projection:
  - when: {dtype: [int32], m: {max: 32}}
    use: {BLOCK_K: 256, num_stages: 4}
    why: an int4 layer gains 1.23x at 32 rows, and would lose 1.32x at 64
    measured: unmeasured
  - when: {dtype: [int32, int8]}
    use: {BLOCK_K: 128, num_stages: 4}
    measured: unmeasured
  - when: {m: {max: 16}}
    use: {num_stages: 5}
    measured: unmeasured
  - when: {}
    use: {num_stages: 6}
    measured: unmeasured

attention_decode:
  - when: {}
    use: {num_stages: 3}
    measured: unmeasured

scaled_matmul:
  - when: {dtype: [float8_e4m3fn], experts: 1, m: {min: 65, max: 256}, n: {max: 8192}}
    use: {BLOCK_N: 64, num_stages: 6}
    why: gains 1.19x to 1.48x
    measured: '3 cases, 0.91x to 1.04x stock'

scaled_matmul_skinny:
  - when: {n: {max: 16}}
    use: {num_stages: 8}
    measured: '3 cases, 0.69x to 1.43x stock'

lora_matmul:
  - when: {gluon: true, m: {min: 2048}, n: {min: 2048}, k: {min: 2048}, fill: {min: 0.9}}
    use: {FUSES: true}
    why: against cuBLAS and a second kernel, it gains up to 1.2x with a short K, and is level with a K of 14,336 or more
    measured: '8 cases, 1.01x to 1.22x stock'
