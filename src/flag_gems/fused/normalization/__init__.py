"""RMSNorm and layer norm, with the residual add before them."""
