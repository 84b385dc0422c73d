"""Kernels from outside: other libraries', and users' own C++ and CUDA files. The public API is `__all__`."""

from flag_gems.extern.files import load, register
from flag_gems.extern.store import Store, configure, enable, get_store
from flag_gems.extern.toolchain import INCLUDE_DIR
from flag_gems.runtime.declines import Unsupported as Decline
from flag_gems.runtime.replay.native.build import BuildError

__all__ = ["INCLUDE_DIR", "BuildError", "Decline", "Store", "configure", "enable", "get_store", "load", "register"]
