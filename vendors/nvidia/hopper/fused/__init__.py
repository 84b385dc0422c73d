"""What the fused ops do differently on Hopper."""
