"""Time the kernels and whole models against stock PyTorch; compare two runs; draw a report."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import flag_gems
from flag_gems.cli.options import amount, comma_separated

if TYPE_CHECKING:
    from flag_gems.benchmark.outputs import Outputs
    from flag_gems.benchmark.table import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict = dict(action="extend", type=comma_separated, default=[], metavar="A,B")
    add = parser.add_argument_group("what to time").add_argument
    add("names", nargs="*", help="suites, workloads, or the start of a case's name; default: memory gemm host")
    add("--list", "--query", action="store_true", help="list the names, and time nothing")
    add("--collect-marks", metavar="FILE", help="write the names as YAML, and time nothing")
    add("--level", choices=("comprehensive", "core"), default="comprehensive", help="core: one shape of each kind")
    add("--dtypes", **several, help="such as float16,float32; default: bfloat16")
    add("--seed", type=int, default=0, help="which calls the suite `random` draws; default: 0")
    add("--shape-file", "--shape_file", metavar="FILE", help="time ops at the shapes in this YAML file")
    add("--against", **several, help="for workloads: any of enable,triton,kernels,liger,compile")

    add = parser.add_argument_group("how to time it").add_argument
    add(
        "--mode",
        "--fg_mode",
        choices=("kernel", "operator", "wrapper", "cudagraph"),
        default="kernel",
        help="the device's time (default), the wall clock's, the host's, or a CUDA graph's",
    )
    add("--warmup", type=amount, default=0, metavar="MS", help="run each contender for this long first")
    add("--iter", type=amount, default=0, metavar="MS", help="measure each contender for at least this long")
    add("--parallel", type=int, default=1, metavar="N", help="spread the cases over N devices")
    add("--profile", action="store_true", help="for workloads: record the device's time, kernel by kernel")

    add = parser.add_argument_group("results").add_argument
    add("--metrics", **several, help="the columns to print, such as latency,speedup,gbps,tflops,utilization")
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="repeatable: .json, .csv or .log for the results, .html for a report, .svg or .png for the models' plot",
    )
    add("--record", choices=("none", "log", "json", "csv"), default="none", help="--output benchmark_result.<this>")
    add("--load", nargs="+", metavar="FILE", help="take the results from these files instead of timing anything")
    add("--compare", nargs=2, metavar=("OLD", "NEW"), help="exit with 1 if NEW has a regression")
    add("--threshold", type=amount, default=5, metavar="PERCENT", help="the loss that --compare allows; default: 5")


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.benchmark import comparison, results, table
    from flag_gems.benchmark.outputs import Outputs

    lists = "collect_marks" if arguments.collect_marks else "list"
    tasks = [f"--{name.replace('_', '-')}" for name in (lists, "load", "compare") if getattr(arguments, name)]
    if len(tasks) > 1 or (arguments.names and (arguments.load or arguments.compare)):
        raise ValueError(f"{tasks[0]} cannot be combined with {tasks[1] if tasks[1:] else 'names to time'}")
    if arguments.list or arguments.collect_marks:
        return _list(arguments.collect_marks)
    if arguments.compare:
        if arguments.output:
            raise ValueError("--compare writes no file. Redirect what it prints")
        old, new = map(results.load, arguments.compare)
        return 0 if comparison.print_comparison(old, new, arguments.threshold / 100) else 1
    if unknown := [each for each in arguments.metrics if each not in table.METRICS]:
        raise ValueError(f"--metrics: unknown {unknown[0]!r}. Choose from: {', '.join(table.METRICS)}")
    printer = table.Table(arguments.metrics or table.DEFAULT_METRICS)
    outputs = Outputs(arguments.output or [f"benchmark_result.{arguments.record}"] * (arguments.record != "none"))
    if not arguments.load:
        return _time(arguments, printer, outputs)
    loaded = results.merge([results.load(each) for each in arguments.load])
    outputs.finish(loaded)
    if not outputs.files:
        printer.show_all(loaded)
    return 0


def _list(file: str | None) -> int:
    import yaml

    from flag_gems.benchmark.selection import catalogue
    from flag_gems.runtime.storage.files import write_whole
    from flag_gems.runtime.storage.yaml_files import FORMAT_VERSION

    if file:
        content = yaml.safe_dump({"version": FORMAT_VERSION, **catalogue()}, sort_keys=False)
        write_whole(Path(file).expanduser(), content)
    else:
        print("\n".join(f"{group}: {'; '.join(names)}" for group, names in catalogue().items()))
    return 0


def _dtype(name: str) -> torch.dtype:
    found = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(found, torch.dtype) or found.is_complex:
        raise ValueError(f"--dtypes: {name!r} is no real dtype of PyTorch's, such as float16, float32 or int32")
    return found


def _device_count() -> int:
    return flag_gems.runtime.device.device_count if flag_gems.device != "cpu" else 0


def _time(arguments: argparse.Namespace, printer: Table, outputs: Outputs) -> int:
    from flag_gems.benchmark import case, kernels, models, selection, timing
    from flag_gems.benchmark.session import Session

    effort = timing.Effort(arguments.warmup / 1e3, arguments.iter / 1e3)
    dtypes = list(dict.fromkeys(map(_dtype, arguments.dtypes))) or [case.DEFAULT_DTYPE]
    for_models = models.Options(arguments.against, effort, arguments.profile)
    selected = selection.select(
        arguments.names, arguments.level, dtypes, arguments.shape_file, for_models, arguments.seed
    )
    if not _device_count():
        print("flag-gems: bench needs a GPU, and none is in use. The interpreter's times mean nothing", file=sys.stderr)
        return 1
    if outputs.need_models and not selected.workloads:
        raise ValueError("--output: the plot shows whole models. Name some, such as `models`")
    if not 1 <= arguments.parallel <= _device_count():
        raise ValueError(f"--parallel: must be from 1 to the number of devices, which is {_device_count()}")
    if arguments.mode == "cudagraph" and not hasattr(timing.accelerator, "CUDAGraph"):
        raise ValueError(f"--mode cudagraph: the device {flag_gems.device} has no CUDA graphs")

    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")  # Liger then tunes once, and not in every process
    session = Session(printer, outputs, shlex.join(["flag-gems", *sys.argv[1:]]))
    try:
        selected.perform(session, kernels.Options(arguments.mode, effort, arguments.parallel))
        session.run.complete = True
    except KeyboardInterrupt:
        pass
    printer.summarise(session.run)
    if session.run.results:
        outputs.finish(session.run)
    return 130 if not session.run.complete else 1 if any(each.error for each in session.run.results) else 0
