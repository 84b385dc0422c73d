"""Convolution in one to three dims: as implicit GEMM, or directly if it is depthwise."""
