# Search spaces, by the names that planners pass to `PlanBuilder.config`. See docs/tuning.md.
version: 1

elementwise:
  - gen: true
    param_map: {META: {BLOCK: [512, 1024, 2048, 4096]}, num_warps: [4, 8]}

elementwise_tiled:
  - gen: true
    param_map: {META: tiles, num_warps: [4, 8]}
    tiles: [{ROWS: 32, COLS: 32}, {ROWS: 64, COLS: 64}, {ROWS: 32, COLS: 128}, {ROWS: 128, COLS: 32}, {ROWS: 64, COLS: 128}]
  - gen: true
    param_map: {META: tiles, num_warps: [8, 16]}
    tiles: [{ROWS: 128, COLS: 64}, {ROWS: 128, COLS: 128}]
  - {META: {ROWS: 64, COLS: 32}, num_warps: 4}
  - {META: {ROWS: 32, COLS: 64}, num_warps: 4}

# --- pointwise ---

foreach: &foreach
  - gen: true
    param_map: {META: {BLOCK: [512, 1024, 2048], steps: [4, 16, 64]}}
foreach_norm: *foreach

fused_optimizer:
  - gen: true
    param_map: {META: {BLOCK: [512, 1024, 2048], steps: [4, 16]}}



# --- reductions, softmax and losses ---

reduce_rows:
  - gen: true
    param_map: {META: {LANES: [32, 128], UNROLL: [2, 4, 8]}, num_warps: 4}
  - {META: {LANES: 8, UNROLL: 4}, num_warps: 4}
  - {META: {LANES: 64, UNROLL: 4}, num_warps: 2}
  - {META: {LANES: 256, UNROLL: 4}, num_warps: 8}

reduce_rows_split:
  - gen: true
    param_map: {META: {LANES: 128, UNROLL: [4, 8], FILL: [4, 8, 16]}, num_warps: 4}
  - gen: true
    param_map: {META: {LANES: 512, UNROLL: 4, FILL: [1, 2, 4]}, num_warps: 16}

reduce_columns:
  - gen: true
    param_map: {META: {LANES: [8, 32, 128], FILL: [2, 4]}, num_warps: 8}
  - {META: {LANES: 128, UNROLL: 8, FILL: 4}, num_warps: 4}
  - {META: {LANES: 16, UNROLL: 8, FILL: 2}, num_warps: 8}
  - {META: {LANES: 8, UNROLL: 8, FILL: 1}, num_warps: 16}
  - {META: {LANES: 4, UNROLL: 8, FILL: 1}, num_warps: 16}
  - {META: {LANES: 2, UNROLL: 8, FILL: 1}, num_warps: 8}

reduce_misaligned_columns:
  - gen: true
    param_map: {META: {LANES: [32, 128], UNROLL: [4, 8], FILL: [4, 8]}, num_warps: 4}

reduce_elements:
  - gen: true
    param_map: {META: {UNROLL: [4, 8, 16], FILL: [4, 8]}}

softmax_rows:
  - gen: true
    param_map: {META: {THREAD_BYTES: [32, 64, 128]}, num_warps: [1, 2, 4]}

softmax_short_rows:
  - gen: true
    param_map: {META: {ROWS_EACH: [1, 2]}, num_warps: [2, 4, 8]}

softmax_columns:
  - gen: true
    param_map: {META: {PER_THREAD: [16, 32, 64]}, num_warps: [2, 4]}

softmax_board:
  - {META: {HELD: 2048, LAGS: true}, num_warps: 2}
  - {META: {HELD: 4096, LAGS: true}, num_warps: 4}
  - {META: {HELD: 8192, LAGS: true}, num_warps: 8}
  - {META: {HELD: 4096, LAGS: false}, num_warps: 4}
  - {META: {HELD: 8192, LAGS: false}, num_warps: 8}

board:
  - gen: true
    param_map: {META: {distance: [16384, 40960]}}



# --- norms, pooling and resampling ---

norm_rows:
  - gen: true
    param_map: {META: {per_thread: [8, 16, 32, 64], least_warps: [2, 4]}}

norm_rows_backward:
  - gen: true
    param_map: {META: shapes}
    shapes:
      - {per_thread: 8, resident: 5120, stages: 4}
      - {per_thread: 8, stages: 3}
      - {resident: 5120, stages: 5}
      - {stages: 1}
      - {stages: 2}
      - {stages: 4}
      - {per_thread: 32, resident: 5120, stages: 5}
      - {per_thread: 32, stages: 3}

norm_moments: &norm_sums
  - gen: true
    param_map: {META: {tile: [2048, 4096], waves: [2, 4, 8, 16]}}
norm_gradient_sums: *norm_sums

norm_apply: &norm_apply
  - gen: true
    param_map: {META: {tile: [2048, 4096], waves: [8, 32, 1024]}}
norm_apply_backward: *norm_apply

norm_planes: &norm_planes
  - gen: true
    param_map: {META: {thread_bytes: [64, 128]}}
