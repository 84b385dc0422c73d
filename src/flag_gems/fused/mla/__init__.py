"""Multi-head latent attention (MLA) on its compressed cache, and DeepSeek's sparse attention."""
