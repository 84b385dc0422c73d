"""Exports `wins.yaml`: the classes of matmul, convolution and attention calls that were measured faster than stock."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from flag_gems.runtime.configs.data import EVERY_CALL
from flag_gems.runtime.configs.unmeasured import COMPUTE_BOUND_CONFIGS
from flag_gems.tuner import classes
from flag_gems.tuner.measuring import NOISE
from flag_gems.tuner.rule_files import RuleFile, WrittenRule

if TYPE_CHECKING:
    from flag_gems.tuner.export import Timed


class _Outcome(NamedTuple):
    features: classes.Features
    wins: bool


def update_wins(folder: Path, cases: Collection[Timed], stale: Collection[Timed]) -> None:
    """Each rule holds a measured win, and no case that loses or ties. `stale` cases were timed under other configs."""
    file = RuleFile(folder, "wins.yaml")
    if file.first_match(EVERY_CALL, {}):
        return
    outcomes: dict[str, list[_Outcome]] = {}
    for case in sorted(cases, key=lambda each: each.record["case"]):
        asked = case.record["consulted"][0] if case.record["single"] else []
        # The first config is the op's own. One without a shape among its features cannot tell calls apart.
        own = [each for each in asked if each[0].startswith(COMPUTE_BOUND_CONFIGS) and "numel" not in each[1]]
        wins = min(case.ratios, default=0) > NOISE
        if own and not (wins and case in stale):
            name, features, _ = own[0]
            outcomes.setdefault(name, []).append(_Outcome(features, wins))
    for name, found in outcomes.items():
        _update_rules(name, file.rules(name), found)
    if file.path.exists() or any(file.rules(name) for name in outcomes):
        file.save()


def _update_rules(name: str, rules: list[WrittenRule], outcomes: list[_Outcome]) -> None:
    def around(members: list[_Outcome]) -> WrittenRule:
        return WrittenRule(classes.hull([each.features for each in members]))

    def is_safe(rule: WrittenRule) -> bool:
        return not any(rule.matches(each.features) for each in outcomes if not each.wins)

    rules[:] = [rule for rule in rules if rule.keep or is_safe(rule)]
    winners = [each for each in outcomes if each.wins]
    for seed in winners:
        if any(rule.matches(seed.features) for rule in rules):
            continue
        same_kind = WrittenRule(classes.kind_of(seed.features))
        peers = [each for each in winners if same_kind.matches(each.features)]
        rule = around(classes.grow(seed, peers, lambda members: is_safe(around(members))))
        if is_safe(rule):
            rules.append(rule)
            print(f"{name}: faster than stock, and turned on, where {rule.when}")
