"""Finds the op that is to blame: in the conformance suite, or in the calls of a real workload."""

from flag_gems.verification.workload import verify

__all__ = ["verify"]
