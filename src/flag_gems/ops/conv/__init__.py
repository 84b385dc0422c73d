"""1-d and 2-d convolution as implicit GEMM: the im2col matrix is gathered tile by tile, and never stored."""
