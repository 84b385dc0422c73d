"""Matmul. `mm`, `vectors`, `quantized` and `grouped` declare the ops, and state each call as a `Gemm`.

`portable` then picks a kernel: `tiled`, or `matvec` for a single row or column. An architecture keeps these planners
and passes its own `plan_gemm`, as Hopper does in vendors/nvidia/hopper/ops/matmul.
"""
