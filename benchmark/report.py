"""A run as one HTML page that needs no other file, no script and no network."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from matplotlib.figure import Figure

from flag_gems.benchmark import plots, table
from flag_gems.benchmark.results import Result, Run, grouped
from flag_gems.benchmark.timing import geometric_mean

_SLOWER = 0.97  # a speed-up below this is marked
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: white; max-width: 1240px; margin: auto;
  padding: 16px 20px 60px; }
h1 { margin-bottom: 0; } h2 { margin-top: 2em; border-bottom: 1px solid #d1d9e0; }
p { color: #59636e; max-width: 80ch; } a { color: #0b5cad; } nav a { margin-right: 1.2em; }
img { max-width: 100%; display: block; margin: 12px 0; }
.cards { display: flex; flex-wrap: wrap; gap: 12px; margin: 20px 0; }
.cards div { border: 1px solid #d1d9e0; border-radius: 6px; padding: 8px 16px; color: #59636e; font-size: 13px; }
.cards b { display: block; font-size: 24px; color: #1f2328; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-size: 13px; margin: 8px 0; }
th, td { padding: 3px 8px; border-bottom: 1px solid #e6e9ed; text-align: left; vertical-align: top; }
th { vertical-align: bottom; } tr:hover td { background: #f6f8fa; }
.figure { text-align: right; font-variant-numeric: tabular-nums; } td.figure { white-space: nowrap; }
td:first-child { min-width: 8em; }
.bad, .bad td { color: #b42318; } p.bad { font-weight: 600; }
summary { cursor: pointer; padding: 4px 0; }
"""
_KERNEL_METRICS = [each for each in table.METRICS if each not in ("device_base", "device", "gbps_base")]


def _image(figure: Figure | None, description: str) -> str:
    if figure is None:
        return ""
    content = base64.b64encode(plots.encode(figure, "svg")).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{content}">'


def _table(headings: Sequence[str], figures: Sequence[bool], rows: Iterable[tuple[Sequence[str], bool]]) -> str:
    """A row is its cells, and whether to mark it."""

    def line(tag: str, cells: Sequence[str], is_bad: bool = False) -> str:
        kinds = (' class="figure"' * each for each in figures)
        content = "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells))
        return ('<tr class="bad">' if is_bad else "<tr>") + f"{content}</tr>\n"

    head = line("th", headings) if headings else ""
    return f'<div class="scroll"><table>{head}{"".join(line("td", *each) for each in rows)}</table></div>'


def _is_bad(row: table.Row) -> bool:
    is_default = row[-1].variant in ("default", "enable", "kernels")
    return any(each.error for each in row) or (is_default and (row[-1].speedup or 1) < _SLOWER)


def _results_table(results: Sequence[Result]) -> str:
    rows = table.rows(results)
    columns = [
        column
        for column in table.columns(results[0].section, _KERNEL_METRICS)
        if column.field != "suite" and any(column.text(row) for row in rows)
    ]
    cells = (([*(column.text(row) for column in columns), table.remarks(row)], _is_bad(row)) for row in rows)
    return _table([*(each.heading for each in columns), ""], [*(bool(each.form) for each in columns), False], cells)


