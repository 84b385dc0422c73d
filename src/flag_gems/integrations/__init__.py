"""Model kernels for programs that are not edited: scripts under `flag-gems run`, and the configs of trainers."""
