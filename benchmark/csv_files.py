"""Reads a table that we wrote as CSV, also after a spreadsheet has saved it again."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Sequence

Row = dict[str, str]

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


def read_rows(text: str, columns: Sequence[str]) -> dict[int, Row]:
    """The cells that are not empty, by line and by column. The header must have all of `columns`, and may have more."""
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(lines, columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = [_column(each) for each in next(reader)]
    if missing := [name for name in columns if name not in header]:
        raise ValueError(f"line {start + 1}: the header has no column {missing[0]!r}. Restore that column, or its name")
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"line {start + 1}: the header has the column {repeated[0]!r} twice")
    rows = {}
    for cells in reader:
        line, cells = start + reader.line_num, [each.strip(" \xa0") for each in cells]
        if any(cells[len(header) :]):
            raise ValueError(f"line {line}: more cells than the header has. Quote each cell that holds a {delimiter!r}")
        if any(cells) and [_column(each) for each in cells[: len(header)]] != header:  # joined files repeat it
            rows[line] = {name: cell.removeprefix("'") for name, cell in zip(header, cells) if name and cell}
    return rows


def _column(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def _find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The index of the first line that names most of `columns`, and its delimiter."""
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if 2 * len({*map(_column, titles)}.intersection(columns)) > len(columns):
                return index, delimiter
    raise ValueError(f"has no header with the columns {', '.join(columns[:4])} and so on")


def has_decimal_commas(rows: Collection[Row], columns: Sequence[str]) -> bool:
    """Whether some number in `columns` has a comma that cannot separate thousands. Then 1,234 is a fraction too."""
    cells = [row[name] for row in rows for name in columns if name in row]
    return any(re.fullmatch(r"0,\d+|\d+,(\d{1,2}|\d{4,}|\d+[eE][-+]?\d+)", each) for each in cells)
