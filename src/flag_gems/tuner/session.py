"""One run of `flag-gems tune`: time stock and the present configs, and then search where most is to be gained."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flag_gems.benchmark.timing import geometric_mean
from flag_gems.runtime import spaces
from flag_gems.runtime.driver import LoadedKernel
from flag_gems.runtime.journal import Journal, Record
from flag_gems.runtime.overrides import get_overrides
from flag_gems.runtime.store import Store, Winner
from flag_gems.testing.progress import progress
from flag_gems.testing.workers import try_all
from flag_gems.tuner import measuring
from flag_gems.tuner.compiling import Machine, Planner, compile_all, digest, in_background, kernels_of
from flag_gems.tuner.measuring import NOISE
from flag_gems.tuner.subjects import Candidate, Subject, plain

_SECONDS_FOR_A_SUBJECT = 300
_BEST_HOPE = 0.7  # of its time: what a config is expected to leave, at the least
_SUITE_WEIGHTS = {"mid": 0.5, "other": 0.25}  # these hold the rarer shapes and ops


class OutOfTime(Exception):
    pass


def measurements_of(machine: Machine) -> Path:
    return machine.store_folder / "measurements"


class Session:
    def __init__(self, machine: Machine, seconds: float, workers: int, measurements: Path | None, again: bool) -> None:
        self.machine, self.workers = machine, workers
        self._deadline = time.monotonic() + seconds
        self.folder = machine.store_folder
        self.store = Store(self.folder)
        self.journal = Journal(measurements or measurements_of(machine))
        earlier = [each for each in self.journal.read() if each.get("machine") == self.folder.name and not again]
        self._known = {(each.get("kind"), each.get("digest")): each for each in earlier}
        self.failures = 0

    def recall(self, kind: str, key: str) -> Record | None:
        return self._known.get((kind, key))

    def keep(self, kind: str, key: str, label: str, found: Record) -> None:
        record = self._known[kind, key] = {
            "kind": kind,
            "digest": key,
            "machine": self.folder.name,
            "case": label,
        } | found
        self.journal.add([record])

    def fail(self, label: str, error: object) -> None:
        self.failures += 1
        print(f"FAILED {label}: {str(error)[-400:]}", flush=True)

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def in_turn(self, what: str, items: Sequence[Any], job: Callable[[Any], Any], done: Callable[..., None]) -> None:
        """Runs `job` on each item in one worker, which is replaced if it dies, and `done(item, outcome)` here."""
        with progress(len(items), what) as advance:

            def finish(index: int, outcome: Any) -> None:
                done(items[index], outcome)
                advance(items[index].label)
                if index + 1 < len(items):
                    self.check_time()

            if items:
                self.check_time()
            work = lambda index: job(items[index])  # noqa: E731
            try_all(work, len(items), _SECONDS_FOR_A_SUBJECT, workers=1, on_outcome=finish, in_order=True)

    def tune(self, subjects: Sequence[Subject], compile_only: bool) -> None:
        """Raises OutOfTime or KeyboardInterrupt with all that was finished kept."""
        get_overrides()  # built once, before the workers are forked
        subjects = self._plan(subjects)
        self._compile(kernels_of(plan for each in subjects if not self._baseline(each) for plan in each.plans))
        if compile_only:
            return self._compile(self._kernels(self._to_search(subjects)))
        try:
            self.in_turn(
                "timing", [each for each in subjects if not self._baseline(each)], measuring.baseline, self._timed
            )
            self._search(self._to_search(subjects))
        finally:
            self._conclude(subjects)

    def _plan(self, subjects: Sequence[Subject]) -> list[Subject]:
        planner = Planner(self.machine)
        for subject in subjects:
            try:
                subject.plan(planner)
            except ValueError:  # a search space is malformed
                raise
            except Exception as error:
                subject.plans.clear()
                self.fail(subject.label, f"{type(error).__name__}: {error}")
        return [each for each in subjects if any(plan.launches for plan in each.plans)]

    def _compile(self, kernels: Sequence[LoadedKernel]) -> None:
        with progress(len(kernels), "compiling") as advance:

            def note(index: int, error: Any) -> None:
                advance(kernels[index].variant.name)
                self.check_time()

            compile_all(kernels, self.machine, self.workers, note)

    def _baseline(self, subject: Subject) -> Record | None:
        return self.recall("baseline", subject.digest)

    def _searched(self, subject: Subject) -> Record | None:
        return self.recall("search", _search_digest(subject))

    def _timed(self, subject: Subject, found: Any) -> None:
        if isinstance(found, Exception):
            return self.fail(subject.label, found)
        if not found["right"]:
            self.fail(subject.label, "our result differs from stock's on these inputs, so it is not tuned")
        about = {"suite": subject.suite, "consulted": plain(subject.consulted), "preferred": subject.is_preferred}
        about |= {"single": subject.is_single, "classes": digest(list(subject.classes()))}
        self.keep("baseline", subject.digest, subject.label, about | found)

    def _to_search(self, subjects: Sequence[Subject]) -> list[Subject]:
        def hope(subject: Subject) -> float:
            if not (timed := self._baseline(subject)):
                return 0.0
            ours = min(timed["ours"])
            now = min([ours, *timed.get("stock", [])])
            saved = now - max(timed["floor"], _BEST_HOPE * ours)
            return (
                saved * subject.repeats if subject.suite is None else saved / now * _SUITE_WEIGHTS.get(subject.suite, 1)
            )

        open_ones = [each for each in subjects if each.candidates and not self._searched(each)]
        return sorted(
            [each for each in open_ones if (self._baseline(each) or {}).get("right", True)], key=hope, reverse=True
        )

    @staticmethod
    def _kernels(subjects: Sequence[Subject]) -> list[LoadedKernel]:
        return list(dict.fromkeys(kernel for each in subjects for one in each.candidates for kernel in one.kernels))

    def _search(self, subjects: list[Subject]) -> None:
        subjects = [each for each in subjects if self._baseline(each)]
        running = multiprocessing.get_context("fork").RawValue("i", -1)  # the candidate to blame for a crash
        crashed: set[tuple[Subject, str]] = set()
        again: list[Subject] = []

        def job(subject: Subject) -> Record:
            def admit(candidate: Candidate | None) -> str | None:
                running.value = -1
                if candidate is None:
                    return None
                if (subject, candidate.digest) in crashed:
                    return "crashed or hung"
                if not wait(candidate.kernels):
                    return "does not compile, or does not fit"
                running.value = subject.candidates.index(candidate)
                return None

            return measuring.search(subject, admit)

        def done(subject: Subject, found: Any) -> None:
            if not isinstance(found, Exception):
                about = {"baseline": subject.digest, "twins": subject.twins}
                self.keep("search", _search_digest(subject), subject.label, about | found)
                self.store.add(self._winners(subject))
                self._report(subject)
            elif running.value >= 0:
                crashed.add((subject, subject.candidates[running.value].digest))
                again.append(subject)
                running.value = -1
            else:
                self.fail(subject.label, found)

        with in_background(self._kernels(subjects), self.machine, max(self.workers - 1, 1)) as wait:
            while subjects:
                self.in_turn("tuning", subjects, job, done)
                subjects, again[:] = again[:], []

    def _speeds(self, subject: Subject) -> tuple[float, list[float]]:
        """The gain of its best config, and with that, stock's time over ours in each timing."""
        timed, searched = self._baseline(subject), self._searched(subject)
        assert timed is not None
        gain = searched["gain"] if searched else 1.0
        return gain, [gain * stock / ours for stock, ours in zip(timed.get("stock", []), timed["ours"])]

    def _stock_is_faster(self, subject: Subject) -> bool | None:
        """None where the shipped routing is as good as any."""
        ratios = self._speeds(subject)[1]
        if not subject.is_single or subject.is_preferred:
            return None
        if subject.is_routed:
            return False if min(ratios) > NOISE else None
        return True if max(ratios) < 1 / NOISE else None

    def _winners(self, subject: Subject) -> list[Winner]:
        best = (self._searched(subject) or {}).get("best", {})
        return [
            Winner(
                *where, {name: best[name] for name, _, _ in consulted if name in best}, self._stock_is_faster(subject)
            )
            for where, consulted in zip(subject.classes(), subject.consulted)
        ]

    def _report(self, subject: Subject) -> None:
        searched = self._searched(subject) or {"tried": [], "best": {}}
        gain, ratios = self._speeds(subject)
        verdict = {True: "stock is faster", False: "no longer left to stock", None: ""}[self._stock_is_faster(subject)]
        notes = [f"{gain:.2f}x with {_show(searched['best'])}"] * bool(searched["best"])
        notes += [f"{min(ratios):.2f}x stock"] if ratios and (notes or verdict) else []
        notes += [verdict] * bool(verdict)
        for each in searched["tried"]:
            if spaces.flag("TRITON_PRINT_AUTOTUNING") or each.get("rejected") in ("wrong result", "crashed or hung"):
                how = f"rejected: {each['rejected']}" if "rejected" in each else f"{measuring.gain_of(each):.2f}x"
                notes.append(f"{_show({each['name']: each['use']})} {how}")
        if notes:
            print(subject.label, *notes, sep="\n    ", flush=True)

    def _conclude(self, subjects: Sequence[Subject]) -> None:
        timed = [each for each in subjects if (self._baseline(each) or {}).get("right")]
        finished = [each for each in timed if self._searched(each) or not each.candidates]
        for subject in timed:
            if subject in finished or self._stock_is_faster(subject):
                self.store.add(self._winners(subject))
            if not self._searched(subject):
                self._report(subject)
        gains = [gain for each in finished if (gain := self._speeds(each)[0]) > 1]
        routed = [self._stock_is_faster(each) for each in timed]
        mean = f" ({geometric_mean(gains):.2f}x in the mean)" if gains else ""
        print(
            f"tuned {len(finished)} of {len(subjects)} cases: {len(gains)} have a faster config{mean}, "
            f"{routed.count(True)} now go to stock and {routed.count(False)} no longer do"
        )
        assert self.store.journal is not None
        if self.store.journal.failed:
            self.failures += 1
        else:
            print(f"later runs read the results from {self.folder}")


def _search_digest(subject: Subject) -> str:
    return digest([subject.digest, *(each.digest for each in subject.candidates)])


def _show(configs: dict[str, Any]) -> str:
    return ", ".join(f"{name} {' '.join(f'{k}={v}' for k, v in use.items())}" for name, use in configs.items())
