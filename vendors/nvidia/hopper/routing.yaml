# Calls that stock runs faster on an H100, or may. The default policy leaves them to it.
# `flag-gems tune --export` maintains this file: see docs/tuning.md. `measured` is our speed over stock's in each class.
version: 2

# --- pointwise ---

# These are bound by arithmetic.
elementwise:
  - when: {function: [power, atan2], itemsize: [2], dense: true, numel: {min: 262144}}
    measured: '2 cases, 0.83x to 0.91x stock'
  - when: {function: [gcd, lcm, chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v,
      chebyshev_polynomial_w, shifted_chebyshev_polynomial_t, shifted_chebyshev_polynomial_u,
      shifted_chebyshev_polynomial_v, shifted_chebyshev_polynomial_w], numel: {min: 16384}}
    measured: '2 cases, 0.83x to 1.01x stock'
  - when: {function: [igamma, igammac, special_log_ndtr], numel: {min: 1024}}
    why: igamma computes in float64
    measured: '2 cases, 0.28x to 0.56x stock'

# With one list to read, stock takes 110 tensors a launch to our 32.
foreach:
  - when: {operands: [2], tensors: {min: 33}, numel: {max: 16000000}}
    measured: '2 cases, 0.29x to 0.94x stock'

foreach_norm:
  - when: {tensors: {min: 33}, numel: {max: 200000000}}
    measured: '2 cases, 0.81x to 0.97x stock'

# --- reductions, softmax and losses ---

norm_of_any_order:
  - when: {numel: {min: 1000000}}
    measured: '1 case, 0.91x stock'

# Stock counts with atomics in shared memory, which Triton lacks.
histc:
  - when: {}
    measured: '3 cases, 0.33x to 0.81x stock'

histogram:
  - when: {bins: {min: 513}}
    keep: true
    why: 'by the wall clock, 0.81x to 1.28x stock'
  - when: {weighted: true}
    keep: true
    why: 'by the wall clock, 1.03x to 1.09x stock'

# --- norms, pooling and resampling ---

# Sizes between a measured loss and a measured win go to stock.
norm_rows_backward:
  - when: {rows: {max: 255}, length: {max: 1024}}
    measured: '3 cases, 0.89x to 1.02x stock'
  - when: {length: {min: 577, max: 2048}, rows: {max: 2048}}
    measured: '9 cases, 1.04x to 1.66x stock'

layer_norm_backward:
  - when: {numel: {max: 1048576}}
    measured: '5 cases, 0.89x to 1.18x stock'

rms_norm_backward:
  - when: {numel: {max: 1048576}}
    measured: '10 cases, 0.95x to 3.25x stock'

batch_norm_training:
  - when: {numel: {max: 1048576}}
    measured: '8 cases, 0.83x to 2.68x stock'

batch_norm_gradients:
  - when: {staged: true, numel: {max: 8388608}}
    measured: '3 cases, 0.99x to 1.20x stock'
  - when: {training: false, numel: {max: 8388608}}
    measured: '3 cases, 1.00x to 2.34x stock'

# Against cuDNN in training. `staged` takes several launches.
library_batch_norm:
  - when: {training: true, channels_last: true}
    measured: '4 cases, 0.67x to 1.03x stock'
  - when: {training: true, numel: {max: 6000000}}
    measured: '6 cases, 0.79x to 3.31x stock'
  - when: {training: true, staged: true, numel: {max: 33554432}}
    measured: unmeasured
  - when: {training: true, dtype: [float64], numel: {max: 33554432}}
    measured: unmeasured

library_batch_norm_backward:
  - when: {channels_last: true}
    measured: '4 cases, 0.65x to 0.92x stock'
  - when: {numel: {max: 6000000}}
    measured: '6 cases, 0.91x to 4.71x stock'
  - when: {staged: true, numel: {max: 33554432}}
    measured: unmeasured
  - when: {dtype: [float64], numel: {max: 33554432}}
    measured: unmeasured

stencil_small:
  - when: {}
    measured: '8 cases, 0.60x to 3.43x stock'

