"""All use of private and experimental API, one module for each of PyTorch, Triton and Gluon."""
