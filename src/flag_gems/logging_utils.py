"""FlagGems' logging functions. Its precision check is `flag_gems.verify()`, with the findings written to a file."""

from __future__ import annotations

import datetime
import functools
import json
import os
from pathlib import Path

from flag_gems.runtime.dispatch.switch import PathLike, setup_flaggems_logging
from flag_gems.runtime.replay.native.build import default_cache_root
from flag_gems.verification.report import Finding, announce
from flag_gems.verification.workload import Checker

__all__ = ["disable_precision_check", "enable_precision_check", "setup_flaggems_logging"]

FORMAT_VERSION = 1

_checker: Checker | None = None


def enable_precision_check(
    rtol: float = 1e-4, atol: float = 1e-5, log_once: bool = True, max_checks: int = 10, path: PathLike | None = None
) -> None:
    """Check the calls that run in Triton against stock, until `disable_precision_check()`. It enables no op.

    Args:
        log_once: log only the first disagreement of each overload.
        max_checks: for each overload.
        path: the file to empty, and to write a line of JSON to for each disagreement. A rank above 0 adds its number.
    """
    global _checker
    if not isinstance(max_checks, int) or max_checks < 0:
        raise ValueError(f"max_checks must be an integer from 0 up, not {max_checks!r}")
    file = default_cache_root() / "precision.log" if path is None else Path(path).expanduser().absolute()
    if (rank := os.environ.get("RANK", "0")).isdigit() and int(rank):
        file = file.with_name(f"{file.stem}.rank{rank}{file.suffix}")
    logged: set[str] = set()

    def log(finding: Finding) -> None:
        if log_once and finding.key in logged:
            return
        logged.add(finding.key)
        time = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        entry = {"version": FORMAT_VERSION, "time": time, "op": finding.op, **vars(finding)}
        with open(file, "a", encoding="utf-8", opener=functools.partial(os.open, mode=0o600)) as lines:
            lines.write(json.dumps(entry) + "\n")
        if len(logged) == 1 and finding.reproducer:
            announce(f"{finding.op} disagrees with stock. Findings go to {file}, with values from your tensors")

    checker = Checker(max(max_checks, 1), rtol, atol, log, most_per_overload=max_checks)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)
    if file.is_file() and file.stat().st_uid == os.getuid():
        file.chmod(0o600)  # a finding quotes the user's tensors
    file.write_text("")
    disable_precision_check()
    checker.start()
    _checker = checker


def disable_precision_check() -> None:
    """End the check. What is enabled stays so."""
    global _checker
    if _checker is not None:
        _checker.stop()
        _checker = None
