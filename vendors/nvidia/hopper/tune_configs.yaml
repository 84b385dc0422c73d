# Search spaces of the kernels in `ops`. See docs/tuning.md.
version: 1

# --- matmul and convolution ---

# BLOCK_K, split-K and the number of stages follow from the tile.
matmul_persistent:
  - {META: {BLOCK_M: 128, BLOCK_N: 256}}
  - {META: {BLOCK_M: 256, BLOCK_N: 128}}
  - {META: {BLOCK_M: 128, BLOCK_N: 128}}
  - {META: {BLOCK_M: 128, BLOCK_N: 64}}
  - {META: {BLOCK_M: 64, BLOCK_N: 128}}
  - {META: {BLOCK_M: 64, BLOCK_N: 64}}

matmul_specialised:
  - {META: {SPECIALISED: false}}
  - {META: {BLOCK_M: 128, BLOCK_N: 256, TURNS: false}}
  - {META: {BLOCK_M: 256, BLOCK_N: 128, TURNS: false}}
  - {META: {BLOCK_M: 192, BLOCK_N: 128, TURNS: true}}
  - {META: {BLOCK_M: 192, BLOCK_N: 128, TURNS: false}}
  - {META: {BLOCK_M: 128, BLOCK_N: 128, TURNS: true}}
  - {META: {BLOCK_M: 128, BLOCK_N: 128, TURNS: false}}
  - {META: {BLOCK_M: 128, BLOCK_N: 64, TURNS: false}}

grouped_mm_specialised:
  - {META: {SPECIALISED: false}}
  - {META: {BLOCK_M: 128, BLOCK_N: 256, TURNS: false}}
  - {META: {BLOCK_M: 128, BLOCK_N: 128, TURNS: true}}
  - {META: {BLOCK_M: 64, BLOCK_N: 256, TURNS: true}}

matmul_skinny:
  - {META: {BLOCK_M: 16, BLOCK_N: 16}}
  - {META: {BLOCK_M: 16, BLOCK_N: 32}}
  - {META: {BLOCK_M: 16, BLOCK_N: 64}}
  - {META: {BLOCK_M: 32, BLOCK_N: 32}}
  - {META: {BLOCK_M: 64, BLOCK_N: 16, SPLITS: 1}}
  - {META: {BLOCK_M: 64, BLOCK_N: 32}}
  - {META: {BLOCK_M: 64, BLOCK_N: 64}}
  - {META: {BLOCK_M: 64, BLOCK_N: 128}}

matmul_unaligned:
  - {META: {STAGING_BYTES: 0}}
  - {META: {STAGING_BYTES: 16777216}}
  - {META: {STAGING_BYTES: 67108864}}

# --- attention ---

attention_forward_specialised:
  - {META: {SPECIALISED: false}}
  - {META: {CONSUMERS: 2}}
  - {META: {CONSUMERS: 3}}
  - {META: {TURNS: false}}

attention_backward_specialised:
  - {META: {SPECIALISED: false}}
  - {META: {BLOCK_M: 64}}
  - {META: {BLOCK_N: 64}}
