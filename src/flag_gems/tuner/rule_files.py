"""Reads and rewrites `heuristics.yaml` and `routing.yaml` for `flag-gems tune --export`."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from flag_gems.runtime.configs.data import find_file
from flag_gems.runtime.configs.rules import Rule, read_rule
from flag_gems.runtime.storage.files import write_whole
from flag_gems.runtime.storage.yaml_files import RULES_VERSION, Table, comments_in, entries_of, read_table
from flag_gems.tuner.subjects import plain

_WIDTH = 120


@dataclass(eq=False)
class WrittenRule:
    when: dict[str, Any]
    use: dict[str, Any] = field(default_factory=dict)
    keep: bool = False  # it is there for another reason than device time, so no timing may change it
    why: str = ""
    measured: str = ""  # the evidence, which each export writes anew
    comments: list[str] = field(default_factory=list)  # copied to the new file, and never interpreted

    def matches(self, features: dict[str, Any]) -> bool:
        tests = {name: test if isinstance(test, (dict, list)) else [test] for name, test in self.when.items()}
        return Rule(tests, {}).matches(features)

    def lines(self) -> list[str]:
        lines = [f"  {each}" for each in self.comments]
        for name in ("when", "use", "keep", "why", "measured"):
            if name == "when" or getattr(self, name):
                indent = "  - " if name == "when" else "    "
                lines += _wrapped(f"{indent}{name}: ", getattr(self, name))
        return lines


@dataclass(eq=False)
class Section:
    rules: list[WrittenRule] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)


class RuleFile:
    def __init__(self, folder: Path, filename: str) -> None:
        self.path = find_file(folder, filename) or folder / filename
        self.sections: dict[str, Section] = {}
        self._header: list[str] = []
        self._footer: list[str] = []
        if self.path.exists():
            self._read()

    def rules(self, name: str) -> list[WrittenRule]:
        return self.sections.setdefault(name, Section()).rules

    def first_match(self, name: str, features: dict[str, Any]) -> WrittenRule | None:
        rules = self.sections[name].rules if name in self.sections else []
        return next((rule for rule in rules if rule.matches(features)), None)

    def _read(self) -> None:
        content = read_table(self.path, newest=RULES_VERSION)
        starts: list[tuple[int, Section | WrittenRule]] = []  # with the line of each
        for name in content:
            section = self.sections[name] = Section()
            starts.append((content.lines[name], section))
            for entry in entries_of(content, name):
                section.rules.append(_written_rule(entry))
                if entry.line >= content.lines[name]:  # or else it is an alias
                    starts.append((entry.line, section.rules[-1]))
        for line, comment, follows_content in comments_in(self.path):
            before = [each for start, each in starts if start <= line]
            after = [each for start, each in starts if start > line]
            if not before and line <= content.lines.get("version", 0):
                self._header.append(comment)
            elif not (follows_content and before):
                (after[0].comments if after else self._footer).append(comment)
            elif content.version == 1 and isinstance(before[-1], WrittenRule):
                _migrate_comment(before[-1], comment)
            else:
                before[-1].comments.append(comment)

    def save(self) -> None:
        blocks = [[*self._header, f"version: {RULES_VERSION}"]]
        for name, section in self.sections.items():
            rules = [line for rule in section.rules for line in rule.lines()]
            blocks.append(section.comments + ([f"{_flow(name)}:", *rules] if rules else []))
        text = "\n\n".join("\n".join(lines).rstrip() for lines in (*blocks, self._footer) if lines)
        write_whole(self.path, text + "\n")


def _written_rule(entry: Table) -> WrittenRule:
    read_rule(entry, has_use=True)  # raises if it is malformed
    fields = entry.folded()
    when = plain(fields["when"].folded()) if fields.get("when") else {}
    why, measured = (str(fields.get(name) or "") for name in ("why", "measured"))
    return WrittenRule(when, plain(fields.get("use") or {}), bool(fields.get("keep")), why, measured)


def _migrate_comment(rule: WrittenRule, comment: str) -> None:
    """Version 1 held a rule's other fields in the comment after it: `# keep: host time [3 cases, 1.10x stock]`."""
    remark = comment[1:].strip()
    if evidence := re.search(r"\[([^\[\]]*(?:case|unmeasured)[^\[\]]*)\]$", remark):
        remark, rule.measured = remark[: evidence.start()].strip(), evidence[1]
    if remark.startswith("keep") and not rule.why:
        rule.keep, remark = True, re.sub(r"^keep(:\s*|$)", "", remark)
    rule.why = f"{rule.why} {remark}".strip()


def _flow(value: Any) -> str:
    text = yaml.safe_dump([plain(value)], default_flow_style=True, sort_keys=False, width=2**20, allow_unicode=True)
    return text.strip()[1:-1]


def _wrapped(start: str, value: Any) -> list[str]:
    text = _flow(" ".join(value.split()) if isinstance(value, str) else value)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=start, subsequent_indent=" " * 6, break_long_words=False, break_on_hyphens=False
    )
