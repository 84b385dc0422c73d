"""FlashAttention: the forward and backward passes, and flash-decoding. See docs/attention.md.

A kernel's tuple argument cannot hold None, so throughout this package `False` stands for a part that is absent.
"""
