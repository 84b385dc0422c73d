"""The commands `flag-gems tune` and `flag-gems warmup`. Nothing here is public API."""
