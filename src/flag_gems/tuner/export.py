"""Turns measurements into an architecture's rules. Needs no device.

A rule is added or changed only for a gain above noise, confirmed by a second timing, and only if no measured shape in
its class loses by it. Each rule costs planning time and may cost a compilation, so there are few.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flag_gems.benchmark.timing import geometric_mean
from flag_gems.runtime.configs.journal import Journal, Record
from flag_gems.tuner import classes
from flag_gems.tuner.measuring import NOISE, gain_of, is_slower
from flag_gems.tuner.rule_files import RuleFile, WrittenRule
from flag_gems.tuner.wins import update_wins

MOST_RULES = 8  # for one name; the command adds none beyond that

_WORTH_A_RULE = 1.12  # the product of its cases' gains
_LEAST_SAVING = 0.4e-6  # seconds, on its best case
_NO_LOSS = 0.985
_SATURATED = 25e-6  # seconds: a kernel that takes this long fills the device
_ENOUGH_CASES = 3  # to change the config of a whole class
_CLEAR_WINS = ((3, 1.05), (2, 1.2))  # so many cases, each so much faster than stock, take a class from it


@dataclass(eq=False)
class Timed:
    """One case."""

    record: Record
    gain: float = 1.0  # from the rules that this export adds

    @property
    def seconds(self) -> float:
        return min(self.record["ours"])

    @property
    def ratios(self) -> list[float]:
        """Stock's time over ours, in each timing."""
        return [self.gain * stock / ours for stock, ours in zip(self.record.get("stock", []), self.record["ours"])]


@dataclass(eq=False)
class Point:
    """One time that a case asked for a config."""

    case: Timed
    features: dict[str, Any]
    config: dict[str, Any]
    gains: dict[str, float] = field(default_factory=dict)  # by config, as JSON; empty if the case was not searched

    def gain(self, use: str) -> float:
        return self.gains.get(use, 0.0)


def export(measurements: Path, folder: Path) -> None:
    points = _read(measurements)
    heuristics, routing = RuleFile(folder, "heuristics.yaml"), RuleFile(folder, "routing.yaml")
    stale = {each.case for name in points for each in points[name] if _predates_its_rule(heuristics, name, each)}
    current = {name: [each for each in found if each.case not in stale] for name, found in points.items()}
    for name, found in current.items():
        _choose_configs(heuristics, name, [each for each in found if each.config])
    _drop_routes(routing, points)  # a case that has not been timed again still counts against leaving stock
    _add_routes(routing, current)
    for file in (heuristics, routing):
        _note_evidence(file, points, stale)
        file.save()
    update_wins(folder, {each.case for found in points.values() for each in found}, stale)
    cases = {each.case for found in current.values() for each in found}
    older = f"; {len(stale)} more were timed under other rules" * bool(stale)
    print(f"updated {heuristics.path} and {routing.path.name} from {len(cases)} cases{older}")


def _read(folder: Path) -> dict[str, list[Point]]:
    records = Journal(folder).read()
    baselines = [each for each in records if each.get("kind") == "baseline"]
    machines = sorted({each["machine"] for each in baselines})
    if len(machines) != 1:
        raise ValueError(f"{folder} has the measurements of {' and '.join(machines) or 'no GPU'}; one is needed")
    searches = {each["baseline"]: each for each in records if each.get("kind") == "search"}
    newest = {repr((each["suite"], each["case"], each["classes"])): each for each in baselines}
    points: dict[str, list[Point]] = {}
    for record in (each for each in newest.values() if each["right"]):
        case, searched = Timed(record), searches.get(record["digest"], {"tried": [], "twins": []})
        gains = [(each["name"], each["use"], gain_of(each)) for each in searched["tried"]]
        gains += [(name, use, 1.0 if twin is None else gains[twin][2]) for name, use, twin in searched["twins"]]
        asked = [each for consulted in record["consulted"] for each in consulted]
        for name, features, config in asked:
            # A config was tried on all of a case's calls at once. If they differ, no one class can claim the gain.
            most = 1.0 if any(each[0] == name and each[1] != features for each in asked) else math.inf
            own = {json.dumps(use): min(gain, most) for each, use, gain in gains if each == name}
            points.setdefault(name, []).append(Point(case, features, config, own))
    return points


