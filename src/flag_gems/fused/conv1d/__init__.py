"""The short causal depthwise convolution that comes before linear attention and state spaces."""
