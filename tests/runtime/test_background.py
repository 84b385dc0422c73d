"""Compiling ahead, and what serves calls meanwhile."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.runtime.adapters import triton_private
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.background import predictions
from flag_gems.runtime.background.client import worker_count
from flag_gems.runtime.background.lengths import OtherLengths
from flag_gems.runtime.background.messages import Planned
from flag_gems.runtime.concurrency import cores
from flag_gems.runtime.concurrency.claims import Claims
from flag_gems.runtime.declare import schema_for
from flag_gems.runtime.devices.dry_driver import DryDriver
from flag_gems.runtime.devices.machine import Machine
from flag_gems.runtime.planning.describe import describe
from flag_gems.tuner import compiling, workload

# An H100 that is not there: everything but loading a kernel is as on a real one.
ABSENT_GPU = """
    import os, pathlib, time, torch, triton
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.background.client import BACKGROUND
    from flag_gems.runtime.declines import StillCompiling
    from flag_gems.runtime.devices.compiling import Compiler
    from flag_gems.runtime.planning.describe import describe
    from flag_gems.runtime.planning.planner import Planning
    from flag_gems.vendors.nvidia.driver import COMPILE_OPTIONS, make_compile_only_driver

    state = get_backend_state()
    state.driver = driver = make_compile_only_driver("sm_90")
    driver.compiler = Compiler(driver.compiler.target, COMPILE_OPTIONS, state.vendor, BACKGROUND.kernel_is_missing)
    driver.triton_target, driver.target = lambda index: driver.compiler.target, lambda index: "sm_90"
    driver.compile_options, driver.compiles_ahead, driver.has_stocks_bits = COMPILE_OPTIONS, True, True
    state.load()
    x, cache, hits = torch.empty(100_000), pathlib.Path(os.environ["TRITON_CACHE_DIR"]), []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

    def plan(key):
        planning = Planning(key, state)
        return planning.plan(describe(planning.schema, [x], "cuda", pretend=True), lambda plan: plan)
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
@pytest.mark.parametrize("forks", [False, True])
def test_the_server_fills_a_cache_that_can_be_moved_and_dies_with_its_parent(python, tmp_path, forks):
    code = f"""
    from flag_gems.runtime.background import starting
    starting.may_fork = lambda: {forks}
    assert isinstance(plan("isnan").decline, StillCompiling)
    assert plan("silu").launches and hits == [False]  # stock rounds it differently, so the call waited
    deadline = time.monotonic() + 200
    while len(list(cache.rglob("__grp__*"))) < 3:  # those two, and SiLU's backward pass
        assert time.monotonic() < deadline and BACKGROUND.is_running
        time.sleep(0.1)
    assert plan("isnan").launches and hits == [False, True]

    moved = cache.rename(cache.with_name("moved"))
    os.environ["TRITON_CACHE_DIR"], files = str(moved), sorted(moved.rglob("*"))
    driver.kernels.clear()
    assert plan("isnan").launches and plan("silu").launches and hits == [False, True, True, True]
    assert sorted(moved.rglob("*")) == files  # so it may be read-only
    print(BACKGROUND._server, flush=True)
    os._exit(0)
    """
    (scratch := tmp_path / "scratch").mkdir()
    variables = dict(GEMS_VENDOR="nvidia", ARCH="hopper", GEMS_COMPILE_WORKERS=1, GEMS_POLICY=None, TMPDIR=scratch)
    server = int(python(ABSENT_GPU + code, TRITON_CACHE_DIR=tmp_path / "triton", **variables).stdout)
    deadline = time.monotonic() + 10
    while is_alive(server) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(server) and not list(scratch.glob("flag_gems_*"))


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of PyTorch")
def test_the_first_missing_kernel_has_the_models_later_ones_compiled(python, tmp_path):
    code = """
    from flag_gems.runtime.dispatch import scopes
    scopes.applied = scopes.Settings(frozenset({"tanh"}))

    class Model(torch.nn.Module):
        def forward(self, x):
            if not x.is_cuda:  # as the stand-ins claim to be
                plan("isnan")
            return x.tanh()

    Model()(x)
    deadline = time.monotonic() + 200
    while len(list(cache.rglob("__grp__*"))) < 2:
        assert time.monotonic() < deadline and BACKGROUND.is_running
        time.sleep(0.1)
    assert plan("tanh").launches and hits == [True]
    """
    variables = dict(GEMS_VENDOR="nvidia", ARCH="hopper", GEMS_COMPILE_WORKERS=1, GEMS_POLICY=None)
    python(ABSENT_GPU + code, TRITON_CACHE_DIR=tmp_path / "triton", **variables)


