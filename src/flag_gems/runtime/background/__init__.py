"""Compiling ahead of need, in other processes. It changes how long a first call takes, and never a result."""
