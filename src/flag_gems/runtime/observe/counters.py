"""Counts of where calls ran."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


class Tally:
    """The calls of one key with one outcome. Plans point at their tally, so a tally is never dropped."""

    __slots__ = ("key", "reason", "python", "native", "address")

    def __init__(self, key: str, reason: str | None) -> None:
        self.key = key
        self.reason = reason  # why the call went to stock; None if it ran in Triton
        self.python = 0
        self.native = ctypes.c_int64(0)
        self.address = ctypes.addressof(self.native)

    @property
    def count(self) -> int:
        return self.python + self.native.value


_tallies: dict[tuple[str, str | None], Tally] = {}
_by_address: dict[int, Tally] = {}


def tally(key: str, reason: str | None = None) -> Tally:
    found = _tallies.get((key, reason))
    if found is None:
        new = Tally(key, reason)
        _by_address[new.address] = new  # first, so that an interrupt leaves no tally without its address
        found = _tallies.setdefault((key, reason), new)
    return found


def tally_at(address: int) -> Tally:
    return _by_address[address]


@dataclass
class OpStats:
    """How often one aten key ran in Triton and in stock PyTorch, and how often each reason sent it to stock."""

    triton: int = 0
    stock: int = 0
    reasons: dict[str, int] = field(default_factory=dict)


class Stats(Mapping[str, OpStats]):
    """A snapshot that maps each aten key called to its `OpStats`, and prints as a table."""

    def __init__(self, by_key: dict[str, OpStats]) -> None:
        self._by_key = by_key

    def __getitem__(self, key: str) -> OpStats:
        return self._by_key[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key)

    def __len__(self) -> int:
        return len(self._by_key)

    def __repr__(self) -> str:
        rows = sorted(self.items(), key=lambda item: (-item[1].triton - item[1].stock, item[0]))
        rows.append(("total", OpStats(sum(s.triton for s in self.values()), sum(s.stock for s in self.values()))))
        width = max(len(key) for key, _ in rows)
        lines = [f"{'op':<{width}}  {'triton':>9}  {'stock':>9}  why stock"]
        for key, each in rows:
            reasons = "; ".join(f"{reason} ({count})" for reason, count in each.reasons.items())
            lines.append(f"{key:<{width}}  {each.triton:>9}  {each.stock:>9}  {reasons}".rstrip())
        return "\n".join(lines)


def stats() -> Stats:
    """Where the calls to overridden ops ran, since the start or the last `reset_stats()`."""
    by_key: dict[str, OpStats] = {}
    for each in list(_tallies.values()):
        count = each.count
        if not count:
            continue
        entry = by_key.setdefault(each.key, OpStats())
        if each.reason is None:
            entry.triton += count
        else:
            entry.stock += count
            entry.reasons[each.reason] = count
    return Stats(by_key)


def reset_stats() -> None:
    """Set every count to zero."""
    for each in list(_tallies.values()):
        each.python = each.native.value = 0
