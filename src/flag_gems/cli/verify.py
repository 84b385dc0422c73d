"""Find the ops that disagree with PyTorch here: in the conformance suite, or after `--` in a script's own calls."""

from __future__ import annotations

import argparse
import atexit
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flag_gems
from flag_gems.cli.options import add_selection_arguments, comma_separated
from flag_gems.cli.run import Switch, check_script

if TYPE_CHECKING:
    from flag_gems.verification.report import Finding
    from flag_gems.verification.workload import Checker

_ONLY_FOR_THE_SUITE = ("names", "quick", "dtypes", "jobs", "timeout")
_ONLY_FOR_A_SCRIPT = ("include", "exclude", "policy", "times")
_SECONDS_FOR_A_CALL = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [names ...]\n       %(prog)s [options] -- script.py [args ...]"
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("flag_gems_exclude.yaml"),
        metavar="FILE",
        help="the exclusion file to write or add to; default: %(default)s",
    )
    suite = parser.add_argument_group("the suite")
    suite.add_argument("names", nargs="*", help="ops or families; default: all")
    suite.add_argument("--quick", action="store_true", default=None, help="fewer samples and dtypes")
    suite.add_argument("--dtypes", help="only these, such as bfloat16,float32")
    suite.add_argument("-j", "--jobs", type=int, metavar="N", help="processes; default: one a core, at most 16")
    suite.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for one call and its compiling; default: {_SECONDS_FOR_A_CALL}",
    )
    script = parser.add_argument_group("a script")
    add_selection_arguments(script)
    script.add_argument("--times", type=int, metavar="N", help="check each distinct call N times; default: 1")
    parse = parser.parse_known_args

    def parse_up_to_the_script(args: Sequence[str], namespace: Any = None) -> Any:
        """argparse would drop the `--`, and take the script for a name."""
        end = args.index("--") if "--" in args else None
        namespace, unknown = parse(args[:end], namespace)
        namespace.command = None if end is None else args[end + 1 :]
        return namespace, unknown

    parser.parse_known_args = parse_up_to_the_script  # type: ignore[method-assign,assignment]


def run(arguments: argparse.Namespace) -> int:
    from flag_gems.verification import exclusions

    has_script = arguments.command is not None
    for name in _ONLY_FOR_THE_SUITE if has_script else _ONLY_FOR_A_SCRIPT:
        if getattr(arguments, name) not in (None, []):
            option = f"an op's name ({arguments.names[0]})" if name == "names" else f"--{name}"
            raise ValueError(f"{option} is for {'the suite, not for a script' if has_script else 'a script after --'}")
    for name in ("jobs", "timeout", "times"):
        if (value := getattr(arguments, name)) is not None and not value > 0:
            raise ValueError(f"--{name} must be positive")
    if flag_gems.vendor_name is None:
        raise ValueError("found no accelerator to verify. Set GEMS_VENDOR=interpreter to run the kernels on the CPU")
    output = arguments.output.expanduser().absolute()  # the script may change the directory
    exclusions.read(output)
    return (_verify_script if has_script else _verify_suite)(arguments, output)


def _how_to_use(output: Path) -> str:
    return f"Use it with flag_gems.enable(unused={str(output)!r}) or flag-gems run --exclude {shlex.quote(str(output))}"


@dataclass
class _Watch(Switch):
    """Checks the calls of this process, and of those that it starts through multiprocessing."""

    times: int = 1
    output: Path = Path()
    notes: Path = Path()  # a folder, in which each process leaves a file for each op that it found wrong

    def start(self) -> Checker:
        from flag_gems.verification.workload import Checker

        checker = Checker(self.times, None, 0.0, self._record)
        checker.start()
        return checker

    def _record(self, finding: Finding) -> None:
        """At once: a fault of the device may end the process, and torchrun ends it when another rank fails."""
        from flag_gems.verification import exclusions
        from flag_gems.verification.report import announce_finding

        announce_finding(finding)
        (self.notes / finding.op).touch()
        if exclusions.names_to_exclude([finding.op]):
            exclusions.add(self.output, {finding.op: finding.call})  # not the problem, which quotes the user's data

    def __setstate__(self, state: dict[str, Any]) -> None:
        from flag_gems.verification.report import announce

        super().__setstate__(state)
        report = self.start().report
        atexit.register(lambda: announce(str(report)) if report.checked or report.unchecked else None)


