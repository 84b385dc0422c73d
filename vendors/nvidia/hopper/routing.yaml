# Calls that stock runs faster on an H100, or may. The default policy leaves them to it.
# `flag-gems tune --export` maintains this file: see docs/tuning.md. Brackets give our speed over stock's in each class.
version: 1

# --- pointwise ---

# These are bound by arithmetic.
elementwise:
  - when: {function: [power, atan2], itemsize: [2], dense: true, numel: {min: 262144}}
  - when:
      function: [gcd, lcm, chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v, chebyshev_polynomial_w,
        shifted_chebyshev_polynomial_t, shifted_chebyshev_polynomial_u, shifted_chebyshev_polynomial_v,
        shifted_chebyshev_polynomial_w]
      numel: {min: 16384}
  - when: {function: [igamma, igammac, special_log_ndtr], numel: {min: 1024}}  # igamma computes in float64

# With one list to read, stock takes 110 tensors a launch to our 32.
foreach:
  - when: {operands: [2], tensors: {min: 33}, numel: {max: 16000000}}
foreach_norm:
  - when: {tensors: {min: 33}, numel: {max: 200000000}}



# --- reductions, softmax and losses ---

norm_of_any_order: [{when: {numel: {min: 1000000}}}]
# Stock counts with atomics in shared memory, which Triton lacks.
histc: [{when: {}}]
histogram: [{when: {bins: {min: 513}}}, {when: {weighted: true}}]
reduce_columns:  # too few rows for aligned windows
  - when: {key: sum.dim_IntList, dtype: [bfloat16, float16], aligned: false, length: {min: 64, max: 255}, outputs: {min: 100000}}



# --- norms, pooling and resampling ---

# Sizes between a measured loss and a measured win go to stock.
norm_rows_backward:
  - when: {length: {max: 1024}, rows: {max: 8192}}
  - when: {length: {max: 2048}, rows: {max: 2048}}
layer_norm_backward: &small_norms
  - when: {numel: {max: 1048576}}
rms_norm_backward: *small_norms
batch_norm_training: *small_norms
batch_norm_gradients:
  - when: {numel: {max: 1048576}}
  - when: {staged: true, numel: {max: 8388608}}
  - when: {training: false, numel: {max: 8388608}}
# Against cuDNN in training. `staged` takes several launches.
library_batch_norm:
  - when: {training: true, channels_last: true}
  - when: {training: true, numel: {max: 6000000}}
  - when: {training: true, staged: true, numel: {max: 33554432}}
  - when: {training: true, dtype: [float64], numel: {max: 33554432}}
library_batch_norm_backward:
  - when: {channels_last: true}
  - when: {numel: {max: 6000000}}
  - when: {staged: true, numel: {max: 33554432}}
  - when: {dtype: [float64], numel: {max: 33554432}}
stencil_small:
  - when: {}
stencil:
  - when: {op: [upsample_antialiased_backward]}
  - when: {op: [avg_pool, max_pool], taps: {min: 37}}
stencil_channels_last:
  - when: {op: [upsample_antialiased, upsample_antialiased_backward]}
  - when: {op: [avg_pool, max_pool], taps: {min: 37}}



# --- movement and indexing ---

cat:
  - when: {pieces: {min: 17}}  # several launches to stock's one
  - when: {pieces: {min: 3}, lanes: [1], row: {min: 65536}}  # long pieces of odd lengths

embedding_backward:
  - when: {numel: {max: 131072}}

index_segments:
  - when: {dtype: [bool, uint8, int8]}  # stock has atomics on bytes

index_atomic:
  - when: {itemsize: [2], columns: {min: 2, max: 7}}  # single half-precision atomics, where stock adds pairs
  - when: {itemsize: [2], columns: 1, pairs: false}

index_widened:
  - when: {}  # stock has atomics on bytes, and needs no int32 copy

index_swap:
  - when: {}

# Python runs around these ops' kernels, which even a declined call would pay for.
nonzero:
  - when: {}  # keep: host time
masked_select:
  - when: {}  # keep: host time
repeat_interleave:
  - when: {}  # keep: host time



# --- scans, sorting and random ---

