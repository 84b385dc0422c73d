"""Cases for ops/reduction."""
