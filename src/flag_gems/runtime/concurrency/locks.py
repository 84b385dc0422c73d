"""The lock over loading, switching and planning, and what keeps locks usable in a forked child."""

from __future__ import annotations

import os
import threading
from typing import Any

_FORK_WAIT = 10.0  # seconds. The lock's holder may itself be waiting for the thread that forks.


def fork_safe_lock() -> threading.RLock:
    """A re-entrant lock that `fork` waits for, so that the child finds what it guards complete.

    `fork` takes the newest lock first, so code that holds one may only take older ones.
    """
    lock: Any = threading.RLock()
    forking = threading.local()

    def before() -> None:
        forking.holds = False
        forking.holds = lock.acquire(timeout=_FORK_WAIT)

    def in_parent() -> None:
        if forking.holds:
            lock.release()

    def in_child() -> None:
        if forking.holds:
            lock.release()
        else:
            lock._at_fork_reinit()

    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
    return lock


# One for all three, since each can lead to the others. Triton's compiler is not known to be thread-safe either.
# Take it inside `interrupts.deferred()`, so that signal handlers run without it.
LOCK = fork_safe_lock()
