# Calls that stock runs faster on an H100, or may. The default policy leaves them to it.
# `flag-gems tune --export` maintains this file: see docs/tuning.md. Brackets give our speed over stock's in each class.
version: 1

# --- pointwise ---

# These are bound by arithmetic.
elementwise:
  - {when: {function: [power, atan2], itemsize: [2], dense: true, numel: {min: 262144}}}  # [2 cases, 0.83x to 0.91x stock]
  - {when: {function: [gcd, lcm, chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v,
      chebyshev_polynomial_w, shifted_chebyshev_polynomial_t, shifted_chebyshev_polynomial_u,
      shifted_chebyshev_polynomial_v, shifted_chebyshev_polynomial_w], numel: {min: 16384}}}  # [2 cases, 0.83x to 1.01x stock]
  - {when: {function: [igamma, igammac, special_log_ndtr], numel: {min: 1024}}}  # igamma computes in float64 [2 cases, 0.28x to 0.56x stock]

# With one list to read, stock takes 110 tensors a launch to our 32.
foreach:
  - {when: {operands: [2], tensors: {min: 33}, numel: {max: 16000000}}}  # [2 cases, 0.29x to 0.94x stock]
foreach_norm:
  - {when: {tensors: {min: 33}, numel: {max: 200000000}}}  # [2 cases, 0.81x to 0.97x stock]

# --- reductions, softmax and losses ---

norm_of_any_order:
  - {when: {numel: {min: 1000000}}}  # [1 case, 0.91x stock]
# Stock counts with atomics in shared memory, which Triton lacks.
histc:
  - {when: {}}  # [3 cases, 0.33x to 0.81x stock]
histogram:
  - {when: {bins: {min: 513}}}  # [unmeasured]
  - {when: {weighted: true}}  # [unmeasured]
reduce_columns:  # too few rows for aligned windows
  - {when: {key: sum.dim_IntList, dtype: [bfloat16, float16], aligned: false, length: {min: 64, max: 255}, outputs:
      {min: 100000}}}  # [1 case, 0.94x stock]

# --- norms, pooling and resampling ---

# Sizes between a measured loss and a measured win go to stock.
norm_rows_backward:
  - {when: {rows: {max: 255}, length: {max: 1024}}}  # [3 cases, 0.89x to 1.02x stock]
  - {when: {length: {max: 2048}, rows: {max: 2048}}}  # [9 cases, 1.04x to 1.66x stock]
layer_norm_backward:
  - {when: {numel: {max: 1048576}}}  # [5 cases, 0.89x to 1.18x stock]
rms_norm_backward:
  - {when: {numel: {max: 1048576}}}  # [4 cases, 0.95x to 1.08x stock]
batch_norm_training:
  - {when: {numel: {max: 1048576}}}  # [4 cases, 0.93x to 2.68x stock]
batch_norm_gradients:
  - {when: {numel: {max: 1048576}}}  # [2 cases, 1.06x to 1.91x stock]
  - {when: {staged: true, numel: {max: 8388608}}}  # [1 case, 0.99x stock]
  - {when: {training: false, numel: {max: 8388608}}}  # [unmeasured]
# Against cuDNN in training. `staged` takes several launches.
library_batch_norm:
  - {when: {training: true, channels_last: true}}  # [3 cases, 0.67x to 1.03x stock]
  - {when: {training: true, numel: {max: 6000000}}}  # [5 cases, 0.79x to 1.14x stock]
  - {when: {training: true, staged: true, numel: {max: 33554432}}}  # [unmeasured]
  - {when: {training: true, dtype: [float64], numel: {max: 33554432}}}  # [unmeasured]
library_batch_norm_backward:
  - {when: {channels_last: true}}  # [3 cases, 0.65x to 0.92x stock]
  - {when: {numel: {max: 6000000}}}  # [5 cases, 0.91x to 1.35x stock]
  - {when: {staged: true, numel: {max: 33554432}}}  # [unmeasured]
  - {when: {dtype: [float64], numel: {max: 33554432}}}  # [unmeasured]
stencil_small:
  - {when: {}}  # [8 cases, 0.60x to 3.43x stock]
