"""The commands fork, which a process that has used a GPU cannot, so most of these run in the interpreter only."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

import flag_gems
from flag_gems import cli
from flag_gems.engines import elementwise
from flag_gems.runtime.backend import get_backend_state
from flag_gems.runtime.configs.journal import Journal
from flag_gems.runtime.configs.tunable import current_store
from flag_gems.runtime.dispatch.overrides import get_overrides
from flag_gems.runtime.observe import notices
from flag_gems.tuner import choosing, measuring, workload

SAMPLES = Path(__file__).parent / "samples"
SCRIPT = """
import sys, torch, flag_gems
x = torch.randn(int(sys.argv[1]), device=flag_gems.device)
for step in range(40):
    x * (step + 0.5)
x.neg()
torch.add(x[1:9], torch.tensor(2.0), out=torch.empty(0, device=x.device))
x[torch.arange(2000, device=x.device).flip(0)]
"""


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    if flag_gems.device != "cpu" or get_overrides().launcher.name != "python":
        pytest.skip("needs the interpreter and the Python replay")
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)

    def run(*words, status=0):
        returned = cli.main([str(each) for each in words])
        output = "".join(capfd.readouterr())
        assert returned == status, output
        return output

    return run


@pytest.fixture
def rigged(install, monkeypatch):
    """A space whose fastest configs are wrong, crash, or cannot run, and a clock by which stock takes `stock[0]`."""
    configs = [{"BLOCK": 2**size} for size in (12, 13, 14, 15, 16)] + [{"BLOCK": 100_001}]
    tuning = install(
        {
            "tune_configs.yaml": json.dumps({"elementwise": [{"META": each} for each in configs]}),
            "heuristics.yaml": "elementwise: [{use: {BLOCK: 8192}}]",
        }
    )
    cdiv, run, stock = elementwise.cdiv, measuring.Bench.outcome, [1.0]

    def outcome(bench, forced, like=()):
        if forced == {"elementwise": {"BLOCK": 2**16}}:
            os._exit(1)
        return run(bench, forced, like)

    def time_all(contenders, least_calls, rounds):
        seconds = {}
        for name, (_, setting) in contenders.items():
            with setting():
                seconds[name] = 1 / tuning.forced.get("elementwise", {"BLOCK": 8192})["BLOCK"]
        return seconds | ({"stock": stock[0]} if "stock" in seconds else {})

    monkeypatch.setattr(elementwise, "cdiv", lambda n, block: cdiv(n, block) - (block == 2**15))
    monkeypatch.setattr(measuring.Bench, "outcome", outcome)
    monkeypatch.setattr(measuring, "time_all", time_all)
    return stock


def later_run(restart, monkeypatch):
    restart()
    flag_gems.reset_stats()
    monkeypatch.setattr(get_backend_state().tuning, "consulted", [])
    x = torch.ones(110_000)
    with flag_gems.use_gems(policy="fastest"):
        x.neg()
    return get_backend_state().tuning.consulted[-1][2]["BLOCK"], flag_gems.stats()["neg"].reasons


def test_tuning_a_script(command, rigged, restart, monkeypatch):
    output = command("tune", "neg", "script.py", "--", "100000")
    assert "BLOCK=32768 rejected: wrong result" in output and "BLOCK=65536 rejected: crashed" in output
    assert "2.00x with elementwise BLOCK=16384" in output
    assert later_run(restart, monkeypatch) == (16384, {})

    rigged[0] = 1e-9
    assert "0 now go to stock" in command("tune", "neg", "script.py", "100000")  # nothing is measured twice
    assert "1 now go to stock" in command("tune", "--again", "neg", "script.py", "100000")
    assert later_run(restart, monkeypatch)[1] == {"stock is faster": 1}


def test_tuning_an_op_by_the_clock(command, install):
    install({"tune_configs.yaml": "elementwise: []\nelementwise_tiled: []"})
    assert "stopped early" in command("tune", "triu", "--seconds", 1e-9)
    assert "stock is faster" in command("tune", "triu")
    assert "triu" in current_store().winners


def test_an_op_without_a_benchmark_is_tuned_on_matrices(command):
    call = workload.load(SAMPLES / "workload-1.json")[0]
    x, number = choosing.enlarged(call, (3, 16)).with_data("cpu").arguments
    assert x.shape == (3, 16) and x.is_contiguous() and x.min() > 0 and number == 0.5
    assert choosing.enlarged(call._replace(arguments=[call.arguments[0], {"shape": [1]}]), (3, 16)) is None


def test_an_unwritable_cache_is_reported(command, rigged, cache):
    cache.touch()
    with pytest.warns(notices.GemsWarning, match="cannot keep tuning results"):
        assert "BLOCK=16384" in command("tune", "neg", SAMPLES / "workload-1.json", status=1)


def test_timings_that_cannot_be_kept_are_reported(command, install):
    install({"tune_configs.yaml": "elementwise: []\nelementwise_tiled: []"})
    with pytest.warns(notices.GemsWarning, match="cannot keep tuning results in script.py"):
        command("tune", "triu", "--measurements", "script.py", status=1)


def test_recording(command):
    assert "distinct calls need" in command("warmup", "--save", "calls.json", "script.py", "--", "100000")
    calls = workload.load(Path("calls.json"))
    products = [each for each in calls if each.key == "mul.Tensor"]
    assert len(products) == 16 and sum(each.calls for each in products) == 40
    by_key = {each.key: each.with_data("cpu") for each in calls}
    x, number, _, out = by_key["add.out"].arguments
    assert x.data_ptr() % 16 == 4 and out.shape == (8,) and number == 2
    assert sorted(by_key["index.Tensor"].arguments[1][0].tolist()) == list(range(2000))


def test_a_workload_holds_none_of_the_users_tokens(command):
    Path("tokens.py").write_text(
        textwrap.dedent("""
        import threading, time, torch, torch.nn.functional as F
        ids, table = torch.tensor([31337, 40961, 27183]), torch.zeros(50000, 2)
        F.embedding(ids, table), F.embedding(ids[:1], table), ids.float().neg(), ids == 40961, ids.clone().fill_(27183)
        F.nll_loss(torch.zeros(3, 50000), torch.tensor([-100, 40961, 31337]))
        table[ids] = 1.0
        torch.arange(777)
        torch.ops.aten.repeat_interleave.Tensor(torch.tensor([3, 0, 14]), output_size=17)
        threading.Thread(target=lambda: (time.sleep(0.2), table.cos())).start()
        """)
    )
    command("warmup", "--save", "calls.json", "tokens.py")
    text = Path("calls.json").read_text()
    assert not [token for token in ("31337", "40961", "27183") if token in text]
    assert "777" in text and "[3, 3, 17]" in text  # these decide the work
    calls = workload.load(Path("calls.json"))
    assert {"embedding", "eq.Scalar", "nll_loss_forward", "cos"} <= {each.key for each in calls}
    for each in calls:
        each.with_data("cpu")()  # stock accepts the made-up data


def test_a_workload_that_holds_whole_tensors_opens(tmp_path):
    tensor = {"dtype": "int64", "shape": [3], "strides": [1], "values": [5, -7, 31337]}
    workload.save([workload.RecordedCall("neg", [tensor], {})], tmp_path / "old.json")
    get_backend_state().load()
    [call] = workload.load(tmp_path / "old.json")
    assert call.with_data("cpu").arguments[0].tolist() == [5, -7, 31337]


@pytest.mark.parametrize(
    "words, message",
    [
        ("tune", "say what to tune"),
        ("tune sofmax", "The nearest match is 'softmax'"),
        ("tune memory", "too large for the interpreter"),
        ("tune --export absent", "no folder absent"),
        ("warmup absent.py", "no script absent.py"),
        ("warmup script.py", "script.py failed"),
        ("warmup --save absent/calls.json script.py", "no folder absent"),
        ("warmup --save script.py script.py -- 100000", "must end in .json"),
        ("warmup cut.json", "cut.json, line 3: not a workload"),
        ("warmup newer.json", "format version 2"),
        ("warmup odd.json", "odd.json: call 1 is malformed"),
    ],
)
def test_bad_input(command, words, message):
    sample = (SAMPLES / "workload-1.json").read_text()
    Path("cut.json").write_text(sample[: sample.index("},\n") + 20])
    Path("newer.json").write_text(sample.replace('"version": 1', '"version": 2'))
    Path("odd.json").write_text(sample.replace('"dtype": "float32"', '"dtype": "load"'))
    assert message in command(*words.split(), status=2)


def test_warmup_compiles_what_a_later_run_needs(python, tmp_path):
    """For a GPU that need not be there: a plan made as a later process makes it must find all its kernels cached."""
    code = f"""
    import pathlib, torch, triton, flag_gems
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.planning.describe import describe
    from flag_gems.runtime.planning.planner import Planning
    from flag_gems.runtime.adapters.triton_private import GPUTarget
    from flag_gems.tuner import compiling, warmup, workload
    from flag_gems.vendors.nvidia import driver

    state = get_backend_state()
    state.driver = absent = driver.make_compile_only_driver("sm_90")
    absent.compile_options = driver.COMPILE_OPTIONS
    state.load()
    machine = compiling.Machine("H100", "sm_90", absent.hardware(0), GPUTarget("cuda", 90, 32))
    assert warmup.warm_up(workload.load(pathlib.Path({str(SAMPLES / "workload-1.json")!r})), machine, workers=2)
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    for key, arguments in (("neg", [torch.empty(100_000)]), ("mul.Tensor", [torch.empty(100_000), 7.25])):
        planning = Planning(key, state)
        planning.plan_or_raise(describe(planning.schema, arguments, "cuda", pretend=True))
    assert hits == [True, True], hits
    """
    variables = {"GEMS_VENDOR": "nvidia", "ARCH": "hopper", "GEMS_LAUNCHER": "python"}
    done = python(code, TRITON_CACHE_DIR=tmp_path / "triton", FLAGGEMS_CACHE_DIR=tmp_path, **variables)
    assert "2 kernels: all are in Triton's cache" in done.stdout


def measured(folder, length, gain=1.0, stock=2.0, name="k", config=None, dtype="bfloat16"):
    label = f"{name} {length}"
    consulted = [[[name, {"length": length, "dtype": dtype}, config or {"BLOCK": 1}]]]
    baseline = {"kind": "baseline", "digest": label, "machine": "GPU", "case": label, "suite": None, "classes": ""}
    baseline |= {"consulted": consulted, "preferred": False, "single": True, "right": True}
    tried = {"name": name, "use": {"BLOCK": 2}} | ({"gains": [gain] * 3} if gain else {"rejected": "wrong result"})
    search = {"kind": "search", "baseline": label, "tried": [tried], "twins": []}
    Journal(folder).add([baseline | {"ours": [1e-4] * 2, "stock": [stock * 1e-4] * 2}, search])


def test_export(tmp_path, layers):
    timings, rules = tmp_path / "timings", tmp_path / "rules"
    for length, gain in {100: 1.2, 400: 1.1, 1000: 0.8, 2000: 1.3, 2040: 0, 4000: 1.02}.items():
        measured(timings, length, gain)
    for length in (10, 20, 40):
        measured(timings, length, name="won")
        measured(timings, length, name="kept")
    measured(timings, 9000, stock=0.9)
    rules.mkdir()
    routing = "# Why.\nwon: [{when: {}}]\nkept:\n  - when: {}  # keep: host time\nother:\n  - when: {}  # a guess\n"
    (rules / "routing.yaml").write_text(routing)

    def export():
        assert cli.main(["tune", "--measurements", str(timings), "--export", str(rules)]) == 0
        return {file.name: file.read_text() for file in rules.iterdir()}

    files = export()
    tuning = layers(files)

    def features(length):
        return {"length": length, "dtype": torch.float16}

    blocks = [tuning.config("k", {"BLOCK": 1}, features(n))["BLOCK"] for n in (64, 65, 200, 512, 1000, 2000, 4000)]
    assert blocks == [1, 2, 2, 2, 1, 1, 1]
    assert [tuning.routes_to_stock("k", features(n)) for n in (4000, 8200, 16384)] == [False, True, True]
    assert sorted(tuning.routing) == ["k", "kept", "other"]
    written = yaml.safe_load(files["routing.yaml"])
    assert written["kept"] == [{"when": {}, "keep": True, "why": "host time", "measured": "3 cases, 2.00x stock"}]
    assert written["other"] == [{"when": {}, "why": "a guess", "measured": "unmeasured"}]
    assert "# Why." in files["routing.yaml"] and "0.90x stock" in files["routing.yaml"]
    assert export() == files


def test_measurements_of_version_1_can_be_exported(tmp_path):
    shutil.copytree(SAMPLES / "measurements-1", tmp_path / "timings")
    assert cli.main(["tune", "--measurements", str(tmp_path / "timings"), "--export", str(tmp_path)]) == 0
    assert "elementwise_tiled" in (tmp_path / "heuristics.yaml").read_text()


def test_export_narrows_a_routing_rule_to_the_sizes_that_need_it(tmp_path, layers):
    for length, stock in {100: 0.5, 200: 1.0, 3000: 1.3, 9000: 1.4}.items():
        measured(tmp_path / "timings", length, stock=stock)
    (tmp_path / "routing.yaml").write_text("k: [{when: {length: {max: 10000}}}]")
    assert cli.main(["tune", "--measurements", str(tmp_path / "timings"), "--export", str(tmp_path)]) == 0
    tuning = layers({"routing.yaml": (tmp_path / "routing.yaml").read_text()})
    assert [tuning.routes_to_stock("k", {"length": n}) for n in (100, 2999, 3000)] == [True, True, False]


def test_export_keeps_a_routing_rule_if_the_wins_are_of_another_kind(tmp_path, layers):
    measured(tmp_path / "timings", 100, stock=0.5, dtype="float32")
    for length in (3000, 9000):
        measured(tmp_path / "timings", length, stock=1.4)
    (tmp_path / "routing.yaml").write_text("k: [{when: {length: {max: 10000}}}]")
    assert cli.main(["tune", "--measurements", str(tmp_path / "timings"), "--export", str(tmp_path)]) == 0
    tuning = layers({"routing.yaml": (tmp_path / "routing.yaml").read_text()})
    assert tuning.routes_to_stock("k", {"length": 9000, "dtype": torch.float32})
