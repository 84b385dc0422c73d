"""Cases for ops/movement."""
