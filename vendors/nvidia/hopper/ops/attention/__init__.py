"""FlashAttention-3 for Hopper, in Gluon. The portable kernels take the calls that these do not."""
