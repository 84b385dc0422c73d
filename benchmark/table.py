"""Results as rows of text, for the terminal and for the report."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from flag_gems.benchmark.results import SECTIONS, Result, Run, grouped
from flag_gems.benchmark.timing import geometric_mean

Row = Sequence[Result]  # one result; for a kernel case, those of the `triton` policy and the default one


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 1}f} {unit}"


class Column(NamedTuple):
    heading: str
    field: str
    width: int
    form: Callable[[float], str] | None = None  # None for text
    result: int = 0  # which of the row's

    def value(self, row: Row) -> float | str | None:
        return getattr(row[self.result], self.field)

    def text(self, row: Row) -> str:
        value = self.value(row)
        return "" if value is None else self.form(float(value)) if self.form else str(value)

    def padded(self, text: str) -> str:
        return text.rjust(self.width) if self.form else text.ljust(self.width)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"


_ratio, _whole, _share = "{:.2f}".format, "{:.0f}".format, "{:.0%}".format

# A kernel case's columns, under FlagGems' names where it has one. `error_msg` is always shown.
METRICS = {
    "latency_base": Column("stock µs", "stock_seconds", 9, _microseconds),
    "latency": Column("triton µs", "seconds", 9, _microseconds),
    "speedup": Column("triton", "speedup", 7, _ratio),
    "compared_speedup": Column("default", "speedup", 7, _ratio, result=-1),
    "utilization": Column("floor", "floor_share", 6, _share),
    "gbps_base": Column("stock GB/s", "stock_gbps", 10, _whole),
    "gbps": Column("GB/s", "gbps", 6, _whole),
    "tflops": Column("TFLOP/s", "tflops", 7, "{:.1f}".format),
    "device_base": Column("stock device µs", "stock_device_seconds", 15, _microseconds),
    "device": Column("device µs", "device_seconds", 9, _microseconds),
    "host_base": Column("stock host µs", "stock_host_seconds", 13, _microseconds),
    "host": Column("host µs", "host_seconds", 7, _microseconds),
    "accuracy": Column("error", "relative_error", 7, "{:.1e}".format),
    "noise": Column("noise", "noise", 6, "{:.1%}".format),
    "error_msg": None,
}
DEFAULT_METRICS = (
    *("latency_base", "latency", "speedup", "compared_speedup", "utilization"),
    *("gbps", "tflops", "host_base", "host"),
)
_OTHER_COLUMNS: dict[str, list[Column | None]] = {
    "ceiling": [Column("ceiling", "name", 8), Column("dtype", "dtype", 14), METRICS["gbps"], METRICS["tflops"]],
    "host": [
        Column("host time", "title", 48),
        Column("variant", "variant", 14),
        Column("stock", "stock_seconds", 9, duration),
        Column("ours", "seconds", 9, duration),
        Column("speed-up", "speedup", 9, _ratio),
    ],
    "model": [
        Column("workload", "name", 13),
        Column("variant", "variant", 8),
        Column("stock ms", "stock_seconds", 8, _milliseconds),  # as timed in turn with this variant
        Column("ms", "seconds", 8, _milliseconds),
        Column("speed-up", "speedup", 9, "{:.3f}".format),
        Column("peak GiB", "peak_bytes", 9, lambda size: f"{size / 2**30:.2f}"),
        Column("in Triton", "triton_share", 10, _share),
        Column("host ms", "host_seconds", 8, _milliseconds),
        Column("device ms", "device_seconds", 9, _milliseconds),
    ],
    "soak": [Column("soak", "name", 15), Column("variant", "variant", 14)],
}


def columns(section: str, metrics: Sequence[str] = DEFAULT_METRICS) -> list[Column]:
    chosen = _OTHER_COLUMNS.get(section) or [
        Column("suite", "suite", 8),
        Column("case", "title", 76),
        *(METRICS[each] for each in metrics),
    ]
    return [each for each in chosen if each]


def rows(results: Sequence[Result]) -> list[Row]:
    cases = grouped([each for each in results if each.section == "kernel"], "suite", "name", "case", "dtype", "mode")
    return [*cases.values(), *([each] for each in results if each.section != "kernel")]


def remarks(row: Row) -> str:
    error = next((each.error for each in row if each.error), "")
    return "; ".join(filter(None, (row[0].notes, error and f"FAILED: {error}")))


class Summary(NamedTuple):
    """Geometric means that weigh the kinds of case equally, and the worst cases."""

    suite: str
    kind: str  # empty for the whole suite
    triton: float
    worst_triton: float
    default: float
    worst_default: float
    floor_share: float

    def cells(self) -> list[str]:
        return [*map(_ratio, self[2:6]), "" if math.isnan(self.floor_share) else _share(self.floor_share)]


SUMMARY_HEADINGS = ("triton", "worst", "default", "worst", "floor")


def summaries(results: Sequence[Result]) -> Iterator[Summary]:
    """Of each suite, and then of each of its kinds."""
    timed = [each for each in results if each.section == "kernel" and each.speedup and not each.error]
    for (suite, mode), of_suite in grouped(timed, "suite", "mode").items():
        kinds = {name: rows(each) for (name,), each in grouped(of_suite, "name").items()}
        for name, groups in {"": list(kinds.values()), **{name: [each] for name, each in kinds.items()}}.items():
            figures = []
            for field, which in (("speedup", 0), ("speedup", -1), ("floor_share", 0)):
                values = [[value for row in group if (value := getattr(row[which], field))] for group in groups]
                values = [each for each in values if each]
                figures += [geometric_mean(map(geometric_mean, values)), min(map(min, values), default=math.nan)]
            yield Summary(suite if mode == "kernel" else f"{suite} [{mode}]", name, *figures[:5])


def losses(results: Sequence[Result]) -> Iterator[str]:
    """Of the suite `random` under the default policy. Differences of up to 2 µs are within the noise of a launch."""
    drawn = [each for each in results if (each.suite, each.variant) == ("random", "default") and each.speedup]
    if not drawn:
        return
    slower = [each for each in drawn if (each.seconds or 0) - (each.stock_seconds or 0) > 2e-6]
    ratios = sorted((each.speedup or 1, each.title) for each in slower)
    lost = [(ratio, title) for ratio, title in ratios if ratio < 0.9]
    mean = geometric_mean(each.speedup or 1 for each in drawn)
    yield f"\n{len(drawn)} random calls: {mean:.2f}x stock in the geometric mean"
    worst = f"the worst is {ratios[0][0]:.2f}x" if ratios else "none loses that much"
    yield f"counting losses of more than 2 µs, {len(lost)} ({len(lost) / len(drawn):.1%}) are under 0.9x, and {worst}"
    yield from (f"  {ratio:.2f}x {title}" for ratio, title in lost)


class Table:
    """Prints results one by one, under a heading whenever the section changes."""

    def __init__(self, metrics: Sequence[str] = DEFAULT_METRICS, write: Callable[[str], None] | None = None) -> None:
        self._metrics = metrics
        self._write = write or (lambda line: print(line, flush=True))
        self._section = ""
        self._unpaired: dict[tuple[str, ...], Result] = {}

    def show(self, result: Result) -> None:
        if result.section == "kernel" and result.variant == "triton":
            self._unpaired[result.key[:-1]] = result
            return
        row = [self._unpaired.pop(result.key[:-1], result), result]
        shown = columns(result.section, self._metrics)
        if result.section != self._section:
            self._write("\n" * bool(self._section) + " ".join(each.padded(each.heading) for each in shown).rstrip())
            self._section = result.section
        self._write(f"{' '.join(each.padded(each.text(row)) for each in shown)}  {remarks(row)}".rstrip())

    def summarise(self, run: Run) -> None:
        listed = [each for each in summaries(run.results) if not each.kind or each.suite not in ("other", "mid")]
        if listed:
            self._write(f"\n{'geometric means':<60}" + "".join(each.rjust(8) for each in SUMMARY_HEADINGS))
        for summary in listed:
            name = f"  {summary.kind}" if summary.kind else summary.suite
            self._write(f"{name:<60}" + "".join(each.rjust(8) for each in summary.cells()))
        for line in losses(run.results):
            self._write(line)
        replayed = [each for each in run.results if each.suite == "replay" and each.speedup and not each.error]
        for (variant,), calls in grouped(replayed, "variant").items():
            mean = geometric_mean(each.speedup or 1 for each in calls)
            self._write(f"\nhost time, {variant}: {mean:.2f} times as fast as stock in the geometric mean")
        if failed := [row for row in rows(run.results) if any(each.error for each in row)]:
            self._write(f"\n{len(failed)} FAILED: {'; '.join(row[0].title for row in failed[:10])}")
        if not run.complete:
            self._write("\nThe run did not finish.")

    def show_all(self, run: Run) -> None:
        for name, value in run.environment.items():
            self._write(f"{name:<14} {value}")
        self._write("")
        for section in SECTIONS:
            for each in run.section(section):
                self.show(each)
        self.summarise(run)


def as_text(run: Run) -> str:
    lines: list[str] = []
    Table(list(METRICS), lines.append).show_all(run)
    return "\n".join(lines) + "\n"
