"""CDNA 4 (MI350): configs for the portable kernels."""
