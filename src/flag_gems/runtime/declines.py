"""How a planner says no.

A reason is counted in `flag_gems.stats()`, so it never holds a size or a value.
"""

from __future__ import annotations


class Decline(Exception):
    """The call goes to PyTorch's own kernel."""


class NotOurs(Decline):
    """A call that no device kernel could serve, such as a copy between host and device."""


class Invalid(Decline):
    """A call that PyTorch answers with its own error or deprecation warning."""


class Routed(Decline):
    """A call that PyTorch was measured to run faster, or whose random numbers we cannot reproduce."""


class StillCompiling(Decline):
    """A call that PyTorch serves, with the same bits, while another process compiles its kernel."""

    REASON = "its kernel is still being compiled"
    RETRY_SECONDS = 1  # for which the plan holds. As in replay.cpp


class Unsupported(Decline):
    """A valid call that this planner has no kernel for. The next planner is tried; after the last, `strict` raises."""


class ComplexOperand(Unsupported):
    """A call with a complex tensor. Only the planners of ops that are declared with `takes_complex` see it."""


def valid(condition: object, reason: str) -> None:
    """Decline as invalid unless `condition` holds. `reason` says what is wrong."""
    if not condition:
        raise Invalid(reason)


def supported(condition: object, reason: str) -> None:
    """Decline as unsupported unless `condition` holds. `reason` says what is missing."""
    if not condition:
        raise Unsupported(reason)
