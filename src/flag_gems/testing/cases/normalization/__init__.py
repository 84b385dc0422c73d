"""Cases for ops/normalization."""