norm_planes_backward: *norm_planes

batch_norm_channels: &batch_norm_channels
  - gen: true
    param_map: {META: {per_thread: [8, 16, 32]}, num_warps: [8, 16]}
batch_norm_channels_backward: *batch_norm_channels

stencil:
  - gen: true
    param_map: {META: {per_thread: [1, 2], REPEAT: [2, 4, 8]}}
  - {META: {per_thread: 4, REPEAT: 4}}

stencil_channels_last:
  - gen: true
    param_map: {META: {REPEAT: [1, 2, 4]}}

upsample_repeat:
  - gen: true
    param_map: {META: {elements: [1024, 2048, 4096]}}



# --- movement and indexing ---

cat: &moves
  - gen: true
    param_map: {META: {BLOCK: [256, 512, 1024, 2048]}, num_warps: [4, 8]}

cat_by_piece: *moves

shift: *moves

index_read: &walks
  - gen: true
    param_map: {META: {TILE: [256, 512, 1024, 2048, 4096]}, num_warps: [4, 8]}

index_write: *walks

index_atomic: *walks

index_pairs: *walks

index_swap:
  - gen: true
    param_map: {META: {TILE: [128, 256, 512]}, num_warps: [1, 4]}

index_segments:
  - gen: true
    param_map: {META: {TILE: [512, 1024, 2048, 4096], UNROLL: [4]}, num_warps: [2, 4]}
  - {META: {TILE: 1024, UNROLL: 8}, num_warps: 4}



# --- scans, sorting and random ---

scan_along:
  - gen: true
    param_map: {META: {LANES: [1], BLOCK: [1024, 2048, 4096, 8192]}, num_warps: [4, 8, 16]}

scan_across:
  - {META: {LANES: 16, BLOCK: 32, DEPTH: 8}, num_warps: 4}
  - {META: {LANES: 16, BLOCK: 64, DEPTH: 8}, num_warps: 8}
  - {META: {LANES: 32, BLOCK: 16, DEPTH: 8}, num_warps: 4}
  - {META: {LANES: 32, BLOCK: 16, DEPTH: 16}, num_warps: 4}
  - {META: {LANES: 32, BLOCK: 32, DEPTH: 8}, num_warps: 8}
  - {META: {LANES: 32, BLOCK: 64, DEPTH: 8}, num_warps: 16}
  - {META: {LANES: 64, BLOCK: 8, DEPTH: 8}, num_warps: 4}
  - {META: {LANES: 64, BLOCK: 16, DEPTH: 8}, num_warps: 8}
  - {META: {LANES: 128, BLOCK: 1, DEPTH: 16}, num_warps: 4}
  - {META: {LANES: 128, BLOCK: 4, DEPTH: 8}, num_warps: 4}

sort:
  - gen: true
    param_map: {META: {PER_THREAD: [8, 16, 32]}}

topk_short:
  - gen: true
    param_map: {META: {PER_THREAD: [8, 16, 32]}}

sort_merge:
  - {META: {BLOCK: 1024}, num_warps: 4}
  - {META: {BLOCK: 2048}, num_warps: 4}
  - {META: {BLOCK: 4096}, num_warps: 8}

topk:
  - {META: {PER_THREAD: 4, BLOCK: 4096}, num_warps: 8}
  - {META: {PER_THREAD: 8, BLOCK: 8192}, num_warps: 8}
  - {META: {PER_THREAD: 16, BLOCK: 4096}, num_warps: 4}
  - {META: {PER_THREAD: 8, FAN: 8}, num_warps: 4}
  - {META: {PER_THREAD: 4, BLOCK: 4096}, num_warps: 4}
  - {META: {PER_THREAD: 8, BLOCK: 2048}, num_warps: 4}
  - {META: {PER_THREAD: 4, BLOCK: 2048}, num_warps: 2}

random:
  - {META: {BLOCK: 256}, num_warps: 4}
  - {META: {BLOCK: 512}, num_warps: 4}
  - {META: {BLOCK: 1024}, num_warps: 4}

random_runs:
  - gen: true
    param_map: {META: {BLOCK: [1024, 2048, 4096]}, num_warps: [4, 8]}



# --- matmul and convolution ---

matmul:
  - {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 8, num_stages: 4}
  - {META: {BLOCK_M: 128, BLOCK_N: 64}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_M: 64, BLOCK_N: 64}, num_warps: 4, num_stages: 4}
  - {META: {BLOCK_M: 32, BLOCK_N: 64}, num_warps: 4, num_stages: 3}

matvec:
  - {META: {BLOCK_N: 1, BLOCK_K: 2048}, num_warps: 4}
  - {META: {BLOCK_N: 2, BLOCK_K: 2048}, num_warps: 8}
  - {META: {BLOCK_N: 4, BLOCK_K: 1024}, num_warps: 4}
  - {META: {BLOCK_N: 4, BLOCK_K: 2048}, num_warps: 8}
  - {META: {BLOCK_N: 4, BLOCK_K: 2048}, num_warps: 4}
  - {META: {BLOCK_N: 8, BLOCK_K: 512}, num_warps: 4}

