"""Pooling, upsampling, padding and im2col over one to three dims. Most ops give a rule to `stencil_kernels`."""
