"""Layer, RMS, group, batch and weight norm. `rows`, `planes` and `stages` hold the kernels that they share."""
