"""Raises a timer's exception at seeded points of switching, planning, logging and replay. See test_interrupts.py."""

import itertools
import os
import random
import signal
import time
import warnings

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import flag_gems
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.observe import notices

warnings.simplefilter("error", notices.KernelFailureWarning)
generator = random.Random(0)
kinds = itertools.cycle([KeyboardInterrupt, SystemExit, TimeoutError, RuntimeError])
raised = []
x = torch.arange(4.0, device=flag_gems.device)
sizes = itertools.count()
stock_table = torch_private.dispatch_table("neg")


def handler(number, frame):
    raised.append(next(kinds)("from the handler"))
    raise raised[-1]


def interrupt(step, seconds):
    """Repeats `step` until the timer's exception ends it."""
    raised.clear()
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while not raised:
            step()
    except BaseException as error:
        assert raised == [error], f"{step.__name__} turned {raised} into {error!r}"
    else:
        raise AssertionError(f"{step.__name__} swallowed {raised}")


def storm(step, check, times=40):
    step()
    start = time.perf_counter()
    step()
    span = time.perf_counter() - start
    for _ in range(times):
        interrupt(step, 1e-5 + generator.uniform(0, 2 * span))
        check()


def runs_in_triton():
    flag_gems.reset_stats()
    assert x.neg().tolist() == [0, -1, -2, -3]
    return "neg" in flag_gems.stats() and flag_gems.stats()["neg"].triton == 1


def is_off():
    assert not flag_gems.all_registered_keys() and torch_private.dispatch_table("neg") == stock_table
    assert not runs_in_triton() and _get_current_dispatch_mode() is None


def is_on():
    assert runs_in_triton()


def is_on_or_off():
    """Between the return of `enable()` and the start of its block, it is a plain call that has taken effect."""
    assert runs_in_triton() == bool(flag_gems.all_registered_keys())
    flag_gems.disable()
    is_off()


def first_enable():
    flag_gems.enable()


def enable_block():
    with flag_gems.enable():
        pass


def use_gems_block():
    with flag_gems.use_gems(include=["neg", "abs"]):
        pass


def block_that_ends_with_an_operator():
    with flag_gems.use_gems(include=["neg"]):
        _ = 7**20000 % len(stock_table)  # Python next looks for signals when it enters `__exit__`


def planning():
    x.new_empty(0, next(sizes)).neg()


def replay():
    x.neg()


def direct_call():
    flag_gems.neg(x.new_empty(0, next(sizes)))


signal.signal(signal.SIGALRM, handler)
for seconds in (0.01, 0.05, 0.2):
    interrupt(first_enable, seconds)
    is_on_or_off()
storm(enable_block, is_on_or_off, 20)
storm(use_gems_block, is_off, 100)
storm(block_that_ends_with_an_operator, is_off)
storm(direct_call, is_off, 100)
for record in (False, True):
    with flag_gems.only_enable(include=["neg"], record=record, path=os.devnull, policy="strict"):
        storm(planning, is_on, 100)
        storm(replay, is_on)
is_off()