def _predates_its_rule(heuristics: RuleFile, name: str, point: Point) -> bool:
    rule = heuristics.first_match(name, point.features) if point.config else None
    return rule is not None and any(point.config.get(key) != value for key, value in rule.use.items())


def _choose_configs(file: RuleFile, name: str, points: list[Point]) -> None:
    uses = list(dict.fromkeys(use for each in points for use in each.gains))
    while uses:
        proposals = []
        for base in dict.fromkeys(file.first_match(name, each.features) for each in points):
            peers = [each for each in points if file.first_match(name, each.features) is base]
            proposals += [(base, use, *found) for use in uses for found in _classes_for(use, peers, base)]
        may_add = len(file.rules(name)) < MOST_RULES
        proposals = [each for each in proposals if may_add or each[2] is None]
        if not proposals:
            return
        base, use, when, covered = max(proposals, key=lambda each: _worth(each[1], each[3]))
        gains = {each.case: each.gain(use) for each in covered}
        rule = WrittenRule(when, dict(base.use) if base else {}) if when is not None else base
        assert rule is not None
        if rule is not base:
            rules = file.rules(name)
            rules.insert(rules.index(base) if base else len(rules), rule)
        rule.use.update(json.loads(use))
        rule.why = rule.why or f"gains {geometric_mean(gains.values()):.2f}x"
        print(f"{name}: {use} gains {_span(list(gains.values()))} where {rule.when}")
        for case, gain in gains.items():
            case.gain *= gain
        points = [each for each in points if each not in covered]


def _worth(use: str, covered: Sequence[Point]) -> float:
    return math.prod({each.case: each.gain(use) for each in covered}.values())


def _classes_for(use: str, peers: list[Point], base: WrittenRule | None) -> Iterator[tuple[Any, list[Point]]]:
    """Classes in which `use` is worth a rule, with their points. None stands for all of `base`'s."""
    winners = sorted((each for each in peers if each.gain(use) >= NOISE), key=lambda each: -each.gain(use))

    def around(members: list[Point], reach: int = 1, may_open: bool = False) -> classes.When:
        features = [each.features for each in members]
        when = classes.hull(features)
        endless = []
        if may_open and any(each.case.seconds >= _SATURATED for each in members):
            # A default config follows the sizes, so a loss at any larger one is a warning, whatever the other sizes.
            tops = {name: test["max"] for name, test in when.items() if isinstance(test, dict) and "max" in test}
            kind = classes.kind_of(features[0])
            endless = [name for name, top in tops.items() if is_harmless({**kind, name: {"min": top + 1}})]
        when = classes.hull(features, reach, endless)
        return classes.within(when, base.when) if base else when

    def is_harmless(when: classes.When) -> bool:
        return all(each.gain(use) >= _NO_LOSS for each in _inside(when, peers))

    def is_worthwhile(covered: list[Point]) -> bool:
        saving = max(each.case.seconds * (1 - 1 / each.gain(use)) for each in covered)
        mean = geometric_mean(each.gain(use) for each in covered)
        return _worth(use, covered) >= _WORTH_A_RULE and mean >= NOISE and saving >= _LEAST_SAVING

    if base and not base.keep and winners and len({each.case for each in peers}) >= _ENOUGH_CASES:
        if is_harmless({}) and geometric_mean(each.gain(use) for each in peers) >= NOISE:
            yield None, peers
    for seed in winners[:4]:
        members = classes.grow(
            seed, _inside(classes.kind_of(seed.features), winners), lambda members: is_harmless(around(members))
        )
        widths = [around(members, 2, True), around(members, 1, True), around(members, 2), around(members)]
        when = next(filter(is_harmless, widths), None)
        if when is not None and seed in (covered := _inside(when, peers)) and is_worthwhile(covered):
            yield when, covered


def _inside(when: classes.When, points: Sequence[Point]) -> list[Point]:
    matches: Callable[..., bool] = WrittenRule(when).matches
    return [each for each in points if matches(each.features)]


