"""Logit processing for sampling."""