stencil:
  - when: {numel: {min: 5409, max: 2073599}, op: [avg_pool, max_pool], taps: {min: 37}}
    measured: '1 case, 1.01x stock'
  - when: {op: [max_pool], dims: [2], taps: {min: 3, max: 4}, numel: {min: 4194305, max: 8388608}, dtype: [float32]}
    measured: '1 case, 0.93x stock'

stencil_channels_last:
  - when: {numel: {max: 2073599}, op: [avg_pool, max_pool], taps: {min: 37}}
    measured: '2 cases, 0.74x to 3.07x stock'

grid_sample_scatter:
  - when: {corners: [16], points_per_pixel: {min: 8}}
    why: bicubic upsampling, whose atomics collide
    measured: '1 case, 0.68x stock'

# --- movement and indexing ---

index_segments:
  - when: {dtype: [bool, uint8, int8]}
    why: stock has atomics on bytes
    measured: unmeasured

index_pairs:
  - when: {columns: 1, dense: false}
    why: single half-precision atomics, where stock adds pairs
    measured: '2 cases, 0.53x to 0.73x stock'

index_widened:
  - when: {}
    why: 'stock has atomics on bytes, and needs no int32 copy'
    measured: '1 case, 1.70x stock'

index_swap:
  - when: {}
    measured: '1 case, 3.23x stock'

# Python runs around these ops' kernels, which even a declined call would pay for.
nonzero:
  - when: {}
    keep: true
    why: host time
    measured: '9 cases, 0.14x to 1.42x stock'

masked_select:
  - when: {}
    keep: true
    why: host time
    measured: '2 cases, 1.35x to 1.42x stock'

repeat_interleave:
  - when: {}
    keep: true
    why: host time
    measured: '1 case, 0.92x stock'

# --- scans, sorting and random ---

# stock scans a single row in one pass, where we take two
scan_along:
  - when: {op: [cumsum, cumprod], lines: 1, length: {min: 24577, max: 1000000}}
    measured: '1 case, 0.98x stock'
  - when: {op: [cumsum, cumprod], lines: 1, length: {min: 6000000}}
    measured: '1 case, 0.88x stock'

# Stock sorts lines of a million or more one by one, with a radix sort that counts all digits in one pass. It is
# faster still on integers of a narrow range. We merge 64-bit keys.
sort_long:
  - when: {dtype: [int32, int64], length: {min: 1000000}}
    measured: '7 cases, 0.69x to 0.92x stock'
  - when: {dtype: [int32, int64], length: {min: 524289}, lines: [1]}
    measured: '2 cases, 0.82x to 0.86x stock'
  - when: {dtype: [float64], length: {min: 2000000}}
    measured: '1 case, 0.95x stock'
  - when: {dtype: [float32, int16], length: {min: 10000000}}
    measured: '3 cases, 0.92x to 0.95x stock'

# Several launches from Python against one call of CUB
unique:
  - when: {}
    keep: true
    why: host time

unique_consecutive:
  - when: {}
    keep: true
    why: host time

# --- matmul and convolution ---

matmul:
  - when: {k: {min: 5}}
    measured: '5 cases, 0.40x to 1.51x stock'
  - when: {gflop: {min: 0.01}}
    measured: '1 case, 1.04x stock'

matvec:
  - when: {batch: {min: 2}}
    measured: '2 cases, 1.07x to 1.09x stock'
  - when: {k: {max: 511}, n: {min: 8192}}
    measured: '1 case, 1.21x stock'
  - when: {dtype: [float16, bfloat16], batch: [1], m: [1], n: {min: 257, max: 512}, k: {min: 4097, max: 8192}, gflop:
      {min: 0.003906, max: 0.007812}, layout: [nt], addend: [false]}
    measured: '1 case, 0.96x stock'

matvec_across:
  - when: {}
    measured: '2 cases, 0.83x to 0.88x stock'

