"""Which kernel serves a call: switching, selection, the registry, direct calls, and the fallback to stock."""
