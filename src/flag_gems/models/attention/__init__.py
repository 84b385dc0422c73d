"""The attention function and the masks that a model gets from `apply_kernels`. See docs/attention.md."""
