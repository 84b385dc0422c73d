"""Gated activations: SwiGLU, GeGLU and ReGLU."""
