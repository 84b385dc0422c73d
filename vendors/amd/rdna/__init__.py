"""RDNA (Radeon): configs for the portable kernels."""
