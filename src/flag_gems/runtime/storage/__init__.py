"""Files on disk: the cache folder, atomic writes and YAML."""
