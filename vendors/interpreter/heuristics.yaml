version: 2

# Every row of a table costs the interpreter time, and small tables let small tests reach a second launch.
foreach: &small_tables
  - use: {rows: 4}
foreach_norm: *small_tables
fused_optimizer: *small_tables

# An interpreted program takes about as long whatever its tile, so the kernels with many steps get large ones.
stencil_small: [{use: {num_warps: 16}}]
stencil: [{use: {num_warps: 16, REPEAT: 2}}]
stencil_channels_last: [{use: {num_warps: 16}}]

triangular_solve_tile:
  - when: {n: {min: 17}, k: {min: 33}, dtype: [float32]}
    use: {COLUMNS: 32}
