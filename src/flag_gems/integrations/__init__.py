"""Our kernels for programs that are not edited: scripts under `flag-gems run`, the configs of trainers, and vLLM."""
