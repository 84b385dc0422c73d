"""Pooling, upsampling, padding and patches over one to three dims. Most ops are rules for the kernels in `stencil`."""
