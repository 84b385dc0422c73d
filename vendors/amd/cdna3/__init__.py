"""CDNA 3 (MI300): configs for the portable kernels."""
