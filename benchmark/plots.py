"""Figures of a run. Needs matplotlib."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from flag_gems.benchmark.results import Result, Run, grouped
from flag_gems.benchmark.workloads import WORKLOADS

_WIDTH = 9.0  # inches
_BLUE, _LIGHT_BLUE, _ORANGE, _GREY, _INK = "#0b5cad", "#6db1f2", "#e08a1e", "#8c959f", "#1f2328"
_VARIANTS = {
    "kernels": ("enable() + apply_kernels()", _BLUE),
    "enable": ("enable()", _LIGHT_BLUE),
    "triton": ('enable(policy="triton")', "#c2dffb"),
    "liger": ("Liger-Kernel", _ORANGE),
    "compile": ("torch.compile", _GREY),
}
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": _INK,
    "text.parse_math": False,  # names may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "svg.hashsalt": "flag_gems",  # the same results give the same file
}
_styled = matplotlib.rc_context(_STYLE)


@_styled
def encode(figure: Figure, form: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=160, facecolor="white", metadata={"Date": None} if form == "svg" else {})
    return content.getvalue()


def _figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH, height), layout="constrained")


def _timed(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if each.speedup and not each.error]


def model_results(run: Run) -> list[Result]:
    return [each for each in _timed(run.section("model")) if each.variant in _VARIANTS]


@_styled
def headline(run: Run, without: Sequence[str] = ("triton",)) -> Figure:
    """Each workload's speed-ups over stock, beside Liger's and torch.compile's."""
    shown = [each for each in model_results(run) if each.variant not in without]
    if not shown:
        raise ValueError("the plot shows whole models, and these results have none. Run `flag-gems bench models`")
    order = {name: place for place, name in enumerate(WORKLOADS)}
    workloads = grouped(sorted(shown, key=lambda each: order.get(each.name, len(order))), "name")
    figure = _figure(1.35 + 0.2 * len(shown) + 0.16 * len(workloads))
    axes = figure.subplots()
    top, middles, bars = 0.0, [], {}
    for results in workloads.values():
        for row, each in enumerate(sorted(results, key=lambda each: list(_VARIANTS).index(each.variant))):
            bars[each.variant] = axes.barh(top + row, each.speedup, 0.9, color=_VARIANTS[each.variant][1])
            label = axes.bar_label(bars[each.variant], [f"{each.speedup:.2f}×"], padding=3, fontsize=9)[0]
            label.set_bbox(dict(facecolor="white", linewidth=0, pad=0.4))
        middles.append(top + (len(results) - 1) / 2)
        top += len(results) + 0.8
    axes.set_yticks(middles, [WORKLOADS[name].title if name in WORKLOADS else name for (name,) in workloads])
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(top - 1, -0.8)
    axes.set_xlim(0, 1.1 * max(1, *(each.speedup or 0 for each in shown)))
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
    found = run.environment
    axes.set_xlabel(
        f"Speed-up over eager PyTorch {found.get('torch', '').partition('+')[0]}, {found.get('device', '')}"
    )
    names = [each for each in _VARIANTS if each in bars]
    labels = [_VARIANTS[each][0] for each in names]
    figure.legend([bars[each][0] for each in names], labels, loc="outside upper center", ncols=len(names))
    return figure


def _ratio_scale(axis: Any, values: Sequence[float]) -> None:
    """Labels a logarithmic axis of speed-ups, which may span a tenth or a hundredfold."""
    span = max(1, *values) / min(1, *values)
    if span > 4:
        axis.set_major_locator(LogLocator(2 if span < 500 else 10, numticks=12))
    else:
        axis.set_major_locator(AutoLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axis.set_minor_formatter(NullFormatter())
    axis.set_tick_params(which="minor", length=0)


@_styled
def speedups(results: Sequence[Result], by: str) -> Figure | None:
    """Kernel cases, with a row for each value of the field `by`: speed-ups, and shares of the floor."""
    groups = grouped(_timed(results), by)
    if not groups:
        return None
    figure = _figure(1.2 + 0.27 * len(groups))
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    policies = (("triton", -0.16, _ORANGE, "triton policy"), ("default", 0.16, _BLUE, "default policy"))
    for variant, shift, colour, label in policies:
        points = [(row, each) for row, of in enumerate(groups.values()) for each in of if each.variant == variant]
        heights = [row + shift for row, _ in points]
        style = dict(s=16, color=colour, alpha=0.65, linewidths=0)
        left.scatter([each.speedup for _, each in points], heights, label=label, **style)
        right.scatter([each.floor_share or math.nan for _, each in points], heights, **style)
    left.set(xscale="log", xlabel="Speed-up over stock", ylim=(len(groups) - 0.4, -0.6))
    _ratio_scale(left.xaxis, [each.speedup or 1 for of in groups.values() for each in of])
    left.set_yticks(range(len(groups)), [name[:60] for (name,) in groups])
    right.set(xlabel="Share of the floor", xlim=(0, None))
    right.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (left, right):
        axes.axvline(1, color=_INK, linewidth=0.8, linestyle="--")
        axes.grid()
        axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper right", ncols=2, markerscale=1.6)
    return figure


@_styled
def host_times(results: Sequence[Result]) -> Figure | None:
    shown = _timed([each for each in results if each.suite != "first-step"])
    if not shown:
        return None
    figure = _figure(1.0 + 0.42 * len(shown))
    axes = figure.subplots()
    for shift, field, colour, label in ((-0.2, "stock_seconds", _GREY, "stock"), (0.2, "seconds", _BLUE, "flag_gems")):
        microseconds = [getattr(each, field) * 1e6 for each in shown]
        bars = axes.barh([row + shift for row in range(len(shown))], microseconds, 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    several = len(grouped(shown, "variant")) > 1
    axes.set_yticks(range(len(shown)), [each.name + f" ({each.variant})" * several for each in shown])
    axes.set(xlabel="Microseconds for a call on tiny tensors", ylim=(len(shown) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@_styled
def courses(result: Result) -> Figure | None:
    """A soak's series, with stock's in the same panel as ours."""
    names = [name for name, values in result.series.items() if values and not name.startswith("stock's ")]
    if not names:
        return None
    figure = _figure(2.5)
    figure.suptitle(f"{result.name}, {result.variant}", x=0.01, ha="left", fontsize=11)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
        lines = ((f"stock's {name}", "stock", _ORANGE, 2.6), (name, "flag_gems", _BLUE, 1.1))
        for key, label, colour, width in lines:
            if values := result.series.get(key):
                fractions = [i / max(len(values) - 1, 1) for i in range(len(values))]
                axes.plot(fractions, values, color=colour, linewidth=width, label=label)
        axes.set(xlabel="of the run", ylabel=name)
        axes.set_ylim(0, 1.15 * max(axes.get_ylim()[1], 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
        if len(axes.lines) > 1:
            axes.legend()
    return figure
