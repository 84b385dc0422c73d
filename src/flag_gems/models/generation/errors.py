"""How any part of generation says that the ordinary path must run."""

from __future__ import annotations


class NotCapturable(Exception):
    """Its text is the reason that `kernel_report` gives."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotCapturable(reason)
