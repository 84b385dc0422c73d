"""Matmul of a few rows with large weights, which is bound by reading the weights: `formats`, `kernels`, `plan`."""
