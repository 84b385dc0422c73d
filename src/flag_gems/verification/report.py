"""What a verified workload has shown, and how that is printed."""

from __future__ import annotations

import collections
import os
import sys
import textwrap
from dataclasses import dataclass, field

from flag_gems.runtime.declare import DECLARED
from flag_gems.verification.exclusions import names_to_exclude

_MOST_CALLS_SHOWN = 3  # of one overload


@dataclass(frozen=True)
class Finding:
    """One call that disagrees with stock."""

    key: str  # the overload, such as `add.Tensor` or `flag_gems::norm`
    call: str  # its arguments, with each tensor's dtype, shape and strides
    problem: str
    reproducer: str | None  # a script; only an overload's first finding has one

    @property
    def op(self) -> str:
        return DECLARED[self.key].name

    def __str__(self) -> str:
        lines = [f"{self.op} disagrees with stock in {self.call}", f"  {self.problem}"]
        if self.reproducer:
            lines += ["  To reproduce it:", textwrap.indent(self.reproducer, "    ")]
        return "\n".join(lines)


@dataclass
class Report:
    """Filled while the workload runs. It prints as a summary."""

    findings: list[Finding] = field(default_factory=list)
    checked: collections.Counter[str] = field(default_factory=collections.Counter)  # checks made, by overload
    unchecked: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)  # overload, reason

    @property
    def exclude(self) -> list[str]:
        """For `enable(unused=...)`."""
        return names_to_exclude({each.op for each in self.findings})

    def assert_agrees(self) -> None:
        if self.findings:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        ops = list(dict.fromkeys(each.op for each in self.findings))
        if not self.checked:
            lines = ["no call of this process ran in Triton" if not self.unchecked else "no call could be checked"]
        else:
            verdict = (
                f"{len(self.findings)} disagree with stock, in {', '.join(ops)}" if ops else "all agree with stock"
            )
            lines = [f"checked {self.checked.total()} Triton calls of {len(self.checked)} overloads: {verdict}"]
        for key in dict.fromkeys(each.key for each in self.findings):
            calls = [each for each in self.findings if each.key == key]
            lines += [f"  {each.call}: {each.problem}" for each in calls[:_MOST_CALLS_SHOWN]]
            if len(calls) > _MOST_CALLS_SHOWN:
                lines.append(f"  and {len(calls) - _MOST_CALLS_SHOWN} more calls of {key}")
        lines += [f"  not checked: {key} ({count}): {reason}" for (key, reason), count in self.unchecked.items()]
        if self.exclude:
            lines.append(f"  To leave them to PyTorch: flag_gems.enable(unused={self.exclude})")
        if fused := [op for op in ops if not names_to_exclude([op])]:
            lines.append(f"  Fused ops run only where they are called, or through a model kernel: {', '.join(fused)}")
        return "\n".join(lines)


def announce(text: str, source: str = "flag_gems.verify") -> None:
    """In one write, so that the lines of several ranks do not mix."""
    rank = f" [rank {os.environ['RANK']}]" if "RANK" in os.environ else ""
    sys.stderr.write(f"{source}{rank}: {text}\n")
    sys.stderr.flush()


def announce_finding(finding: Finding) -> None:
    """Only an overload's first. The summary lists more."""
    if finding.reproducer:
        announce(str(finding))