stencil:
  - {when: {numel: {max: 2073599}, op: [avg_pool, max_pool], taps: {min: 37}}}  # [3 cases, 1.01x to 1.25x stock]
stencil_channels_last:
  - {when: {numel: {max: 2073599}, op: [avg_pool, max_pool], taps: {min: 37}}}  # [2 cases, 0.74x to 3.07x stock]

# --- movement and indexing ---

cat:
  - {when: {pieces: {min: 17}}}  # several launches to stock's one [3 cases, 0.20x to 0.89x stock]
  - {when: {pieces: {min: 3}, lanes: [1], row: {min: 65536}}}  # long pieces of odd lengths [1 case, 0.74x stock]

embedding_backward:
  - {when: {numel: {max: 131072}}}  # [1 case, 0.81x stock]

index_segments:
  - {when: {dtype: [bool, uint8, int8]}}  # stock has atomics on bytes [unmeasured]

index_atomic:
  - {when: {itemsize: [2], columns: {min: 2, max: 7}}}  # single half-precision atomics, where stock adds pairs [1 case, 0.31x stock]
  - {when: {itemsize: [2], columns: 1, pairs: false}}  # [unmeasured]

index_widened:
  - {when: {}}  # stock has atomics on bytes, and needs no int32 copy [1 case, 1.70x stock]

index_swap:
  - {when: {}}  # [1 case, 3.23x stock]

# Python runs around these ops' kernels, which even a declined call would pay for.
nonzero:
  - {when: {}}  # keep: host time [9 cases, 0.14x to 1.42x stock]
masked_select:
  - {when: {}}  # keep: host time [2 cases, 1.35x to 1.42x stock]
repeat_interleave:
  - {when: {}}  # keep: host time [1 case, 0.92x stock]

# --- scans, sorting and random ---

scan_along:  # stock scans a single line in one pass, where we take two
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 24577, max: 1000000}}}  # [1 case, 0.98x stock]
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 6000000}}}  # [1 case, 0.88x stock]
sort_long:  # a radix sort needs no more passes as a line grows
  - {when: {length: {min: 500000}, numel: {min: 900000}}}  # [5 cases, 0.38x to 0.90x stock]
topk_by_sorting:
  - {when: {numel: {min: 1500000}}}  # [1 case, 0.38x stock]
select_long:
  - {when: {lines: {min: 128}}}  # [1 case, 0.79x stock]
# Several launches from Python against one call of CUB
unique:
  - {when: {}}  # keep: host time
unique_consecutive:
  - {when: {}}  # keep: host time

# --- products and convolution ---

matmul:
  - {when: {k: {min: 5}}}  # [5 cases, 0.40x to 1.51x stock]
  - {when: {gflop: {min: 0.01}}}  # [unmeasured]

matvec:
  - {when: {batch: {min: 2}}}  # [2 cases, 1.07x to 1.09x stock]
  - {when: {k: {max: 511}, n: {min: 8192}}}  # [1 case, 1.21x stock]

matvec_across:
  - {when: {}}  # [2 cases, 0.83x to 0.88x stock]

# Large aligned products have nothing to gain. We keep small shallow ones, unaligned ones and large int8.
matmul_persistent:
  - {when: {precision: tf32}}  # [2 cases, 0.98x to 1.31x stock]
  - {when: {dtype: [float8_e4m3fn, float8_e5m2]}}  # [unmeasured]
  - {when: {dtype: int8, gflop: {max: 50}}}  # [unmeasured]
  - {when: {batch: {min: 2}}}  # [unmeasured]
  - {when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, gflop: {min: 1.1}}}  # [2 cases, 1.00x to 1.02x stock]
  - {when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, k: {min: 1025}}}  # [unmeasured]

# Deep products lose where their last wave is part-filled.
matmul_specialised:
  - {when: {batch: {min: 2}}}  # [3 cases, 0.92x to 1.06x stock]
  - {when: {staged: false, k: {min: 1025}}}  # [37 cases, 0.83x to 1.18x stock]

matmul_unaligned:
  - {when: {gflop: {max: 2.005}}}  # [2 cases, 0.99x to 1.51x stock]
  - {when: {has_lines: false}}  # stock copies such operands too [unmeasured]

