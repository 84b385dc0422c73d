"""Runs a model's decoding step on the fused ops of `flag_gems.fused.decoding`. `twin.fused_twin` is the way in."""
