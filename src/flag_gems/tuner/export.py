"""Turns measurements into rules."""
