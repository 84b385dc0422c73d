"""fp8 and int8: quantisation, and matmul with block scales."""
