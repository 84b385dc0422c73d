"""`generate` with its decoding step replayed from a CUDA graph. transformers is imported only when a model calls it."""
