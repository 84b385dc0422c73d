"""The MLA kernel: attention on the latents without expanding them, and the indexer of sparse attention."""
