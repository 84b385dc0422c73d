# Calls that stock runs faster on an H100, or may. The default policy leaves them to it. See docs/tuning.md.
version: 1

# --- pointwise ---

# Speed against stock on an H100. These are bound by arithmetic: pow 0.83, atan2 0.91, Chebyshev 0.83, gcd 0.33.
elementwise:
  - when: {function: [power, atan2], itemsize: [2], dense: true, numel: {min: 262144}}
  - when:
      function: [gcd, lcm, chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v, chebyshev_polynomial_w,
        shifted_chebyshev_polynomial_t, shifted_chebyshev_polynomial_u, shifted_chebyshev_polynomial_v,
        shifted_chebyshev_polynomial_w]
      numel: {min: 16384}
  - when: {function: [igamma, igammac, special_log_ndtr], numel: {min: 1024}}  # igamma computes in float64

# With one list to read, stock takes 110 tensors a launch to our 32: 0.31 on step counts, 0.92 on 4 MB, 1.00 on 440 MB.
foreach:
  - when: {operands: [2], tensors: {min: 33}, numel: {max: 16000000}}
foreach_norm:  # 0.78 on 4 MB, 0.95 on 440 MB of float32, 1.50 on 2.5 GB of bfloat16
  - when: {tensors: {min: 33}, numel: {max: 200000000}}



# --- reductions, softmax and losses ---

norm_of_any_order: [{when: {numel: {min: 1000000}}}]  # 0.91x at order 3
# Stock counts with atomics in shared memory, which Triton lacks. 0.75x to 0.82x at 128 bins, 0.06x at 2,048.
histc: [{when: {}}]
histogram: [{when: {bins: {min: 513}}}, {when: {weighted: true}}]
reduce_columns:  # 0.94x at 200 x 250,001: too few rows for aligned windows
  - when: {key: sum.dim_IntList, dtype: [bfloat16, float16], aligned: false, length: {min: 64, max: 255}, outputs: {min: 100000}}



# --- norms, pooling and resampling ---

# Sizes between a measured loss and a measured win go to stock. Layer norm backward: 0.48x at 64 x 768,
# 0.68x at 2048 x 768, 1.34x at 513 x 4096. Batch norm backward: 0.76x at 1.6M elements, 1.19x at 12.8M.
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
  - when: {training: true, dtype: [float32, float64], numel: {max: 33554432}}
library_batch_norm_backward:
  - when: {channels_last: true}
  - when: {numel: {max: 6000000}}
  - when: {staged: true, numel: {max: 33554432}}
  - when: {dtype: [float32, float64], numel: {max: 33554432}}
# Not measured to win: small inputs, most antialiased resizing. Windows of 7 x 7: 1.01x.
stencil_small:
  - when: {}
stencil:
  - when: {op: [upsample_antialiased_backward]}
  - when: {op: [avg_pool, max_pool], taps: {min: 37}}
stencil_channels_last:
  - when: {op: [upsample_antialiased, upsample_antialiased_backward]}
  - when: {op: [avg_pool, max_pool], taps: {min: 37}}



# --- movement and indexing ---

# The figures are our speed over stock's.
cat:
  - when: {pieces: {min: 17}}  # several launches to stock's one: 0.21 to 0.89
  - when: {pieces: {min: 3}, lanes: [1], row: {min: 65536}}  # long pieces of odd lengths: 0.56

embedding_backward:
  - when: {numel: {max: 131072}}  # 128 tokens of 768: 0.79

index_segments:
  - when: {dtype: [bool, uint8, int8]}  # stock has atomics on bytes: 0.04

index_atomic:
  - when: {itemsize: [2], columns: {min: 2, max: 7}}  # single half-precision atomics, where stock adds pairs: 0.58
  - when: {itemsize: [2], columns: 1, pairs: false}

index_widened:
  - when: {}  # stock has atomics on bytes, and needs no int32 copy

index_swap:
  - when: {}  # 0.40 to 0.68

# Python runs around these ops' kernels, which even a declined call would pay for: 0.67, 0.83 and 0.93 on small inputs.
nonzero: [{when: {}}]
masked_select: [{when: {}}]
repeat_interleave: [{when: {}}]



# --- scans, sorting and random ---

scan_along:  # stock scans a single line in one pass, where we take two
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 24577, max: 1000000}}}  # 0.96x at 128,256
  - {when: {op: [cumsum, cumprod], lines: 1, length: {min: 6000000}}}  # 1.12x at 4 million, 0.88x at 25 million
sort_long:  # a radix sort needs no more passes as a line grows
  - {when: {length: {min: 500000}, numel: {min: 900000}}}  # 1.03x at 800,000; 0.90x at 16 x 900,000; 0.45x at 16 million
topk_by_sorting:
  - {when: {numel: {min: 1500000}}}  # 0.40x for 7,812 of 8 x 1 million
select_long:
  - {when: {lines: {min: 128}}}  # 0.80x at 512 x 20,000
