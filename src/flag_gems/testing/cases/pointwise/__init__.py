"""Cases for ops/pointwise."""
