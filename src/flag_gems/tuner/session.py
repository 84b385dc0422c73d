"""One run of `flag-gems tune`: time stock and the present configs, and then search where most is to be gained."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flag_gems.benchmark.timing import geometric_mean
from flag_gems.harness.progress import progress
from flag_gems.harness.workers import begin_step, try_all
from flag_gems.runtime.configs.journal import Journal, Record
from flag_gems.runtime.configs.store import Store
from flag_gems.runtime.devices.driver import LoadedKernel
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.tuner import measuring
from flag_gems.tuner.compiling import Planner, compile_all, digest, in_background, kernels_of
from flag_gems.tuner.subjects import Candidate, Subject, plain
from flag_gems.tuner.verdict import CRASHED, Verdict

_SECONDS_FOR_A_SUBJECT = 300
_TIMINGS = ("ours", "stock", "floor", "right")
_SECONDS_FOR_A_RUN = 15  # of one config, after which it has hung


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

            def work(index: int) -> Any:
                begin_step(None, _SECONDS_FOR_A_SUBJECT)
                return job(items[index])

            def finish(index: int, outcome: Any) -> None:
                done(items[index], outcome)
                advance(items[index].label)
                if index + 1 < len(items):
                    self.check_time()

            if items:
                self.check_time()
            try_all(work, len(items), _SECONDS_FOR_A_RUN, workers=1, on_outcome=finish, in_order=True)

    def tune(self, subjects: Sequence[Subject], compile_only: bool) -> None:
        """Raises OutOfTime or KeyboardInterrupt with all that was finished kept."""
        get_overrides()  # built once, before the workers are forked
        subjects = self._plan(subjects)
        untimed = [each for each in subjects if not self.recall("baseline", each.digest)]
        for verdict in self._verdicts(subjects):  # the same kernels, but a planner may now offer rules other features
            if verdict.timed["consulted"] != plain(verdict.subject.consulted):
                self._timed(verdict.subject, {key: verdict.timed[key] for key in _TIMINGS if key in verdict.timed})
        self._compile(kernels_of(plan for each in untimed for plan in each.plans))
        if compile_only:
            return self._compile(_kernels_to_try(self._to_search(subjects) + untimed))
        try:
            self.in_turn("timing", untimed, measuring.baseline, self._timed)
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

    def _verdicts(self, subjects: Sequence[Subject]) -> list[Verdict]:
        """On those that have been timed, and give stock's result."""
        timings = [(each, self.recall("baseline", each.digest)) for each in subjects]
        return [
            Verdict(each, timed, self.recall("search", _search_digest(each)) or {})
            for each, timed in timings
            if timed and timed["right"]
        ]

    def _timed(self, subject: Subject, found: Any) -> None:
        if isinstance(found, Exception):
            return self.fail(subject.label, found)
        if not found["right"]:
            self.fail(subject.label, "our result differs from stock's on these inputs, so it is not tuned")
        about = {"suite": subject.suite, "consulted": plain(subject.consulted), "preferred": subject.is_preferred}
        about |= {"single": subject.is_single, "classes": digest(list(subject.classes()))}
        self.keep("baseline", subject.digest, subject.label, about | found)

    def _to_search(self, subjects: Sequence[Subject]) -> list[Subject]:
        ranked = sorted(self._verdicts(subjects), key=lambda each: -each.possible_saving)
        return [each.subject for each in ranked if not each.is_final]

    def _search(self, subjects: list[Subject]) -> None:
        crashed: set[tuple[Subject, str]] = set()
        again: list[Subject] = []

        def job(subject: Subject) -> Record:
            def admit(candidate: Candidate | None) -> str | None:
                begin_step(None, _SECONDS_FOR_A_SUBJECT)
                if candidate is None:
                    return None
                if (subject, candidate.digest) in crashed:
                    return CRASHED
                if not wait(candidate.kernels):
                    return "does not compile, or does not fit"
                begin_step(candidate.digest, 100 * max(self._verdicts([subject])[0].timed["ours"]))
                return None

            return measuring.search(subject, admit)

        def done(subject: Subject, found: Any) -> None:
            if not isinstance(found, Exception):
                about = {"baseline": subject.digest, "twins": subject.twins}
                self.keep("search", _search_digest(subject), subject.label, about | found)
                (verdict,) = self._verdicts([subject])
                self.store.add(verdict.winners())
                verdict.report()
            elif culprit := getattr(found, "step", None):
                crashed.add((subject, culprit))
                again.append(subject)
            else:
                self.fail(subject.label, found)

        with in_background(_kernels_to_try(subjects), self.machine, max(self.workers - 1, 1)) as wait:
            while subjects:
                self.in_turn("tuning", subjects, job, done)
                subjects, again[:] = again[:], []

    def _conclude(self, subjects: Sequence[Subject]) -> None:
        verdicts = [each for each in self._verdicts(subjects) if each.is_final or each.stock_is_faster is not None]
        for verdict in verdicts:
            self.store.add(verdict.winners())
            if not verdict.searched:
                verdict.report()
        gains = [each.gain for each in verdicts if each.gain > 1]
        routed = [each.stock_is_faster for each in verdicts]
        mean = f" ({geometric_mean(gains):.2f}x in the mean)" if gains else ""
        print(
            f"tuned {sum(each.is_final for each in verdicts)} of {len(subjects)} cases: {len(gains)} have a faster "
            f"config{mean}, {routed.count(True)} now go to stock and {routed.count(False)} no longer do"
        )
        self.failures += self.journal.failed
        if self.store.journal and self.store.journal.failed:
            self.failures += 1
        else:
            print(f"later runs read the results from {self.folder}")


def _kernels_to_try(subjects: Sequence[Subject]) -> list[LoadedKernel]:
    return list(dict.fromkeys(kernel for each in subjects for one in each.candidates for kernel in one.kernels))


def _search_digest(subject: Subject) -> str:
    return digest([subject.digest, *(each.digest for each in subject.candidates)])