# Several launches from Python against one call of CUB: 0.2x to 0.6x
unique: [{when: {}}]
unique_consecutive: [{when: {}}]



# --- products and convolution ---

# The portable kernel: 0.40x in float32 and 0.84x in float64, but 1.6x on a rotary embedding's small outer product.
matmul:
  - when: {k: {min: 5}}
  - when: {gflop: {min: 0.01}}

# One row: 1.03x to 2.1x. Batches and short rows of a tall matrix are not measured.
matvec:
  - when: {batch: {min: 2}}
  - when: {k: {max: 511}, n: {min: 8192}}

# 0.90x.
matvec_across:
  - when: {}

# Large aligned products are 0.96x to 1.06x where tiles fill their waves and down to 0.66x where not, so there is
# nothing to gain. We keep small shallow ones (1.0x to 1.17x), unaligned ones (2.2x to 5.7x) and large int8 (1.37x).
matmul_persistent:
  - when: {precision: tf32}
  - when: {dtype: [float8_e4m3fn, float8_e5m2]}  # 0.98x with fast accumulation, else 0.68x
  - when: {dtype: int8, gflop: {max: 50}}
  - when: {batch: {min: 2}}
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, gflop: {min: 1.1}}
  - when: {dtype: [float16, bfloat16], aligned_result: true, staged: false, k: {min: 1025}}

# 0.98x to 1.0x on large products, 1.05x to 1.2x on shallow or small ones, 0.83x to 0.94x on deep ones with part-filled waves.
matmul_specialised:
  - when: {batch: {min: 2}}
  - when: {staged: false, k: {min: 1025}}

matmul_unaligned:
  - when: {gflop: {max: 10}}
  - when: {has_lines: false}  # stock copies such operands too

# 2 to 64 rows: 0.98x to 1.09x on the classes that are left, and 0.83x to 1.08x on these.
matmul_skinny:
  - when: {dtype: [float32, int8, float8_e4m3fn, float8_e5m2]}
  - when: {batch: {min: 2}}
  - when: {layout: [nn, tn, tt]}
  - when: {k: {min: 4097}}
  - when: {k: {min: 1025}, n: {max: 4095}}
  - when: {k: {min: 1025}, m: {min: 17}}

# The portable kernel: 1.09x to 1.87x on groups of up to 32 rows.
grouped_mm:
  - when: {dtype: float32}
  - when: {by_depth: true}
  - when: {m: {min: 33}}

# ResNet-50's layers: 0.72x cuDNN in geometric mean.
conv_forward:
  - when: {}

conv_backward:
  - when: {}

# --- attention ---

# The rules name their backends, so that they never apply to the library's own attention functions.
# Against cuDNN, only the classes that were measured to win stay here. Other head sizes are padded to a power of two.
attention_forward_specialised:
  - when: {backend: [cudnn], causal: false}  # 0.95x at 384 x 64 and at 4096 x 128; causal is 1.07 to 1.39x
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 127}}
attention_backward_specialised:
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 127}}
  - when: {backend: [cudnn], head: [128], keys: {min: 4097}}  # 1.08x at 3,001 keys, 0.97x at 16,384
  - when: {backend: [cudnn], head: [128], causal: false}
  - when: {backend: [cudnn], causal: false, keys: {min: 1025}}
  # A program takes a block of keys through a whole group of heads, so few keys leave processors idle.
  - when: {backend: [cudnn], group: {min: 2}, key_rows: {max: 32767}}
  - when: {backend: [flash], group: {min: 2}, key_rows: {max: 16383}}
  - when: {backend: [cudnn], keys: {max: 512}, queries: {min: 1025}}
attention_forward:
  - when: {backend: [cudnn], causal: false, bias: [none, vector]}  # 0.93x; 1.23x with a mask for each query
  - when: {backend: [cudnn], head: {max: 63}}
  - when: {backend: [cudnn], head: {min: 65, max: 255}}
  - when: {backend: [cudnn], head: [256], bias: [vector, matrix]}
  - when: {backend: [cudnn], head: [256], keys: {min: 4097}}  # 1.10x at 2,048
  - when: {backend: [flash], head: {min: 129, max: 255}}
  - when: {backend: [efficient], dtype: [float32], head: {min: 65}}  # spills; 1.33x at 64
  - when: {backend: [efficient], dtype: [float32], head: {min: 33, max: 63}}
attention_backward_queries:
  - when: {backend: [cudnn, flash]}
  - when: {backend: [efficient], dtype: [float32]}  # 0.74x on an H200
  - when: {backend: [efficient], head: {min: 129}}
# Long streams of keys reach 2.7 TB/s here and 3.0 TB/s in cuDNN: 0.89 to 0.96x.
attention_packed:
  - when: {backend: [cudnn], streams: {min: 64}, key_rows: {min: 65536}}
  - when: {backend: [cudnn], key_rows: {min: 393216}}
  - when: {backend: [cudnn, flash], packed: {min: 65}, keys: {min: 513}}

# --- fused ops ---