def _verify_script(arguments: argparse.Namespace, output: Path) -> int:
    from flag_gems.harness.workers import joining_leftovers
    from flag_gems.verification.exclusions import names_to_exclude
    from flag_gems.verification.report import announce

    if not arguments.command:
        raise ValueError("a script must follow --")
    if arguments.command[0] != "-m":
        check_script(arguments.command[0], "verify --")
    with tempfile.TemporaryDirectory(prefix="flag_gems_") as notes:
        selection = arguments.include, arguments.exclude, arguments.policy
        watch = _Watch(*selection, times=arguments.times or 1, output=output, notes=Path(notes))
        watch.turn_on()
        checker = watch.start()
        try:
            with joining_leftovers():
                status = watch.run(arguments.command)
        except KeyboardInterrupt:  # the way to end a long run
            status = 130
        finally:
            checker.stop()
        wrong = sorted(os.listdir(notes))
    announce(str(checker.report))
    if excluded := [op for op in wrong if names_to_exclude([op])]:
        announce(f"{output} now excludes {', '.join(excluded)}. {_how_to_use(output)}")
    return status or int(bool(wrong))


def _verify_suite(arguments: argparse.Namespace, output: Path) -> int:
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.testing.opinfo import missing_packages
    from flag_gems.verification import exclusions, installed

    ops, quick = installed.choose_ops(comma_separated(",".join(arguments.names))), bool(arguments.quick)
    dtypes = [name.removeprefix("torch.") for name in comma_separated(arguments.dtypes or "")]
    jobs = installed.plan_jobs(ops, dtypes, quick)
    names = list(dict.fromkeys(job.op.name for job in jobs))
    if missing := missing_packages():
        print(f"flag-gems: PyTorch's samples are left out. They need: pip install {' '.join(missing)}", file=sys.stderr)
    print(f"Verifying {len(names)} ops on {flag_gems.device} ({flag_gems.vendor_name})", flush=True)

    def on_failure(text: str, wrong: dict[str, str]) -> None:
        print(text, flush=True)
        exclusions.add(output, wrong)  # at once: the run is long, and may be interrupted

    results = installed.run_jobs(jobs, quick, arguments.jobs, arguments.timeout or _SECONDS_FOR_A_CALL, on_failure)
    exclusions.add(output, results.wrong)
    passed = [name for name in names if name in results.ran and name not in {*results.wrong, *results.unchecked}]
    idle = [name for name in names if name not in {*results.ran, *results.wrong, *results.unchecked}]
    listed = set(exclusions.read(output))
    print(f"{len(passed)} of {len(names)} ops agree with stock; {results.calls} calls ran in Triton and agreed")
    for title, which in {
        "Failed": sorted(results.wrong),
        "Failed, and fused, so that only not calling them avoids them": [
            name for name in sorted(results.wrong) if not exclusions.names_to_exclude([name])
        ],
        "Not fully checked": sorted(results.unchecked),
        "Left every call to stock": idle,
        "Agree, but were excluded earlier and stay so": [
            name for name in passed if listed.intersection(exclusions.names_to_exclude([name]))
        ],
    }.items():
        if which:
            print(f"{title}: {', '.join(which)}")
    print(f"{output} excludes {len(listed)} names. {_how_to_use(output)}" if listed else f"{output} excludes nothing")
    unimported = get_backend_state().import_errors
    for module, error in unimported.items():
        print(f"NOT CHECKED {module}, which failed to import: {error}")
    return int(bool(results.wrong or results.unchecked or unimported))