conv:
  - {META: {BLOCK_M: 128, BLOCK_N: 64}, num_warps: 4, num_stages: 4}
  - {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 8, num_stages: 5}
  - {META: {BLOCK_M: 64, BLOCK_N: 128}, num_warps: 4, num_stages: 4}

conv_filter_grad:
  - {META: {BLOCK_M: 64, BLOCK_N: 128}, num_warps: 4, num_stages: 4}
  - {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 4, num_stages: 3}

depthwise:
  - gen: true
    param_map: {META: {COLUMNS: [2, 4], VECTOR: [1, 2], THREADS: [512, 1536]}}
  - {META: {COLUMNS: 7, VECTOR: 1}}

depthwise_filter_grad:
  - gen: true
    param_map: {META: {COLUMNS: [2, 4], THREADS: [256, 512, 1024]}}

triangular_solve_tile:
  - gen: true
    param_map: {META: {COLUMNS: [4, 16, 32]}}

matvec_across:
  - {META: {BLOCK_N: 64, BLOCK_K: 128}, num_warps: 8}
  - {META: {BLOCK_N: 128, BLOCK_K: 32}, num_warps: 4}
  - {META: {BLOCK_N: 256, BLOCK_K: 16}, num_warps: 4}



# --- attention ---

attention_forward:
  - {META: {BLOCK_M: 64, BLOCK_N: 64}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_M: 128, BLOCK_N: 64}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_M: 128, BLOCK_N: 64}, num_warps: 8, num_stages: 3}
attention_backward_queries:
  - {META: {BLOCK_M: 64, BLOCK_N: 64}, num_warps: 4, num_stages: 2}
  - {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 8, num_stages: 2}
attention_backward_keys:
  - {META: {BLOCK_M: 32, BLOCK_N: 64}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_M: 64, BLOCK_N: 128}, num_warps: 8, num_stages: 3}
attention_packed:
  - {META: {BLOCK_N: 64, PER_PROCESSOR: 1}, num_warps: 4, num_stages: 5}
  - {META: {BLOCK_N: 64, PER_PROCESSOR: 2}, num_warps: 4, num_stages: 4}
  - {META: {BLOCK_N: 64, PER_PROCESSOR: 3}, num_warps: 4, num_stages: 3}
  - {META: {BLOCK_N: 128, PER_PROCESSOR: 1}, num_warps: 4, num_stages: 4}
  - {META: {BLOCK_N: 128, PER_PROCESSOR: 2}, num_warps: 4, num_stages: 2}
  - {META: {BLOCK_N: 128, PER_PROCESSOR: 1}, num_warps: 8, num_stages: 4}
  - {META: {BLOCK_N: 64, PER_PROCESSOR: 4}, num_warps: 2, num_stages: 3}
  - {META: {BLOCK_N: 32, PER_PROCESSOR: 4}, num_warps: 2, num_stages: 4}



# --- fused ops ---

fused_norm:
  - gen: true
    param_map: {META: {TILE: [1024, 4096, 8192], PER_THREAD: [8, 16, 32]}}

fused_norm_backward:
  - gen: true
    param_map: {META: {TILE: 4096, PER_THREAD: 16, RESIDENT: [1, 2, 4], STAGES: [1, 3]}}
  - gen: true
    param_map: {META: {TILE: 2048, PER_THREAD: [8, 16], RESIDENT: [2, 4], STAGES: 3}}

recurrence_scan: &recurrence_scan
  - gen: true
    param_map: {META: {BLOCK_V: [16, 32], STAGES: [2, 3]}, num_warps: [4, 8]}
recurrence_scan_backward: *recurrence_scan

recurrence_steps:
  - gen: true
    param_map: {META: {BLOCK_V: [16, 32, 64]}, num_warps: [1, 2, 4]}

causal_conv1d: &causal_conv1d
  - gen: true
    param_map: {META: {TOKENS: [64, 128], CHANNELS: [128, 256], STAGES: [1, 3]}, num_warps: 1}
causal_conv1d_backward: *causal_conv1d

rotary:
  - gen: true
    param_map: {META: {TILE: [1024, 2048, 4096]}, num_warps: [2, 4, 8]}

quantise_groups:
  - gen: true
    param_map: {META: {TILE: [1024, 2048, 4096], PER_THREAD: [16, 32]}}

scaled_matmul:
  - gen: true
    param_map: {META: {BLOCK_M: [16, 64], BLOCK_N: [32, 128]}, num_warps: 4, num_stages: 4}
  - gen: true
    param_map: {META: {BLOCK_M: 128, BLOCK_N: 128}, num_warps: 8, num_stages: [3, 4]}

cross_entropy_rows:
  - gen: true
    param_map: {META: {BLOCK: [4096, 8192]}, num_warps: [8, 16]}
  - gen: true
    param_map: {META: {BLOCK: [16384, 32768]}, num_warps: [16, 32]}


