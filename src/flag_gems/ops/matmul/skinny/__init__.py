"""Matmul of a few rows with large weights, which is bound by reading the weights, and quantised weights."""
