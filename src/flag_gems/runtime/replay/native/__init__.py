"""The native replay: a boxed C++ kernel that replays plans with no Python on a cache hit."""
