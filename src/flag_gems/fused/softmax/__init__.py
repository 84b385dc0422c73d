"""Softmax with a fused scale."""
