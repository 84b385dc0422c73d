"""Reads the YAML that users and vendors write. Every error names the file and the line."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

FORMAT_VERSION = 1  # of selection, shape and search-space files. Any file without `version` is version 1
RULES_VERSION = 2  # of heuristics and routing files
MOST_BYTES = 4 * 2**20
MOST_VALUES = 200_000  # with every alias expanded
MOST_DEPTH = 32

_INVISIBLE = {b"\t": "Indent with spaces, not tabs", b"\xc2\xa0": "There is a no-break space; use a plain one"}


class _Located:
    file: Path
    line: int
    lines: dict[Any, int]  # of the items, by key or position

    def where(self, item: Any = None) -> str:
        return f"{self.file}, line {self.lines.get(item, self.line)}"

    def error(self, problem: str, item: Any = None) -> ValueError:
        return ValueError(f"{self.where(item)}: {problem}")


class Table(dict[Any, Any], _Located):
    """A mapping that knows where it was written."""

    version = 1  # of the file's format, in the outermost mapping

    def spelling(self, name: str) -> Any:
        """The key that is `name`, or else is so in another letter case. None if there is neither."""
        return name if name in self else next((key for key in self if str(key).strip().lower() == name.lower()), None)

    def folded(self, known: Collection[str] | None = None) -> Table:
        """With its keys in lower case. If `known` is given, any other key is an error."""
        table = Table()
        table.file, table.line, table.lines = self.file, self.line, {}
        for key, value in self.items():
            name = str(key).strip().lower()
            if name in table:
                raise self.error(f"{key!r} is given twice", key)
            if known is not None and name not in known:
                raise self.error(f"unknown key {key!r}; expected {' or '.join(f'`{each}`' for each in known)}", key)
            table[name], table.lines[name] = value, self.lines.get(key, self.line)
        return table


class Items(list[Any], _Located):
    """A list that knows where it was written."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    file: Path

    def table(self, node: Any) -> Iterator[Table]:
        seen = set()
        for key, _ in node.value:  # PyYAML would silently drop the first of two
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        table = Table()
        table.file, table.line = self.file, node.start_mark.line + 1
        yield table
        table.update(self.construct_mapping(node))
        table.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}

    def items(self, node: Any) -> Iterator[Items]:
        items = Items()
        items.file, items.line = self.file, node.start_mark.line + 1
        yield items
        items += self.construct_sequence(node)
        items.lines = {position: each.start_mark.line + 1 for position, each in enumerate(node.value)}

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError) as error:  # such as the date 2024-13-45, or `!!int x`
            raise yaml.MarkedYAMLError(problem=f"unreadable value ({error})", problem_mark=node.start_mark) from None


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.table)
_Loader.add_constructor("tag:yaml.org,2002:seq", _Loader.items)


def _check_size(text: bytes) -> int:
    """Counts without building anything: aliases can multiply, and deep nesting overflows the parser's stack.

    Returns the line on which the content begins.
    """
    sizes: dict[str, int] = {}  # by anchor
    opened: list[tuple[str | None, int]] = []
    count, first_line = 0, 1
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor or "", 1)
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"the alias *{event.anchor} is inside its own anchor"
        elif isinstance(event, yaml.NodeEvent):
            first_line = first_line if count else event.start_mark.line + 1  # type: ignore[union-attr]
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            if anchor:
                sizes[anchor] = count - before
        if count > MOST_VALUES:
            problem = f"more than the limit of {MOST_VALUES} values, counting what aliases stand for"
        elif len(opened) > MOST_DEPTH:
            problem = f"nested deeper than the limit of {MOST_DEPTH} levels"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
    return first_line


def read_yaml(path: str | os.PathLike[str], folds: bool = True, newest: int = FORMAT_VERSION) -> Table | Items | None:
    """The file's content, or None if it is empty. A lone value comes as a list of one.

    A mapping comes without `version`, and if `folds` with its own keys in lower case. Its format's version may
    be from 1 to `newest`.
    """
    file = Path(path).expanduser()
    with file.open("rb") as stream:
        text = stream.read(MOST_BYTES + 1)  # given bytes, the parser recognises UTF-16 and byte-order marks
    if len(text) > MOST_BYTES:
        raise ValueError(f"{file}: larger than the limit of {MOST_BYTES} bytes")
    try:
        first_line = _check_size(text)
        loader = _Loader(text)
        loader.file = file
        content = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = b"".join(text.splitlines()[max(line - 2, 0) : line])
        hints = "".join(f". {hint}" for unseen, hint in _INVISIBLE.items() if unseen in near)
        raise ValueError(f"{file}, line {line}: {error.problem}{hints}") from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{file}, line {line}: not UTF-8 or UTF-16 text ({error.reason})") from None
    if isinstance(content, Table):
        content = content.folded() if folds else content
        key = content.spelling("version") or "version"
        version = content.pop(key, 1)
        content.version = next((each for each in range(1, newest + 1) if version in (each, f"{each}", f"{each}.0")), 0)
        if not content.version:
            raise content.error(f"format version {version!r}, but this release reads up to version {newest}", key)
    elif content is not None and not isinstance(content, Items):
        content = Items([content])
        content.file, content.line, content.lines = file, first_line, {}
    return content


def read_table(path: Path, folds: bool = True, newest: int = FORMAT_VERSION) -> Table:
    """A file of tuning data: a mapping from names to what `entries_of` reads."""
    content = read_yaml(path, folds, newest)
    if isinstance(content, Items) and content not in ([], [""], [False]):
        raise content.error("expected a mapping from names to lists. Put a kernel's name and a colon above the list")
    if not isinstance(content, Table):
        content = Table()
        content.file, content.line, content.lines = path, 1, {}
    return content


def entries_of(content: Table, name: str) -> Items:
    """The list of mappings that a file of tuning data has for `name`."""
    entries = content[name]
    if entries is None or isinstance(entries, Table):  # a single entry, without its dash
        entries = Items([entries] if entries else [])
        entries.file, entries.line, entries.lines = content.file, content.lines[name], {}
    if not isinstance(entries, Items):
        raise content.error(f"expected a mapping from names to lists, but {name!r} has {entries!r}", name)
    for position, entry in enumerate(entries):
        if not isinstance(entry, Table):
            raise entries.error(f"an entry of {name!r} must be a mapping, not {entry!r}", position)
    return entries


def read_lists(path: Path) -> dict[str, Items]:
    """Every list in a file of rules, by its name in lower case."""
    content = read_table(path, newest=RULES_VERSION)
    return {name: entries_of(content, name) for name in content}


def text_of(content: bytes) -> str:
    """A YAML file's bytes as the parser decodes them."""
    return yaml.reader.Reader(content).buffer.strip("\ufeff\0")


def comments_in(path: Path) -> Iterator[tuple[int, str, bool]]:
    """For rewriting a valid file: each comment's line, its text, and whether it follows other content on that line."""
    text = "\n".join(text_of(path.read_bytes()).expandtabs(1).splitlines())
    tokens = list(yaml.scan(text, yaml.SafeLoader))
    for before, after in itertools.pairwise(tokens):  # a comment is all that the scanner skips, besides white space
        start = before.end_mark
        lines = [each.strip() for each in text[start.index : after.start_mark.index].split("\n")]
        for offset, line in enumerate(lines):
            follows_content = offset == 0 and start.column > 0
            stands_apart = not follows_content and lines[:-1][offset + 1 : offset + 2] == [""]
            if line:
                yield start.line + offset + 1, line + "\n" * stands_apart, follows_content