@pytest.mark.interpreter
def test_the_python_replay_serves_until_the_native_one_is_built(python):
    code = """
        import time, torch, flag_gems
        from flag_gems.runtime.adapters import torch_private
        from flag_gems.runtime.backend import get_backend_state
        from flag_gems.runtime.background.client import Background
        from flag_gems.runtime.declines import StillCompiling
        from flag_gems.runtime.dispatch import interim
        from flag_gems.runtime.observe.counters import tally

        driver, is_built, before = get_backend_state().driver, [False], torch_private.dispatch_table("neg")
        driver.prefers_native, Background.is_running = True, True
        Background.start = Background.can_start = lambda *_, **__: True
        interim._is_built, interim._POLL_SECONDS = lambda _: is_built[0], 0
        x, z, y = torch.ones(3), torch.ones(3, dtype=torch.complex64), torch.ones(2, 2)

        def counts(key, reason=None):
            return tally(key, reason).python, tally(key, reason).native.value

        def check():
            assert x.neg().tolist() == z.neg().tolist() == [-1] * 3 and x.mul(2).tolist() == [2] * 3
            assert z.clone().tolist() == [1] * 3  # stock's kernel is a composite one

        def stock_serves_for_a_while(function, key):
            load, before = driver.load, flag_gems.stats().get(key)
            def refuse(variant, index):
                raise StillCompiling(StillCompiling.REASON)
            driver.load = refuse
            expected = function(y).tolist()
            driver.load = load
            time.sleep(StillCompiling.RETRY_SECONDS + 0.1)
            assert function(y).tolist() == expected
            assert (flag_gems.stats()[key].triton, flag_gems.stats()[key].reasons) == (1, {StillCompiling.REASON: 1})

        with flag_gems.use_gems(include=["neg", "mul", "clone", "sin", "relu", "sign", "sqrt"]):
            check()
            stock_serves_for_a_while(torch.relu, "relu")
            ours = torch.library.get_kernel("aten::sin", "CPU")
            keys = torch_private.keyset("CPU")
            remove = torch_private.register_kernel("sin", lambda x: ours.call_boxed(keys, x) * 0, "CPU")
            is_built[0] = True
            check()
            assert counts("neg") == counts("neg", "dtype complex64") == (1, 1) and counts("mul.Tensor") == (1, 1)
            assert x.sin().tolist() == x.sin().tolist() == [0] * 3 and counts("sin") == (2, 0)  # theirs stays in front
            remove()
            assert x.sin()[0].item() > 0.8 and counts("sin") == (2, 1)
            stock_serves_for_a_while(torch.sign, "sign")
        assert torch_private.dispatch_table("neg") == before and x.sqrt().tolist() and counts("sqrt") == (0, 0)
        with flag_gems.use_gems(include=["sqrt"]):
            assert x.sqrt().tolist() == [1] * 3 and counts("sqrt") == (0, 1)
    """
    python(code, GEMS_LAUNCHER=None, GEMS_POLICY=None)


@pytest.mark.gpu
def test_a_cold_run_gives_the_bits_of_a_warm_one(python, tmp_path):
    code = """
        import torch, flag_gems
        torch.manual_seed(0)
        with torch.device(flag_gems.device):
            layer = torch.nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True).to(torch.bfloat16)
            x = torch.randn(8, 250, 512, dtype=torch.bfloat16)
        flag_gems.enable()
        print(hash(tuple((layer(x) * 0.3 - x).flatten().tolist())))
    """
    caches = dict(TRITON_CACHE_DIR=tmp_path / "triton", GEMS_LAUNCHER=None)
    cold = python(code, GEMS_COMPILE_WORKERS=2, FLAGGEMS_CACHE_DIR=tmp_path / "gems", **caches)
    assert "in the background" in cold.stderr and cold.stdout == python(code, **caches).stdout


def test_a_kernels_place_in_the_cache_does_not_depend_on_what_was_compiled_before():
    def functions():
        SCALE = tl.constexpr(2)

        @triton.jit
        def inner(x):
            return x * SCALE

        @triton.jit
        def outer(x):
            return inner(x)

        return inner, outer

    (_, alone), (inner, second) = functions(), functions()
    triton_private.source_hash(inner)
    assert triton_private.source_hash(alone) == triton_private.source_hash(second)


