"""Ampere and Ada (sm_80 to sm_89): configs for the portable kernels."""
