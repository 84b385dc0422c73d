"""Ops on rows of different lengths."""