def planned(key, *arguments):
    schema = schema_for(key)
    return Planned(key, describe(schema, schema.bind(arguments, {}), flag_gems.device, pretend=True), True, {}, True)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_a_call_predicts_its_backward_pass():
    state = get_backend_state()
    embedding = planned("embedding", meta(5000, 64), meta(2, 30, dtype=torch.int64))
    keys = [each.key for each in predictions.backward_calls(embedding, state, DryDriver(state.driver))]
    assert keys == ["embedding_dense_backward"]


def test_calls_at_other_lengths_keep_their_layouts():
    def calls(n):
        heads = meta(2, n, 3, 4, 64)[:, :, 1].transpose(1, 2)
        padded = meta(2, 1, n, n + -n % 8)[..., :n].expand(2, 4, n, n)
        yield planned("embedding", meta(5000, 256), meta(2, n, dtype=torch.int64))
        yield planned("mm", meta(2 * n, 256), meta(768, 256).t())
        yield planned("neg", heads)
        yield planned("abs", padded)
        yield planned("constant_pad_nd", meta(2, n + 1)[:, 1:], [0, 1])

    def layouts(call):
        """Without the strides of dims of size 1, which address nothing."""
        tensors = [each for each in call.call.arguments if hasattr(each, "shape")]
        return [[(size, stride * (size > 1)) for size, stride in zip(each.shape, each.strides)] for each in tensors]

    lengths = OtherLengths()
    for each in calls(37):
        lengths.add(each)
    for _ in range(10):
        resized = [lengths.next_call() for _ in calls(37)]
        length = resized[0].call.arguments[1].shape[1]
        assert list(map(layouts, resized)) == list(map(layouts, calls(length)))


@pytest.mark.parametrize("length, varies", [(37, True), (128, False)])
def test_warmup_compiles_for_other_lengths_if_the_first_is_not_round(length, varies):
    def recorded(key, *arguments):
        return workload.RecordedCall(key, workload.encode(schema_for(key).bind(arguments, {}), "meta"), {})

    calls = [
        recorded("embedding", meta(5000, 256), meta(2, length, dtype=torch.int64)),
        recorded("_softmax", meta(64, length, dtype=torch.float32), 1, False),
    ]
    planner = compiling.Planner(Machine.of(get_backend_state().driver, 0))
    own = compiling.kernels_of(planner.plan(each, routes=True) for each in calls)
    assert bool({*compiling.kernels_of(planner.at_other_lengths(calls))} - {*own}) == varies


def test_workers_stay_within_the_cpu_quota(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/pod/container\n")
    (tmp_path / "pod/container").mkdir(parents=True)
    (tmp_path / "pod/container/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("650000 100000\n")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.delenv("GEMS_COMPILE_WORKERS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (cores.cores(), worker_count()) == (6, 2)
    monkeypatch.setenv("GEMS_COMPILE_WORKERS", "many")
    with pytest.raises(ValueError, match="GEMS_COMPILE_WORKERS='many'"):
        worker_count()


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_a_claim_holds_against_other_processes(tmp_path):
    def can_another_claim(name):
        other = multiprocessing.get_context("fork").Process(target=lambda: os._exit(Claims(file).claim(name)))
        other.start()
        other.join()
        return bool(other.exitcode)

    claims = Claims(file := tmp_path / "claims")
    assert claims.claim("a") and not can_another_claim("a") and can_another_claim("b") and claims.claim("b")
    claims.close()
    assert can_another_claim("a") and Claims(tmp_path / "missing/claims").claim("a")


def test_workers_take_jobs_by_priority_and_outlive_errors_and_crashes(python, tmp_path):
    code = """
        import os
        from functools import partial
        from flag_gems.runtime.background.workers import DEFERRED, SLOW, URGENT, Job, Workers

        def note(name):
            print(name, os.getpid(), flush=True)

        workers = Workers(1)
        workers.add(DEFERRED, Job(partial(note, "last")))
        for run in (partial(int, "x"), partial(note, "second"), partial(os._exit, 1)):
            workers.add(URGENT, Job(run))
        workers.add(SLOW, Job(partial(note, "first")))
        while not workers.is_idle:
            workers.advance(1)
    """
    names, pids = zip(*map(str.split, python(code, TRITON_CACHE_DIR=tmp_path).stdout.splitlines()))
    assert names == ("first", "second", "last") and pids[0] == pids[1] != pids[2]
