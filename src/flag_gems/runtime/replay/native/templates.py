"""Makes a template (templates.h) by planning a call a second time, with symbols for its sizes."""

from __future__ import annotations

from array import array
from typing import Any

from flag_gems.runtime.devices.driver import Driver, LoadedKernel
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.planning.symbolic import Symbol, Trace
from flag_gems.runtime.planning.variants import Variant
from flag_gems.runtime.replay.native import wire


class _LoadedOnly(DryDriver):
    """The exact plan has loaded its kernels. No symbol may reach the compiler."""

    def __init__(self, real: Driver) -> None:
        super().__init__(real)
        self.kernels = real.kernels

    def load(self, variant: Variant, index: int) -> LoadedKernel:
        raise LookupError(variant.name)


def make_template(
    planning: Planning, key: list[int], inputs: list[int], numbers: list[int], exact: array[int]
) -> array[int] | None:
    """`inputs` has, for each word of `key`, the input register that holds it, or -1. `exact` is the call's plan.

    None if the planner cannot run on symbols, or makes another plan then.
    """
    driver = planning.driver
    trace = Trace(list({register: word for register, word in zip(inputs, key) if register >= 0}.values()))
    symbolic: list[Any] = [word if register < 0 else trace.inputs[register] for register, word in zip(inputs, key)]
    try:
        call = wire.decode_call(planning.schema, symbolic, numbers, driver.device_type)
        plan = Planning(planning.key, planning.state, _LoadedOnly(driver), planning.routes).plan_or_raise(call)
        words: list[Any] = wire.encode_plan(planning.key, plan, driver)
        patches: list[int] = []
        for position, word in enumerate(words):
            if type(word) is Symbol:
                patches += (position, word.register) if word.trace else ()
                words[position] = word.word
        if array("q", words) != exact:
            return None
    except Exception:
        return None
    finally:
        trace.close()
    return array("q", [len(trace.words) // 4, *trace.words, len(patches) // 2, *patches, len(words), *words])
