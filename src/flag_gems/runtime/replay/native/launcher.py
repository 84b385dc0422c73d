"""The Python side of the native replay: registers ops with it, and plans the calls that it has not seen.

C++ calls back through ops with Python kernels. Unlike a ctypes callback, those let an exception through as itself.
"""

from __future__ import annotations

import atexit
import ctypes
from array import array
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private, triton_private
from flag_gems.runtime.backend import BackendState
from flag_gems.runtime.background.client import BACKGROUND
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.concurrency.locks import LOCK
from flag_gems.runtime.declare import NAMESPACE
from flag_gems.runtime.declines import StillCompiling
from flag_gems.runtime.devices.driver import Driver
from flag_gems.runtime.dispatch.stock import OVERLAP, refusal_message
from flag_gems.runtime.observe import record
from flag_gems.runtime.observe.counters import tally, tally_at
from flag_gems.runtime.planning import ambient, planner
from flag_gems.runtime.planning.plan import Plan
from flag_gems.runtime.planning.planner import Planning
from flag_gems.runtime.replay.native import build, wire
from flag_gems.runtime.replay.native.templates import make_template

# Apart from `op` and the sizes, the integers are addresses.
_HOOKS = {
    "plan": "(int op, int key, int key_size, int inputs, int numbers, int operand_count, int answer) -> ()",
    "explain": "(int tally, int has_stock) -> str",
    "log": "(int tally) -> ()",
    "defer": "(int task) -> ()",
}


class _Setup(ctypes.Structure):
    _fields_ = [
        ("driver", c_void_p),
        ("dispatch_key", c_char_p),
        ("most_keys", c_int64),
        ("most_plans_per_key", c_int64),
    ]


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "gems_start": (c_char_p, c_void_p),
    "gems_declare": (c_void_p, c_char_p, c_char_p, c_int64, c_void_p, c_void_p),
    "gems_install": (c_char_p, c_void_p, c_int64, ctypes.c_int),
    "gems_remove": (None, c_void_p, c_int64),
    "gems_configure": (None, ctypes.c_int, ctypes.c_int, ctypes.c_int),
    "gems_forget_plans": (None,),
    "gems_answer": (None, c_void_p, c_void_p, ctypes.c_int),
    "gems_answer_template": (None, c_void_p, c_void_p),
    "gems_run_task": (None, c_void_p),
}


def native_library(driver: Driver, builds: bool = True) -> Path | None:
    """None if it is not cached, unless this `builds` it. Raises `BuildError` if the native replay cannot be had."""
    if driver.native_source is None:
        raise build.BuildError(f"the vendor {driver.vendor and driver.vendor.name} supplies no launch function")
    if driver.native_table() is None and triton_private.VERSION not in triton_private.KNOWN_CONVENTIONS:
        raise build.BuildError("it is not tested with how Triton {}.{} launches".format(*triton_private.VERSION))
    try:
        return (build.library_for if builds else build.find_library)(driver.native_source)
    except (OSError, ImportError) as error:
        raise build.BuildError(str(error)) from error


class NativeLauncher:
    """One for a process. Creating it raises `BuildError` if the library does not load."""

    name = "native"

    def __init__(self, state: BackendState, path: Path) -> None:
        assert state.vendor is not None
        self.path = path
        self._state = state
        self._plannings: list[Planning] = []
        self._handles: dict[str, int] = {}
        self._exiting = False
        try:
            self._library = ctypes.PyDLL(str(path))  # these calls are short, so they keep the GIL
        except OSError as error:
            raise build.BuildError(str(error)) from error
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments
        self._hooks = torch.library.Library(NAMESPACE, "FRAGMENT")
        for name, schema in _HOOKS.items():
            self._hooks.define(f"_native_{name}{schema}")
            self._hooks.impl(f"_native_{name}", getattr(self, f"_{name}"), "CPU")
        limits = (planner.MOST_KEYS, planner.MOST_PLANS_PER_KEY)
        table = state.driver.native_table()
        self._setup = _Setup(table, state.vendor.dispatch_key.encode(), *limits)
        if error_text := self._library.gems_start(ctypes.addressof(self._setup)):
            raise build.BuildError(error_text.decode())
        atexit.register(self._before_exit)

    def install(self, keys: list[str]) -> None:
        self._install([self._handles.get(key) or self._declare(key) for key in keys], takes_over=False)

    def take_over(self, key: str, has_stock: bool) -> None:
        """Installs `key` over the Python replay, which the caller then removes. Declined calls skip that."""
        self._install([self._handles.get(key) or self._declare(key, has_stock)], takes_over=True)

    def _install(self, chosen: list[int], takes_over: bool) -> None:
        handles = array("Q", chosen)
        if error := self._library.gems_install(*handles.buffer_info(), takes_over):
            raise RuntimeError(error.decode())

    def remove(self, keys: list[str]) -> None:
        handles = array("Q", [self._handles[key] for key in keys if key in self._handles])
        self._library.gems_remove(*handles.buffer_info())

    def forget_plans(self) -> None:
        self._library.gems_forget_plans()

    def settings_changed(self) -> None:
        self._library.gems_configure(ambient.POLICIES.index(ambient.policy), record.active is not None, self._exiting)

    def _before_exit(self) -> None:
        """From here on a call without a plan goes to stock, since Python may be gone when another thread makes it."""
        self._exiting = True
        self.settings_changed()

    def _declare(self, key: str, routes: bool = True) -> int:
        self._plannings.append(Planning(key, self._state, routes=routes))
        schema = self._plannings[-1].schema
        count = len(schema.roles)
        words = array("q", [count, *schema.roles, count, *(position in schema.written for position in range(count))])
        name, _, variant = torch_private.qualified(key).partition(".")
        self._handles[key] = self._library.gems_declare(
            name.encode(),
            variant.encode(),
            len(self._plannings) - 1,
            words.buffer_info()[0],
            tally(key, str(OVERLAP)).address,
        )
        return self._handles[key]

    @torch_private.hidden_from_compiler
    def _plan(
        self, op: int, key: int, key_size: int, inputs: int, numbers: int, operand_count: int, answer: int
    ) -> None:
        """`inputs` is null unless a template is wanted too."""
        planned = self._plannings[op]
        driver = planned.driver
        key_words, values = _words_at(key, key_size), _words_at(numbers, operand_count)

        def deliver(plan: Plan) -> None:
            words = array("q", wire.encode_plan(planned.key, plan, driver))
            self._library.gems_answer(answer, words.buffer_info()[0], plan.is_transient)
            is_lasting = not (plan.is_transient or isinstance(plan.decline, StillCompiling))
            if inputs and is_lasting and not BACKGROUND.wants_every_shape(planned.key):
                if template := make_template(planned, key_words, _words_at(inputs, key_size), values, words):
                    self._library.gems_answer_template(answer, template.buffer_info()[0])

        call = wire.decode_call(planned.schema, key_words, values, driver.device_type)
        with interrupts.deferred(), LOCK:
            planned.plan(call, deliver)

    @torch_private.hidden_from_compiler
    def _explain(self, address: int, has_stock: int) -> str:
        counted = tally_at(address)
        return refusal_message(counted.key, counted.reason, bool(has_stock))

    @torch_private.hidden_from_compiler
    def _log(self, address: int) -> None:
        if recorder := record.active:
            recorder.log(tally_at(address))

    @torch_private.hidden_from_compiler
    def _defer(self, task: int) -> None:
        with interrupts.deferred():
            self._library.gems_run_task(task)


def _words_at(address: int, count: int) -> list[int]:
    return array("q", ctypes.string_at(address, 8 * count)).tolist()
