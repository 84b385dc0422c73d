"""Matmuls with a fused epilogue."""
