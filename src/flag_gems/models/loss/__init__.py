"""The loss kernel: logits that are computed only if they are read, and losses that do without them."""
