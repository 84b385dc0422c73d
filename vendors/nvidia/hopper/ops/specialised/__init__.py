"""Matrix products whose warps either copy or multiply, in Gluon."""