def _cases_of(file: RuleFile, name: str, rule: WrittenRule, points: dict[str, list[Point]]) -> list[Timed]:
    found = [each.case for each in points.get(name, []) if file.first_match(name, each.features) is rule]
    return list(dict.fromkeys(found))


def _win_clearly(points: Sequence[Point]) -> bool:
    ratios = [min(case.ratios, default=0) for case in {each.case for each in points}]
    return any(len(ratios) >= count and min(ratios) >= least for count, least in _CLEAR_WINS)


def _has_kinds(points: Sequence[Point], needy: Sequence[classes.Features]) -> bool:
    """A win at another size says nothing for a dtype or a layout that was only seen to lose."""
    return all(_inside(classes.kind_of(each), points) for each in needy)


def _drop_routes(file: RuleFile, points: dict[str, list[Point]]) -> None:
    """Or narrow them, where all the cases at one end of a size win."""
    for name, section in file.sections.items():
        for rule in [each for each in section.rules if not each.keep]:
            inside = [each for each in _inside(rule.when, points.get(name, [])) if each.case.record["single"]]
            if _win_clearly(inside):
                section.rules.remove(rule)
                print(f"{name}: no longer left to stock where {rule.when}")
                continue
            needy = [each.features for each in inside if min(each.case.ratios, default=0) < NOISE]
            options = [
                (when, [each for each in inside if each not in _inside(when, inside)])
                for when in classes.narrowed(rule.when, needy, [each.features for each in inside])
            ]
            if options := [each for each in options if _win_clearly(each[1]) and _has_kinds(each[1], needy)]:
                rule.when = max(options, key=lambda each: len(each[1]))[0]
                print(f"{name}: now left to stock only where {rule.when}")


def _add_routes(file: RuleFile, points: dict[str, list[Point]]) -> None:
    asked: dict[Timed, list[tuple[str, Point]]] = {}
    for name, found in points.items():
        for point in found:
            asked.setdefault(point.case, []).append((name, point))

    def is_routed(case: Timed) -> bool:
        return case.record["preferred"] or any(file.first_match(name, each.features) for name, each in asked[case])

    def loses(case: Timed) -> bool:
        return is_slower(case.seconds / case.gain, case.ratios) and not is_routed(case)

    for case in sorted(asked, key=lambda each: max(each.ratios, default=1)):
        if not loses(case):
            continue
        if not case.record["single"]:
            print(f"no rule can route {case.record['case']} at {max(case.ratios):.2f}x: it is not one call of stock's")
            continue
        options = []
        for name, seed in asked[case]:

            def lost(members: list[Point], peers: list[Point] = points[name]) -> int:
                inside = _inside(classes.hull([each.features for each in members]), peers)
                return sum(min(each.case.ratios, default=0) > NOISE and not is_routed(each.case) for each in inside)

            losers = [each for each in points[name] if loses(each.case)]
            members = classes.grow(seed, losers, lambda members: not lost(members))
            options.append(
                (lost(members), -len(seed.features), name, classes.hull([each.features for each in members]))
            )
        *_, name, when = min(options, key=lambda each: each[:2])
        file.rules(name).append(WrittenRule(when))
        print(f"{name}: left to stock, at {max(case.ratios):.2f}x, where {when}")


def _note_evidence(file: RuleFile, points: dict[str, list[Point]], stale: set[Timed]) -> None:
    for name, section in file.sections.items():
        for rule in section.rules:
            cases = _cases_of(file, name, rule, points)
            if stale.intersection(cases) and rule.measured not in ("", "unmeasured"):
                continue
            cases = [each for each in cases if each not in stale]
            cases = [each for each in cases if each.record["single"]] or cases
            ratios = [geometric_mean(each.ratios) for each in cases if each.ratios]
            if cases:
                rule.measured = f"{len(cases)} case{'s' * (len(cases) > 1)}" + f", {_span(ratios)} stock" * bool(ratios)
            elif not rule.measured and not rule.keep:
                rule.measured = "unmeasured"


def _span(ratios: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(ratios, default=0):.2f}x" for end in (min, max)))
