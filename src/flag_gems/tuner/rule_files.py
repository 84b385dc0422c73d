"""Edits `heuristics.yaml` and `routing.yaml`, and keeps the comments that people wrote in them."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from flag_gems.runtime.files import write_whole
from flag_gems.runtime.tuning.data import find_file
from flag_gems.runtime.tuning.rules import Rule, read_rule
from flag_gems.runtime.yaml_files import FORMAT_VERSION, Table, read_lists, read_yaml
from flag_gems.tuner.subjects import plain

_WIDTH = 120


@dataclass(eq=False)
class Commented:
    above: list[str] = field(default_factory=list, kw_only=True)
    remark: str = field(default="", kw_only=True)  # at the end of the line
    evidence: str = field(default="", kw_only=True)  # after the remark, in brackets: the command's to write

    def lines(self, text: str, indent: str) -> list[str]:
        comment = " ".join(filter(None, (self.remark, self.evidence and f"[{self.evidence}]")))
        wrapped = textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=indent * 3,
            break_long_words=False,
            break_on_hyphens=False,
        )
        above = [indent + each if each else "" for each in self.above]
        return [*above, *wrapped[:-1], wrapped[-1] + f"  # {comment}" * bool(comment)]


@dataclass(eq=False)
class WrittenRule(Commented):
    when: dict[str, Any]
    use: dict[str, Any] = field(default_factory=dict)

    @property
    def is_kept(self) -> bool:
        """It is there for another reason than device time, so no timing may change it."""
        return self.remark.startswith("keep")

    def matches(self, features: dict[str, Any]) -> bool:
        tests = {name: test if isinstance(test, (dict, list)) else [test] for name, test in self.when.items()}
        return Rule(tests, {}).matches(features)


@dataclass(eq=False)
class Section(Commented):
    rules: list[WrittenRule] = field(default_factory=list)


class RuleFile:
    def __init__(self, folder: Path, filename: str) -> None:
        self.path = find_file(folder, filename) or folder / filename
        self.sections: dict[str, Section] = {}
        self._header, self._footer = Commented(), Commented()
        if self.path.exists():
            self._read()

    def rules(self, name: str) -> list[WrittenRule]:
        return self.sections.setdefault(name, Section(above=[""])).rules

    def first_match(self, name: str, features: dict[str, Any]) -> WrittenRule | None:
        rules = self.sections[name].rules if name in self.sections else []
        return next((rule for rule in rules if rule.matches(features)), None)

    def _read(self) -> None:
        lists, content = read_lists(self.path), read_yaml(self.path)
        lines = content.lines if isinstance(content, Table) else {}
        begins: dict[int, Commented] = {lines.get("version", 0): self._header}  # by line
        ends = dict(begins)
        for name, entries in lists.items():
            section = self.sections[name] = begins[lines[name]] = ends[lines[name]] = Section()
            for entry in entries:
                read_rule(entry, has_use=True)  # raises if it is malformed
                parts = entry.folded()
                when = plain(parts["when"].folded()) if parts.get("when") else {}
                section.rules.append(WrittenRule(when, plain(parts.get("use") or {})))
                if entry.line >= lines[name]:  # or else it is an alias
                    begins.setdefault(entry.line, section.rules[-1])
                    ends[entry.line] = section.rules[-1]
        raw = self.path.read_bytes()
        pending: list[str] = []
        last = self._header
        for number, line in enumerate(raw.decode("utf-16" if raw[:1] in b"\xfe\xff" else "utf-8-sig").splitlines(), 1):
            if not line.strip() or line.lstrip().startswith("#"):
                pending += [line.strip()] if line.strip() or pending[-1:] != [""] else []
                continue
            begins.get(number, last).above += pending
            pending, last = [], ends.get(number, last)
            if found := re.search(r"\s#\s*(.*?)\s*(?:\[([^\[\]]*(?:case|unmeasured)[^\[\]]*)\])?\s*$", line):
                last.remark, last.evidence = f"{last.remark} {found[1]}".strip(), found[2] or ""
        self._footer.above = pending

    def save(self) -> None:
        lines = self._header.lines(f"version: {FORMAT_VERSION}", "")
        for name, section in self.sections.items():
            if not section.rules:
                lines += section.above if any(section.above) else []
                continue
            lines += section.lines(f"{_flow([name])[1:-1]}:", "")
            for rule in section.rules:
                lines += rule.lines(f"- {_flow({'when': rule.when} | ({'use': rule.use} if rule.use else {}))}", "  ")
        write_whole(self.path, "\n".join(lines + self._footer.above).rstrip() + "\n")


def _flow(value: Any) -> str:
    return yaml.safe_dump(plain(value), default_flow_style=True, sort_keys=False, width=2**20).strip()
