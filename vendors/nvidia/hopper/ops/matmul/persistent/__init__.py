"""The persistent TMA matmul in plain Triton: `plan` launches `kernel` with the tile that `cost_model` picks."""