# Large aligned GEMMs have nothing to gain. We keep small ones with a short K, unaligned ones and large int8.
matmul_persistent:
  - when: {precision: tf32}
    measured: '2 cases, 0.98x to 1.31x stock'
  - when: {dtype: [float8_e4m3fn, float8_e5m2]}
    measured: '3 cases, 0.87x to 1.15x stock'
  - when: {batch: {min: 2}}
    measured: '7 cases, 0.77x to 4.11x stock'
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, gflop: {min: 1.1}}
    measured: '3 cases, 0.94x to 1.02x stock'
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, k: {min: 1025}}
    measured: '6 cases, 0.85x to 1.15x stock'
  - when: {tile: [64x64], splits: [1], waves: {min: 0.01562, max: 0.5}, occupancy: {min: 0.01562, max: 0.5},
      aligned_result: [true], staged: [false], precision: [native], dtype: [float16, bfloat16], batch: [1], m: {min: 65,
      max: 512}, n: {min: 65, max: 512}, k: {min: 65, max: 512}, gflop: {min: 0.007812, max: 0.125}, layout: [tn],
      addend: [false]}
    measured: '3 cases, 0.86x to 0.94x stock'

# GEMMs with a long K lose to wave quantization.
matmul_specialised:
  - when: {batch: {min: 2}}
    measured: '8 cases, 0.92x to 1.31x stock'
  - when: {staged: false, k: {min: 1025}}
    measured: '43 cases, 0.65x to 1.18x stock'
  - when: {tile: [192x128], waves: {min: 4.0, max: 8.0}, staged: [false], precision: [native], dtype: [float16,
      bfloat16], batch: [1], m: {min: 2049, max: 4096}, n: {min: 4097, max: 8192}, k: {min: 513, max: 1024}, gflop:
      {min: 16.0, max: 32.0}, layout: [nt], addend: [false]}
    measured: '1 case, 0.91x stock'

matmul_unaligned:
  - when: {gflop: {max: 2.005}}
    measured: '2 cases, 0.99x to 1.51x stock'
  - when: {has_lines: false}
    why: stock copies such operands too
    measured: '2 cases, 1.07x to 1.11x stock'

matmul_skinny:
  - when: {dtype: [float32, int8, float8_e4m3fn, float8_e5m2]}
    measured: '2 cases, 0.98x to 1.07x stock'
  - when: {batch: {min: 2}}
    measured: '8 cases, 0.65x to 1.33x stock'
  - when: {layout: [nn, tn, tt]}
    measured: '14 cases, 0.81x to 1.20x stock'
  - when: {k: {min: 4097}}
    measured: '5 cases, 0.94x to 1.32x stock'
  - when: {k: {min: 1025}, n: {max: 4095}}
    measured: '3 cases, 0.92x to 1.02x stock'
  - when: {k: {min: 1025}, m: {min: 17}}
    measured: '3 cases, 0.93x to 1.07x stock'

grouped_mm:
  - when: {dtype: float32}
    measured: '2 cases, 0.62x to 1.73x stock'
  - when: {by_depth: true}
    measured: '3 cases, 0.99x to 1.43x stock'

conv_forward:
  - when: {}
    measured: '11 cases, 0.50x to 1.35x stock'

conv_backward:
  - when: {}
    measured: '7 cases, 0.50x to 1.02x stock'

# With many channels cuDNN needs no copy of the patches, and what we gain is the bias.
conv_forward_patches:
  - when: {channels: {min: 32}}
    measured: '4 cases, 0.89x to 1.93x stock'
  - when: {outputs: {max: 32}, taps: {max: 8}}
    why: the copy takes longer than the GEMM
    measured: '3 cases, 0.45x to 1.00x stock'

conv_backward_patches:
  - when: {channels: {min: 32}}
    measured: '4 cases, 1.00x to 1.75x stock'

conv_backward_depthwise:
  - when: {channels_last: true, taps: {min: 26}, pixels: {max: 512}}
    measured: '2 cases, 0.84x to 0.93x stock'