def _folded(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{content}</details>"


def _models(run: Run) -> Iterator[str]:
    if plots.model_results(run):
        yield _image(plots.headline(run, without=()), "Speed-ups of whole models over stock PyTorch")
    yield _results_table(run.section("model"))
    for result in run.section("model"):
        kernels = {name: each for name, each in result.series.items() if len(each) == 2}
        rows = [([f"{seconds * 1e3:.2f}", f"{count:.0f}", name], False) for name, (seconds, count) in kernels.items()]
        if rows:
            content = _table(("ms", "launches", "kernel"), (True, True, False), rows)
            yield _folded(f"{result.name}, {result.variant}: the longest kernels", content)


def _kernels(run: Run) -> Iterator[str]:
    results = run.section("kernel")
    yield (
        "<p>Each dot is a case. The <code>triton</code> policy runs our kernel whatever it costs; the default one "
        "leaves some calls to stock. In the suites named after Liger, its kernel takes stock's place. The floor is the "
        "time of a case's bytes or flops, whichever is longer, at the rates of a large copy and a large product.</p>"
    )
    yield _image(plots.speedups(results, "suite"), "Speed-ups and shares of the floor, by suite")
    means = [([each.suite, *each.cells()], False) for each in table.summaries(results) if not each.kind]
    yield _table(("geometric means", *table.SUMMARY_HEADINGS), (False, *[True] * 5), means)
    if run.section("ceiling"):
        yield _results_table(run.section("ceiling"))
    suites = grouped(results, "suite")
    for (suite,), of_suite in suites.items():
        rows = table.rows(of_suite)
        title = (
            f"{suite}: {len(rows)} case"
            + "s" * (len(rows) > 1)
            + (f", {bad} failed or slower" if (bad := sum(map(_is_bad, rows))) else "")
        )
        image = _image(plots.speedups(of_suite, "name"), f"Speed-ups in the suite {suite}")
        yield _folded(title, image + _results_table(of_suite), is_open=len(suites) == 1)


def _host(run: Run) -> Iterator[str]:
    yield _image(plots.host_times(run.section("host")), "Host time for a call, in stock and in flag_gems")
    yield _results_table(run.section("host"))


def _soak(run: Run) -> Iterator[str]:
    yield _results_table(run.section("soak"))
    for each in run.section("soak"):
        yield _image(plots.courses(each), f"{', '.join(each.series)} during {each.name}")


def _cards(run: Run) -> Iterator[tuple[str, str]]:
    models = [each for each in plots.model_results(run) if each.variant == "enable"]
    cases = [each for each in run.section("kernel") if each.variant == "default" and "liger" not in each.suite]
    calls = [each for each in run.section("host") if each.suite == "replay"]
    for results, what in ((models, "workloads under enable()"), (cases, "kernel cases"), (calls, "tiny calls")):
        if ratios := [each.speedup for each in results if each.speedup and not each.error]:
            yield f"{geometric_mean(ratios):.2f}×", f"mean of {len(ratios)} {what}; worst {min(ratios):.2f}×"
    rows = table.rows(run.results)
    yield str(sum(any(each.error for each in row) for row in rows)), "failed"


def as_html(run: Run) -> str:
    device = escape(run.environment.get("device", "an unknown device"))
    parts = dict(model=("Whole models", _models), kernel=("Kernels", _kernels), host=("Host time", _host))
    parts = {name: part for name, part in (parts | dict(soak=("Soak", _soak))).items() if run.section(name)}
    sections = {name: (title, "\n".join(content(run))) for name, (title, content) in parts.items()}
    environment = _table((), (False, False), ((each, False) for each in run.environment.items()))
    sections["environment"] = "Hardware and versions", environment
    failures = [row for row in table.rows(run.results) if any(each.error for each in row)]
    if failures:
        lines = (([row[0].suite, row[0].title, row[0].variant, table.remarks(row)], True) for row in failures)
        sections = {"failures": ("Failures", _table((), [False] * 4, lines)), **sections}
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>flag_gems on {device}</title><style>{_STYLE}</style>",
            f"<h1>flag_gems on {device}</h1>",
            "<p>A speed-up is stock PyTorch's time over ours, so above 1 is faster. Means are geometric.</p>",
            "" if run.complete else '<p class="bad">The run did not finish. These are its results up to then.</p>',
            "<nav>" + " ".join(f'<a href="#{name}">{title}</a>' for name, (title, _) in sections.items()) + "</nav>",
            '<div class="cards">' + "".join(f"<div><b>{a}</b>{b}</div>" for a, b in _cards(run)) + "</div>",
            *(f'<h2 id="{name}">{title}</h2>\n{content}' for name, (title, content) in sections.items()),
            "</html>\n",
        ]
    )
