"""Blackwell (sm_100 to sm_129): configs for the portable kernels."""
