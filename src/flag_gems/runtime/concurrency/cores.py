"""How many cores this process may keep busy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path, PurePosixPath

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # of cgroup v2 and v1


def cores() -> int:
    """Its affinity, or its cgroups' CPU quota if that is less, as in a container on a large machine."""
    allowed = [len(os.sched_getaffinity(0))]
    for folder in _own_groups():
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                allowed += [max(quota // period, 1)] if quota > 0 else []
    return min(allowed)


def _own_groups() -> list[Path]:
    folders = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                folders += [_GROUPS / controllers / each for each in (group, *group.parents)]
    return folders