scan_along:  # stock scans a single line in one pass, where we take two
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 24577, max: 1000000}}}
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 6000000}}}
sort_long:  # a radix sort needs no more passes as a line grows
  - {when: {length: {min: 500000}, numel: {min: 900000}}}
topk_by_sorting:
  - {when: {numel: {min: 1500000}}}
select_long:
  - {when: {lines: {min: 128}}}
# Several launches from Python against one call of CUB
unique:
  - when: {}  # keep: host time
unique_consecutive:
  - when: {}  # keep: host time



# --- products and convolution ---

matmul:
  - when: {k: {min: 5}}
  - when: {gflop: {min: 0.01}}

matvec:
  - when: {batch: {min: 2}}
  - when: {k: {max: 511}, n: {min: 8192}}

matvec_across:
  - when: {}

# Large aligned products have nothing to gain. We keep small shallow ones, unaligned ones and large int8.
matmul_persistent:
  - when: {precision: tf32}
  - when: {dtype: [float8_e4m3fn, float8_e5m2]}
  - when: {dtype: int8, gflop: {max: 50}}
  - when: {batch: {min: 2}}
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, gflop: {min: 1.1}}
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, k: {min: 1025}}

# Deep products lose where their last wave is part-filled.
matmul_specialised:
  - when: {batch: {min: 2}}
  - when: {staged: false, k: {min: 1025}}

matmul_unaligned:
  - when: {gflop: {max: 10}}
  - when: {has_lines: false}  # stock copies such operands too

matmul_skinny:
  - when: {dtype: [float32, int8, float8_e4m3fn, float8_e5m2]}
  - when: {batch: {min: 2}}
  - when: {layout: [nn, tn, tt]}
  - when: {k: {min: 4097}}
  - when: {k: {min: 1025}, n: {max: 4095}}
  - when: {k: {min: 1025}, m: {min: 17}}

grouped_mm:
  - when: {dtype: float32}
  - when: {by_depth: true}
  - when: {m: {min: 33}}

conv_forward:
  - when: {}

conv_backward:
  - when: {}

# --- attention ---

# The rules name their backends, so that they never apply to the library's own attention functions.
# Against cuDNN, only the classes that were measured to win stay here. Other head sizes are padded to a power of two.
attention_forward_specialised:
  - when: {backend: [cudnn], causal: false}
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 127}}
attention_backward_specialised:
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 127}}
  - when: {backend: [cudnn], head: [128], keys: {min: 4097}}
  - when: {backend: [cudnn], head: [128], causal: false}
  - when: {backend: [cudnn], causal: false, keys: {min: 1025}}
  # A program takes a block of keys through a whole group of heads, so few keys leave processors idle.
  - when: {backend: [cudnn], group: {min: 2}, key_rows: {max: 32767}}
  - when: {backend: [flash], group: {min: 2}, key_rows: {max: 16383}}
  - when: {backend: [cudnn], keys: {max: 512}, queries: {min: 1025}}
attention_forward:
  - when: {backend: [cudnn], causal: false, bias: [none, vector]}
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 255}}
  - when: {backend: [cudnn], head: [256], bias: [vector, matrix]}
  - when: {backend: [cudnn], head: [256], keys: {min: 4097}}
  - when: {backend: [flash], head: {min: 129, max: 255}}
  - when: {backend: [efficient], dtype: [float32], head: {min: 65}}  # spills
  - when: {backend: [efficient], dtype: [float32], head: {min: 33, max: 63}}
attention_backward_queries:
  - when: {backend: [cudnn, flash]}
  - when: {backend: [efficient], dtype: [float32]}  # 0.74x on an H200
  - when: {backend: [efficient], head: {min: 129}}
attention_packed:
  - when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, packed: {min: 33}}
  - when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, head: {min: 129}}
  - when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, keys: {max: 1024}}
  - when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}, bias: [vector, matrix]}
  - when: {backend: [cudnn], streams: {max: 31}, key_rows: {min: 393216}}
  - when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, packed: {min: 33}}
  - when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, head: {min: 129}}
  - when: {backend: [cudnn], streams: {max: 63}, key_rows: {min: 393216}, bias: [vector, matrix]}
  - when: {backend: [cudnn, flash], packed: {min: 65}, keys: {min: 513}}
