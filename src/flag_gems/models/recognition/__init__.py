"""Finds out what a module or a function computes, whatever it is called. docs/model-kernels.md gives the method."""
