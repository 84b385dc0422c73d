"""What a run of the benchmarks found, and its JSON and CSV files."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from flag_gems.benchmark import csv_files
from flag_gems.benchmark.timing import Timing

FORMAT = "flag-gems bench"
FORMAT_VERSION = 1
SECTIONS = ("ceiling", "kernel", "host", "model", "soak")
DERIVED = ("speedup", "gbps", "stock_gbps", "tflops", "floor_share")  # written for other readers, and never read back


@dataclass
class Result:
    """One measurement. The first seven fields identify it; a figure that was not taken is None."""

    section: str
    suite: str
    name: str
    case: str = ""
    dtype: str = ""
    mode: str = ""
    variant: str = ""
    error: str = ""  # why it failed
    notes: str = ""
    seconds: float | None = None  # of one call, as `mode` measures them
    stock_seconds: float | None = None
    device_seconds: float | None = None
    stock_device_seconds: float | None = None
    host_seconds: float | None = None
    stock_host_seconds: float | None = None
    noise: float | None = None  # the relative standard error of the speed-up
    rounds: float | None = None
    bytes: float | None = None
    flops: float | None = None
    floor_seconds: float | None = None
    relative_error: float | None = None
    peak_bytes: float | None = None
    triton_share: float | None = None  # of the calls to overridden ops
    series: dict[str, list[float]] = field(default_factory=dict)

    def timed(self, own: Timing, stock: Timing) -> Result:
        figures = dict(stock_seconds=stock.seconds, stock_host_seconds=stock.host_seconds)
        return replace(self, **own._asdict(), **figures)  # type: ignore[arg-type]

    @property
    def key(self) -> tuple[str, ...]:
        return self.section, self.suite, self.name, self.case, self.dtype, self.mode, self.variant

    @property
    def title(self) -> str:
        """Without the variant, and without the dtype and the mode if they are the usual ones."""
        details = [each for each in (self.dtype, self.mode) if each not in ("", "bfloat16", "kernel")]
        return ": ".join(filter(None, (self.name, self.case))) + (f" [{', '.join(details)}]" if details else "")

    @property
    def speedup(self) -> float | None:
        return _quotient(self.stock_seconds, self.seconds)

    @property
    def gbps(self) -> float | None:
        return _quotient(self.bytes, self.seconds, 1e9)

    @property
    def stock_gbps(self) -> float | None:
        return _quotient(self.bytes, self.stock_seconds, 1e9)

    @property
    def tflops(self) -> float | None:
        return _quotient(self.flops, self.seconds, 1e12)

    @property
    def floor_share(self) -> float | None:
        return _quotient(self.floor_seconds, self.seconds)


def _quotient(a: float | None, b: float | None, unit: float = 1) -> float | None:
    return a / b / unit if a and b else None


_TEXTS = tuple(each.name for each in fields(Result) if each.type == "str")
_FIGURES = tuple(each.name for each in fields(Result) if each.type == "float | None")
_COLUMNS = (*_TEXTS, *DERIVED, *_FIGURES, "series")
_HEAD = ("format", "version", "complete")


@dataclass
class Run:
    environment: dict[str, str] = field(default_factory=dict)  # hardware, versions and the command
    results: list[Result] = field(default_factory=list)
    complete: bool = False  # False while it runs, and so also after it was killed

    def section(self, name: str) -> list[Result]:
        return [each for each in self.results if each.section == name]


def grouped(results: Iterable[Result], *names: str) -> dict[tuple[Any, ...], list[Result]]:
    """By the values of the named fields, in the order of first appearance."""
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for each in results:
        groups.setdefault(tuple(getattr(each, name) for name in names), []).append(each)
    return groups


def _number(value: float | None) -> float | None:
    """JSON has no NaN, and digits beyond the sixth are noise."""
    if value is None or not math.isfinite(value):
        return None
    return value if isinstance(value, int) else float(f"{value:.6g}")


def _encode(result: Result) -> dict[str, Any]:
    row: dict[str, Any] = {name: getattr(result, name) for name in _TEXTS}
    row |= {name: _number(getattr(result, name)) for name in (*DERIVED, *_FIGURES)}
    row["series"] = {name: [_number(each) for each in values] for name, values in result.series.items()}
    return {name: value for name, value in row.items() if value not in (None, "", {})}


def _decode(row: Any) -> Result:
    if not isinstance(row, dict) or row.get("section") not in SECTIONS or not {"suite", "name"} <= row.keys():
        raise ValueError(f"a result needs a suite, a name, and one of the sections {', '.join(SECTIONS)}")
    for name, value in row.items():
        if name not in _COLUMNS:
            raise ValueError(f"unknown field {name!r}")
        if name in _TEXTS and not isinstance(value, str):
            raise ValueError(f"{name} must be text, not {value!r}")
        if name in _FIGURES and value is not None and not (type(value) in (int, float) and 0 <= value < 1e300):
            raise ValueError(f"{name} must be a number that is not negative, not {value!r}")
    try:
        series = {
            name: [math.nan if each is None else float(each) for each in values]
            for name, values in row.get("series", {}).items()
        }
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise ValueError("series must map names to lists of numbers") from None
    return Result(**{name: value for name, value in row.items() if name in (*_TEXTS, *_FIGURES)}, series=series)


def as_json(run: Run) -> str:
    """One result to a line, so that two files can be searched and compared as text."""
    head = dict(format=FORMAT, version=FORMAT_VERSION, complete=run.complete, environment=run.environment)
    rows = ",\n".join(f"  {json.dumps(_encode(each))}" for each in run.results)
    return f'{json.dumps(head, indent=1)[:-2]},\n "results": [\n{rows}\n ]\n}}\n'


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, dict):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r'",)) else value


def as_csv(run: Run) -> str:
    """Each row repeats the version and the environment, so that it can be filtered out or pasted elsewhere."""
    common = dict(format=FORMAT, version=FORMAT_VERSION, complete=run.complete, **run.environment)
    text = io.StringIO()
    writer = csv.DictWriter(text, [*_COLUMNS, *common])
    writer.writeheader()
    for each in run.results:
        writer.writerow({name: _as_cell(value) for name, value in (common | _encode(each)).items()})
    return text.getvalue()


def _from_csv(text: str) -> Run:
    rows = csv_files.read_rows(text, (*_COLUMNS, *_HEAD))
    if not rows:
        raise ValueError(f"holds no results of {FORMAT}")
    if any("device_memory" in row and "device" not in row for row in rows.values()):  # comparing depends on it
        raise ValueError("the header has no column 'device'. Restore that column, or its name")
    mark = "," if csv_files.has_decimal_commas(rows.values(), _FIGURES) else "."
    runs = []  # rows may have been pasted together from several runs, so each has its own environment
    for line, row in rows.items():
        try:
            if "format" not in row:
                raise ValueError("this row has no format, so it is not a result. Delete it")
            _check_format(row["format"], _figure("version", row.get("version", "0"), mark))
            if (complete := row.get("complete", "").lower()) not in ("true", "false"):
                raise ValueError(f"complete must be True or False, not {complete!r}")
            cells: dict[str, Any] = {name: row[name] for name in _TEXTS if name in row}
            cells |= {name: _figure(name, row[name], mark) for name in _FIGURES if name in row}
            result = _decode(cells | {"series": _series(row.get("series", "{}"))})
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
        environment = {name: cell for name, cell in row.items() if name not in (*_COLUMNS, *_HEAD)}
        runs.append(Run(environment, [result], complete == "true"))
    return replace(merge(runs), results=[run.results[0] for run in runs])


def _figure(name: str, cell: str, decimal_mark: str) -> float:
    try:
        if decimal_mark == "," and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):  # the point may separate thousands
            raise ValueError
        return int(cell) if cell.isdecimal() else float(cell.replace(decimal_mark, "."))
    except ValueError:
        raise ValueError(f"{name} must be a plain number such as 1234{decimal_mark}5, not {cell[:40]!r}") from None


def _series(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        raise ValueError(f"series must be JSON, not {cell[:40]!r}") from None


def _check_format(name: Any, version: Any) -> None:
    if name != FORMAT:
        raise ValueError(f"holds no results of {FORMAT}: its format is {name!r}")
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ValueError(f"format version {version!r}, but this release reads version {FORMAT_VERSION}")


def _from_json(content: Any) -> Run:
    head = content if isinstance(content, dict) else {}
    _check_format(head.get("format"), head.get("version"))
    for name, kind in (("complete", bool), ("environment", dict), ("results", list)):
        if not isinstance(head.get(name), kind):
            raise ValueError(f"`{name}` is missing, or is not a {kind.__name__}")
    run = Run({name: str(value) for name, value in head["environment"].items()}, complete=head["complete"])
    for number, row in enumerate(head["results"], 1):
        try:
            run.results.append(_decode(row))
        except ValueError as error:
            raise ValueError(f"result {number}: {error}") from None
    return run


def load(path: str | os.PathLike[str]) -> Run:
    """Read a JSON or CSV file. Errors name the file."""
    file = Path(path).expanduser()
    try:
        if file.suffix.lower() in (".csv", ".tsv"):
            return _from_csv(file.read_bytes().decode("utf-8-sig"))
        return _from_json(json.loads(file.read_bytes()))
    except UnicodeDecodeError:
        raise ValueError(f"{file}: not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from None
    except RecursionError:
        raise ValueError(f"{file}: not a results file: it is nested too deeply") from None
    except (json.JSONDecodeError, csv.Error) as error:
        raise ValueError(f"{file}: not a results file, or damaged ({error})") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def merge(runs: Sequence[Run]) -> Run:
    """Of two results for the same thing the later counts. Where environments differ, each value is listed."""
    names = dict.fromkeys(name for run in runs for name in run.environment)
    environment = {
        name: " | ".join(dict.fromkeys(run.environment[name] for run in runs if name in run.environment))
        for name in names
    }
    results = {each.key: each for run in runs for each in run.results}
    return Run(environment, list(results.values()), all(run.complete for run in runs))
