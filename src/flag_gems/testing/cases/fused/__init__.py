"""Cases for the fused ops."""