matmul_skinny:
  - {when: {dtype: [float32, int8, float8_e4m3fn, float8_e5m2]}}  # [2 cases, 0.98x to 1.07x stock]
  - {when: {batch: {min: 2}}}  # [2 cases, 1.04x to 1.08x stock]
  - {when: {layout: [nn, tn, tt]}}  # [2 cases, 0.92x to 1.20x stock]
  - {when: {k: {min: 4097}}}  # [3 cases, 0.94x to 1.00x stock]
  - {when: {k: {min: 1025}, n: {max: 4095}}}  # [2 cases, 0.92x to 0.95x stock]
  - {when: {k: {min: 1025}, m: {min: 17}}}  # [3 cases, 0.93x to 1.07x stock]

grouped_mm:
  - {when: {dtype: float32}}  # [unmeasured]
  - {when: {by_depth: true}}  # [unmeasured]
  - {when: {m: {min: 33}}}  # [unmeasured]

conv_forward:
  - {when: {}}  # [9 cases, 0.52x to 1.35x stock]

conv_backward:
  - {when: {}}  # [5 cases, 0.52x to 1.00x stock]

# --- attention ---

# The rules name their backends, so that they never apply to the library's own attention functions.
# Against cuDNN, only the classes that were measured to win stay here. Other head sizes are padded to a power of two.
attention_forward_specialised:
  - {when: {backend: [cudnn], causal: false}}  # [2 cases, 0.95x stock]
  - {when: {backend: [cudnn], head: {max: 63}}}  # [unmeasured]
  - {when: {backend: [cudnn], head: {min: 65, max: 127}}}  # [unmeasured]
attention_backward_specialised:
  - {when: {backend: [cudnn], head: {max: 63}}}  # [unmeasured]
  - {when: {backend: [cudnn], head: {min: 65, max: 127}}}  # [unmeasured]
  - {when: {backend: [cudnn], head: [128], keys: {min: 4097}}}  # [1 case, 0.96x stock]
  - {when: {backend: [cudnn], head: [128], causal: false}}  # [unmeasured]
  - {when: {backend: [cudnn], causal: false, keys: {min: 1025}}}  # [unmeasured]
  # A program takes a block of keys through a whole group of heads, so few keys leave processors idle.
  - {when: {backend: [cudnn], group: {min: 2}, key_rows: {max: 32767}}}  # [unmeasured]
  - {when: {backend: [flash], group: {min: 2}, key_rows: {max: 16383}}}  # [unmeasured]
  - {when: {backend: [cudnn], keys: {max: 512}, queries: {min: 1025}}}  # [unmeasured]
attention_forward:
  - {when: {backend: [cudnn], causal: false, bias: [none, vector]}}  # [unmeasured]
  - {when: {backend: [cudnn], head: {max: 63}}}  # [unmeasured]
  - {when: {backend: [cudnn], head: {min: 65, max: 255}}}  # [unmeasured]
  - {when: {backend: [cudnn], head: [256], bias: [vector, matrix]}}  # [unmeasured]
  - {when: {backend: [cudnn], head: [256], keys: {min: 4097}}}  # [unmeasured]
  - {when: {backend: [flash], head: {min: 129, max: 255}}}  # [unmeasured]
  - {when: {backend: [efficient], dtype: [float32], head: {min: 65}}}  # spills [unmeasured]
  - {when: {backend: [efficient], dtype: [float32], head: {min: 33, max: 63}}}  # [unmeasured]
attention_backward_queries:
  - {when: {backend: [cudnn, flash]}}  # [unmeasured]
  - {when: {backend: [efficient], dtype: [float32]}}  # 0.74x on an H200 [unmeasured]
  - {when: {backend: [efficient], head: {min: 129}}}  # [unmeasured]
attention_packed:
  - {when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, packed: {min: 33}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, head: {min: 129}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, keys: {max: 1024}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, bias: [vector, matrix]}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {max: 31}, key_rows: {min: 393216}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, packed: {min: 33}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, head: {min: 129}}}  # [unmeasured]
  - {when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, bias: [vector, matrix]}}  # [unmeasured]
  - {when: {backend: [cudnn, flash], packed: {min: 65}, keys: {min: 513}}}  # [unmeasured]
