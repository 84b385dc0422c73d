"""Whether Triton has TLE, the language extensions of its fork FlagTree."""

import importlib.util

import triton
from packaging.version import Version


def has_triton_tle(major: int = 0, minor: int = 0, patch: int = 0) -> bool:
    """Also false if Triton is older than the given version."""
    if not all(importlib.util.find_spec(name, "triton") for name in (".experimental", ".experimental.tle")):
        return False
    return Version(triton.__version__).release >= (major, minor, patch)


HAS_TLE = has_triton_tle()
