"""Decides from one case's timings which config to store, and whether stock is faster."""

from __future__ import annotations

from typing import Any, NamedTuple

from flag_gems.accuracy.configs import WRONG
from flag_gems.runtime.configs import spaces
from flag_gems.runtime.configs.journal import Record
from flag_gems.runtime.configs.store import Winner
from flag_gems.tuner.measuring import NOISE, gain_of, is_slower
from flag_gems.tuner.subjects import Subject

CRASHED = "crashed or hung"

_BEST_CASE = 0.7  # the share of its time that a kernel is expected to keep, whatever its config
_SUITE_WEIGHTS = {"mid": 0.5, "other": 0.25}  # these hold the rarer shapes and ops


class Verdict(NamedTuple):
    subject: Subject
    timed: Record  # by `measuring.baseline`
    searched: Record  # by `measuring.search`, or empty

    @property
    def is_final(self) -> bool:
        return bool(self.searched) or not self.subject.candidates

    @property
    def possible_saving(self) -> float:
        """What a search may save: seconds of a workload, or a share of a benchmark case's time."""
        ours = min(self.timed["ours"])
        now = min([ours, *self.timed.get("stock", [])])
        saved, suite = now - max(self.timed["floor"], _BEST_CASE * ours), self.subject.suite
        return saved * self.subject.repeats if suite is None else saved / now * _SUITE_WEIGHTS.get(suite, 1)

    @property
    def gain(self) -> float:
        return self.searched.get("gain", 1.0)

    @property
    def ratios(self) -> list[float]:
        """Stock's time over ours with the best config, in each timing."""
        return [self.gain * stock / ours for stock, ours in zip(self.timed.get("stock", []), self.timed["ours"])]

    @property
    def stock_is_faster(self) -> bool | None:
        """None where the shipped routing is as good as any."""
        if not self.subject.is_single or self.subject.is_preferred:
            return None
        if any(self.subject.unmeasured):  # never None: a stored result without a verdict turns the call on
            return min(self.ratios) <= NOISE
        if self.subject.is_routed:
            return False if min(self.ratios) > NOISE else None
        return is_slower(min(self.timed["ours"]) / self.gain, self.ratios) or None

    def winners(self) -> list[Winner]:
        """A timing of several calls says nothing about one of them, so it stores nothing for an unmeasured one."""
        best, subject = self.searched.get("best", {}), self.subject
        return [
            Winner(*where, {name: best[name] for name, _, _ in consulted if name in best}, self.stock_is_faster)
            for where, consulted, is_unmeasured in zip(subject.classes(), subject.consulted, subject.unmeasured)
            if not is_unmeasured or self.stock_is_faster is not None
        ]

    def report(self) -> None:
        """Prints nothing if nothing changes."""
        notes = [f"{self.gain:.2f}x with {_show(self.searched['best'])}"] if self.searched.get("best") else []
        routing = {True: ": stock is faster", False: ": no longer left to stock", None: ""}[self.stock_is_faster]
        if self.ratios and (notes or routing):
            notes.append(f"{min(self.ratios):.2f}x stock{routing}")
        for each in self.searched.get("tried", []):
            if spaces.flag("TRITON_PRINT_AUTOTUNING") or each.get("rejected") in (WRONG, CRASHED):
                how = f"rejected: {each['rejected']}" if "rejected" in each else f"{gain_of(each):.2f}x"
                notes.append(f"{_show({each['name']: each['use']})} {how}")
        if notes:
            print(self.subject.label, *notes, sep="\n    ", flush=True)


def _show(configs: dict[str, Any]) -> str:
    return ", ".join(f"{name} {' '.join(f'{k}={v}' for k, v in use.items())}" for name, use in configs.items())
