"""Runs cached plans: from C++ (`native`), or else from Python."""
