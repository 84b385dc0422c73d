"""Matmul on Hopper: `mm`, `addmm`, `bmm`, `_scaled_mm`, `_grouped_mm` and the like, with TMA and wgmma.

overrides           which ops come here
dispatch            picks a kernel for a GEMM
warp_specialized/   the Gluon kernel for large fp16, bf16 and fp8 GEMMs, with stream-K for the last wave
persistent/         the Triton kernel for small and skinny GEMMs, TF32, int8 and matrix addends, with split-K
grouped             picks a kernel for a grouped GEMM
tma                 which tensors TMA can move, and their descriptors
"""
