"""Signals, threads, forks and failures. What needs a real signal runs in its own process, with each replay."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from test_replay import planned_by

import flag_gems
from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.concurrency import interrupts
from flag_gems.runtime.dispatch import scopes
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices


@pytest.mark.parametrize("launcher", ["python", "native"])
def test_a_signals_exception_reaches_the_program_as_itself(python, launcher):
    done = python(Path(__file__).with_name("signal_storm.py").read_text(), GEMS_LAUNCHER=launcher)
    assert "Exception ignored" not in done.stderr


@contextlib.contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_runs_once_when_the_outermost_section_ends():
    calls = []

    def handler(number, frame):
        calls.append(number)

    with handled_by(handler):
        with interrupts.deferred():
            with interrupts.deferred():
                signal.raise_signal(signal.SIGUSR1)
            assert not calls and interrupts.is_pending()
        assert calls == [signal.SIGUSR1] and signal.getsignal(signal.SIGUSR1) is handler


def test_a_compiler_cannot_wrap_a_handlers_exception(device):
    real, signals, x = get_backend_state().planners("neg")[0], [signal.SIGUSR1], torch.ones(2, device=device)

    def wrapping(p, x):
        try:
            while signals:
                signal.raise_signal(signals.pop())
                raise RuntimeError("the signal killed the compiler")
        except BaseException as error:
            raise RuntimeError("compilation failed") from error
        return real(p, x)

    with handled_by(lambda *_: sys.exit(7)), planned_by("neg", wrapping), flag_gems.only_enable(include=["neg"]):
        with pytest.raises(SystemExit, match="7"):
            x.neg()
        assert x.neg().tolist() == [-1, -1] and flag_gems.stats()["neg"].stock == 0


def fail(*_):
    raise RuntimeError("from the handler")


def test_matching_a_direct_calls_arguments_cannot_swallow_a_handlers_exception(device, monkeypatch):
    resolve = torch._C._jit_resolve_packet

    def interrupted(*args, **kwargs):
        signal.raise_signal(signal.SIGUSR1)
        return resolve(*args, **kwargs)

    monkeypatch.setattr(torch._C, "_jit_resolve_packet", interrupted)
    with handled_by(fail), pytest.raises(RuntimeError, match="from the handler"):
        flag_gems.neg(torch.ones(2, device=device))


def test_inspecting_a_model_cannot_swallow_a_handlers_exception(device, monkeypatch):
    norms, signals = flag_gems.discover_kernels(model := torch.nn.RMSNorm(8, device=device))[0], [signal.SIGUSR1]
    monkeypatch.setattr(norms, "examine", lambda module: signal.raise_signal(signals.pop()) if signals else None)
    with handled_by(fail), pytest.raises(RuntimeError, match="from the handler"):
        flag_gems.apply_kernels(model)


@pytest.mark.parametrize(
    "error, attempts", [(RuntimeError("bad kernel"), 1), (MemoryError(), 9), (OSError(28, "No space left"), 9)]
)
def test_a_failure_tries_the_next_planner_and_is_kept_if_it_would_recur(device, monkeypatch, error, attempts):
    made, x = [], torch.ones(2, device=device)

    def failing(p, x):
        made.append(x)
        raise error

    monkeypatch.setattr(notices, "_given", set())
    with flag_gems.only_enable(include=["neg"], policy="strict"):
        x.neg()  # a plan that succeeds resets the count of retries
        flag_gems.reset_stats()
        with planned_by("neg", failing), pytest.warns(notices.KernelFailureWarning, match="more general") as caught:
            assert [x.neg().tolist() for _ in range(12)] == [[-1, -1]] * 12
    assert (len(made), len(caught), flag_gems.stats()["neg"].triton) == (attempts, 1, 12)


def test_a_failure_that_the_filters_make_an_error_is_raised_every_time(device):
    x = torch.ones(2, device=device)
    with planned_by("abs", lambda p, x: 1 / 0), flag_gems.only_enable(include=["abs"]):
        for _ in range(2):
            with pytest.raises(notices.KernelFailureWarning, match="ZeroDivisionError"):
                x.abs()


def test_a_switch_that_fails_changes_nothing(monkeypatch):
    launcher, before = get_overrides().launcher, torch_private.dispatch_table("neg")
    install = launcher.install

    def failing(keys):
        install(keys)
        if "neg" in keys:
            raise MemoryError

    with flag_gems.only_enable(include=["abs"], policy="triton"), monkeypatch.context() as patch:
        settings = scopes.applied
        patch.setattr(launcher, "install", failing)
        with pytest.raises(MemoryError):
            flag_gems.only_enable(include=["neg"])
        assert scopes.applied is settings and get_overrides().keys == settings.keys
        assert torch_private.dispatch_table("neg") == before


def test_calls_that_become_blocks_in_any_order_leave_the_state_as_it_was():
    flag_gems.only_enable(include=["neg"])
    before = flag_gems.all_registered_keys()
    first, second = flag_gems.disable(), flag_gems.disable()  # as two threads would
    with first, second:
        assert not flag_gems.all_registered_keys()
    assert flag_gems.all_registered_keys() == before


def test_threads_that_disable_leave_the_library_on():
    def work():
        for _ in range(50):
            with flag_gems.disable():
                pass

    flag_gems.only_enable(include=["neg"])
    interval, threads = sys.getswitchinterval(), [threading.Thread(target=work) for _ in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    finally:
        sys.setswitchinterval(interval)
    assert "neg" in flag_gems.all_registered_keys()


def test_a_full_disk_ends_the_log_and_nothing_else(device):
    x = torch.ones(2, device=device)
    with pytest.warns(notices.GemsWarning, match="No space left") as caught:
        with flag_gems.only_enable(include=["neg"], record=True, path="/dev/full"):
            assert x.neg().neg().tolist() == [1, 1]
    assert len(caught) == 1 and not flag_gems.all_registered_keys()


def test_without_a_home_directory(python):
    code = """
        import pwd, torch, flag_gems
        def no_account(user):
            raise KeyError(user)
        pwd.getpwuid = no_account
        flag_gems.enable(record=True)
        assert torch.ones(2, device=flag_gems.device).neg().tolist() == [-1, -1] and flag_gems.stats()["neg"].triton
    """
    triton_home = os.environ.get("TRITON_HOME", Path.home())
    done = python(code, HOME=None, FLAGGEMS_CACHE_DIR=None, GEMS_LAUNCHER="python", TRITON_HOME=triton_home)
    assert done.stderr.count("no home directory") == 1


@pytest.mark.interpreter
def test_a_child_forked_while_another_thread_plans_can_plan():
    real, planning, x = get_backend_state().planners("neg")[0], threading.Event(), torch.ones(2)

    def slow(p, x):
        planning.set()
        threading.Event().wait(0.3)
        return real(p, x)

    with planned_by("neg", slow), flag_gems.only_enable(include=["neg", "abs"]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        thread = threading.Thread(target=x.neg)
        thread.start()
        planning.wait()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                os._exit(int(x.abs().tolist() != [1, 1]))
            finally:
                os._exit(2)
        thread.join()
    assert os.waitpid(child, 0)[1] == 0