# cuBLAS spreads one large matrix over the device, and does most of the work as GEMMs.
triangular_solve_tile:
  - when: {n: {min: 49}, batch: [1], k: {max: 8192}}
    measured: '5 cases, 0.26x to 0.85x stock'
  - when: {n: {min: 129}, k: {min: 2}}
    measured: '3 cases, 0.51x to 0.86x stock'
  - when: {n: {min: 129}, batch: {max: 8}}
    measured: '2 cases, 0.26x to 0.51x stock'
  - when: {n: {min: 17}, k: {min: 2}, batch: {min: 2}, dtype: [float64]}
    measured: '3 cases, 0.88x to 0.94x stock'

# --- attention ---

# The rules name their backends, so that they never apply to the library's own attention functions. cuDNN spends about
# 40 ms on each new shape, so it gets only the calls whose lengths recur, and never a mask that it would not skip.
attention_forward_specialised:
  - when: {backend: [cudnn], recurs: true, bias: [none], dropout: false, causal: false}
    measured: '38 cases, 0.60x to 1.40x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], dropout: false, head: {min: 65}, keys: {max: 256}}
    measured: '4 cases, 0.54x to 1.06x stock'

attention_backward_specialised:
  - when: {backend: [cudnn], recurs: true, bias: [none], head: {min: 193}}
    measured: '1 case, 0.89x stock with the forward pass'
  - when: {backend: [cudnn], recurs: true, bias: [none], head: [128], keys: {min: 8193}}
    measured: '2 cases, 0.92x to 0.95x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], causal: false, keys: {min: 2049}}
    measured: '3 cases, 0.98x to 1.05x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], causal: false, head: {min: 65}, keys: {min: 1025}}
    measured: '1 case, 1.02x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], causal: false, head: {min: 65}, rows: {max: 32767}}
    measured: '4 cases, 0.52x to 1.48x stock'
  # A program takes a block of keys through all heads of a GQA group, so few keys leave SMs idle.
  - when: {backend: [cudnn], recurs: true, bias: [none], causal: false, group: {min: 2}, key_rows: {max: 24575}}
    measured: '6 cases, 0.59x to 1.73x stock'
  - when: {backend: [flash], group: {min: 2}, key_rows: {max: 8192}}
    measured: '3 cases, 1.03x to 1.49x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], dropout: true, keys: {min: 1025}}
    measured: '2 cases, 0.83x to 0.99x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], dropout: true, causal: false, keys: {min: 513}}
    measured: '2 cases, 0.83x to 0.90x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], dropout: true, head: {min: 65}}
    measured: '2 cases, 0.92x to 0.98x stock'

attention_forward:
  - when: {backend: [cudnn], recurs: true, head: {min: 33}, causal: false, bias: [none]}
    measured: '5 cases, 0.60x to 1.40x stock'
  - when: {backend: [cudnn], recurs: true, head: {min: 33, max: 128}, bias: [none], rows: {min: 32768}}
    measured: '5 cases, 0.54x to 0.88x stock'
  - when: {backend: [cudnn], recurs: true, head: {min: 65}, bias: [none], keys: {max: 512}}
    measured: '3 cases, 0.79x to 0.99x stock'
  - when: {backend: [efficient], dtype: [float32], head: {min: 65}}
    measured: '2 cases, 0.84x to 0.91x stock'

attention_backward_queries:
  - when: {backend: [cudnn], recurs: true, bias: [none], head: {min: 129}}
    measured: '2 cases, 0.63x to 0.93x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], group: {min: 2}, keys: {min: 129}}
    measured: '1 case, 0.85x stock'
  - when: {backend: [flash], head: {min: 129}}
    measured: '2 cases, 0.63x to 0.93x stock'
  - when: {backend: [cudnn], recurs: true, bias: [none], head: {min: 33}, keys: {min: 129}}
    measured: unmeasured
  - when: {backend: [flash], head: {min: 33}, keys: {min: 129}}
    measured: unmeasured
  - when: {backend: [flash], group: {min: 2}, keys: {min: 129}}
    measured: '1 case, 0.85x stock'
  - when: {backend: [efficient], dtype: [float32]}
    measured: '4 cases, 0.40x to 1.03x stock'
