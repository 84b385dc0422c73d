"""The command from end to end. The interpreter stands in for a device, so no time is asserted."""

import collections
import os
import signal
import time
import types

import pytest
import torch

import flag_gems
from flag_gems.benchmark import (
    case,
    ceilings,
    cold_start,
    host,
    models,
    new_shapes,
    shape_files,
    soak,
    timing,
    varying_lengths,
    workloads,
)
from flag_gems.benchmark.outputs import Outputs
from flag_gems.benchmark.results import Result, load
from flag_gems.benchmark.session import Session, Task
from flag_gems.benchmark.table import Table
from flag_gems.cli import bench, main
from flag_gems.harness.calls import tensors_in
from flag_gems.runtime.observe.notices import GemsWarning
from flag_gems.runtime.storage.yaml_files import read_yaml

pytestmark = pytest.mark.interpreter


class Event:
    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


@pytest.fixture
def pretend_device(monkeypatch, tmp_path):
    idle = dict.fromkeys(("synchronize", "set_device", "current_device", "reset_peak_memory_stats"), lambda *_: 0)
    accelerator = types.SimpleNamespace(
        **idle,
        Event=Event,
        memory_allocated=lambda: 0,
        max_memory_allocated=lambda: 2**30,
        get_device_properties=lambda _: types.SimpleNamespace(name="pretended", total_memory=2**30),
    )
    monkeypatch.setattr(timing, "accelerator", accelerator)
    monkeypatch.setattr(timing, "_occupy_device", lambda seconds: None)
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 0)
    monkeypatch.setattr(ceilings, "bytes_per_second", lambda: 1e9)
    monkeypatch.setattr(ceilings, "flops_per_second", lambda dtype: 1e9)
    monkeypatch.setattr("flag_gems.benchmark.kernels._MOST_INPUT_SETS", 1)
    monkeypatch.setattr(bench, "_device_count", lambda: 2)
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "0")
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    status = main(["bench", *arguments, "--record", "json"])
    return status, load("benchmark_result.json")


@pytest.fixture
def toy_suite(monkeypatch):
    def kind(name, *runs, **more):
        def cases(t):
            return [case.Case(str(i), lambda: [t(8)], each, **more) for i, each in enumerate(runs)]

        return case.Kind(name, "toy", cases)

    case.kinds_by_suite()
    kinds = [
        kind("negate", torch.neg, torch.neg, flops=1000),
        kind("softmax", lambda x: x.softmax(0), on_wall=True, tunes=True),
        kind("wrong", torch.neg, stock=torch.abs),
        case.Kind("fixed", "toy", lambda t: [case.Case("", lambda: [t(8).double()], torch.neg)]),
    ]
    monkeypatch.setattr(case, "_KINDS", kinds)


def test_cases_in_several_dtypes_on_two_devices(pretend_device, toy_suite, capsys):
    status, found = run("toy", "--level=core", "--dtypes=float32", "--dtypes=int32", "--parallel=2", "--metrics=gbps")
    results = {(each.name, each.dtype): each for each in found.section("kernel") if each.variant == "default"}
    assert status == 1 and found.complete and len(found.section("kernel")) == 2 * len(results) == 14
    assert (found.environment["device"], found.environment["torch"]) == ("pretended", torch.__version__)
    assert [key for key, each in results.items() if each.error] == [key for key in results if key[0] == "wrong"]
    assert results["softmax", "int32"].notes.startswith("skipped: stock raises")
    assert results["softmax", "float32"].mode == "operator" and results["softmax", "float32"].seconds
    negate = results["negate", "float32"]
    assert (negate.bytes, negate.flops, negate.floor_seconds, negate.relative_error) == (64, 1000, 1e-6, 0)
    assert negate.seconds == negate.device_seconds and negate.host_seconds and results["fixed", "float64"].seconds
    printed = capsys.readouterr().out
    assert "GB/s" in printed and "stock µs" not in printed and "FAILED: RuntimeError: the result is wrong" in printed


@pytest.mark.parametrize("mode", ["operator", "wrapper"])
def test_modes(pretend_device, toy_suite, mode, capsys):
    status, found = run("fixed", "--mode", mode, "--warmup", "1", "--iter", "1")
    assert status == 0 and {each.mode for each in found.section("kernel")} == {mode}
    assert all(each.seconds and each.seconds != each.device_seconds for each in found.section("kernel"))
    assert {bool(each.gbps or each.floor_share) for each in found.section("kernel")} == {mode == "operator"}
    assert "nan%" not in capsys.readouterr().out


def test_results_are_saved_as_they_come_and_outlive_a_crash(pretend_device):
    a, b, c, d, e = (Result("soak", "soak", name) for name in "abcde")

    def crash():
        yield a
        while not os.path.exists("r.csv"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    tasks = [Task([a, b, c], crash), Task([d], lambda: [1 / 0]), Task([e], lambda: [e])]
    Session(Table(), Outputs(["r.json", "r.csv"]), "").perform("test", tasks)
    for saved in map(load, ("r.json", "r.csv")):
        errors = [each.error.split(" ")[0] for each in saved.results]
        assert errors == ["", "the", "not", "ZeroDivisionError:", ""] and not saved.complete


def test_host(pretend_device, monkeypatch):
    for name, value in dict(_OPS=["add"], _CALLS=1, _ROUNDS=2, _SWITCHES=1).items():
        monkeypatch.setattr(host, name, value)
    status, found = run("host")
    assert status == 0 and found.results[0].speedup
    assert [each.suite for each in found.results] == ["replay", "declined", "switching", "switching"]


def test_new_shapes(pretend_device, monkeypatch):
    monkeypatch.setattr(new_shapes, "_OPS", {"add": new_shapes._OPS["add"]})
    monkeypatch.setattr(new_shapes, "_LENGTHS", 15)
    status, found = run("new-shapes")
    assert status == 0 and [each.name for each in found.results if each.speedup] == ["add at a new shape"]


def test_a_workload_is_checked_against_stock(pretend_device, monkeypatch):
    class Model:
        load_code = staticmethod(lambda: None)
        build = staticmethod(lambda: torch.ones(4))

    monkeypatch.setitem(workloads.WORKLOADS, "vit-train", workloads.Workload("", Model, lambda x: x.sum, 1, 2))
    monkeypatch.setitem(models.VARIANTS, "compile", (lambda x: x * 1.1, models.VARIANTS["stock"][1]))
    monkeypatch.setattr(models, "_LEAST_SECONDS", 0)
    monkeypatch.setattr("flag_gems.benchmark.selection.GROUPS", {"soak-models": ["vit-train"]})
    status, found = run("soak-models", "--against", "enable,compile,liger")
    outcomes = [(each.variant, each.error, each.triton_share) for each in found.results]
    assert status == 1 and found.results[0].notes == "losses 4.0000 4.0000"
    assert outcomes == [("stock", "", 0), ("enable", "it is slower than stock", 1), ("compile", "it is wrong", 0)]


def test_decoding_is_checked_by_the_logits_of_one_text(monkeypatch):
    monkeypatch.setattr(workloads, "_NEW_TOKENS", 3)
    sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = workloads.Model("llama", "AutoModelForCausalLM", sizes, torch.float32).build().eval()
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: fed.append(args[0]))
    probe = workloads.WORKLOADS["llama-decode"].probe
    logits = probe(model)
    text = torch.cat(fed, 1)
    torch.testing.assert_close(logits, model(text).logits[0, -3:])
    fed.clear()
    model.lm_head.weight.data.neg_()  # it would now choose other tokens
    torch.testing.assert_close(probe(model), -logits)
    assert torch.equal(torch.cat(fed, 1), text)


@pytest.mark.parametrize("leak", [0, 2**20])
def test_the_soak_finds_a_leak(pretend_device, monkeypatch, leak):
    kept = []

    def enable(policy):
        kept.append(b"x" * leak)
        flag_gems.only_enable(include=["neg"], policy=policy)

    monkeypatch.setattr(flag_gems, "enable", enable)
    monkeypatch.setattr(soak, "_CYCLES", 10)
    monkeypatch.setattr(soak, "_host_memory", lambda: sum(map(len, kept)) / 2**20)
    status, found = run("soak-switching")
    assert (status, found.results[0].error) == ((1, "host memory grows") if leak else (0, ""))


def test_varying_lengths(pretend_device, monkeypatch):
    sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    tiny = varying_lengths.CASES["lengths-bert"]._replace(model=workloads.Model("bert", "AutoModel", sizes))
    monkeypatch.setitem(varying_lengths.CASES, "lengths-bert", tiny)
    monkeypatch.setitem(models.VARIANTS, "enable", (lambda model: model, lambda: flag_gems.use_gems(include=["gelu"])))
    for name, value in dict(_STEPS=4, _STOCK_STEPS=3, _BATCH=2, _LENGTHS=range(4, 12), _CHECKED_LENGTH=5).items():
        monkeypatch.setattr(varying_lengths, name, value)
    status, found = run("lengths-bert")
    assert status == 0 and found.results[0].triton_share == 1 and len(found.results[0].series["seconds"]) == 5


def test_processes_start_together(pretend_device, monkeypatch):
    monkeypatch.setattr(cold_start, "_PROCESSES", 2)
    monkeypatch.setattr(cold_start, "_WIDTH", 8)
    status, found = run("soak-processes")
    assert status == 0 and found.results[0].notes.startswith("2 processes trained")


SHAPES = """
small: &small {shapes: [[4, 8]], shape_desc: "M, N"}
sigmoid: {<<: *small}
softmax backward: {shapes: [[2, 3, 4], [5]]}
BlasBenchmark: {shapes: [[2, 3, 4, 5]], shape_desc: "B, M, N, K"}
"""


def test_shape_files(tmp_path):
    (file := tmp_path / "shapes.yaml").write_text(SHAPES)
    with pytest.warns(GemsWarning, match="no benchmark for small$"):
        kinds = {each.name: each for each in shape_files.read_kinds(file, [])}
    assert list(kinds) == ["sigmoid", "softmax backward", "mm", "addmm", "linear", "bmm", "baddbmm"]
    cases = {name: next(iter(kind.cases_on("cpu", torch.float32))) for name, kind in kinds.items()}
    shapes = {name: tensors_in(each.run(*each.make()))[0].shape for name, each in cases.items()}
    assert [shapes[name] for name in ("sigmoid", "softmax backward", "mm")] == [(4, 8), (2, 3, 4), (3, 4)]
    assert (cases["mm"].flops, cases["bmm"].flops) == (120, 240)


def test_every_op_of_a_shape_file_runs(tmp_path):
    (file := tmp_path / "shapes.yaml").write_text("")
    for name in (*shape_files._RECIPES, "where", "add_", "gelu backward"):
        sizes = getattr(shape_files._RECIPES.get(name), "sizes", "")
        shape = [2, 4, 6, 6, 2, 3, 3, 1, 1, 2][: len(sizes.split()) or (2 if name == "diag" else 4)]
        file.write_text(f"{name}: {{shapes: [{shape}]}}")
        [made] = shape_files.read_kinds(file, [name])[0].cases_on("cpu", torch.float32)
        assert tensors_in(made.run(*made.make()))[0].numel(), name


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("", [], "expected entries"),
        ("add: [[4, 4]]", [], "line 1: expected a list called `shapes`"),
        ("add: {shapes: [[4, -1]]}", [], "[4, -1] is not a list of sizes"),
        ("mm: {shapes: [[4, 4]]}", [], "a shape of mm is [B, M, N, K]"),
        ("nothing: {shapes: [[4]]}", [], "names no op that can be timed"),
        ("add: {shapes: [[4]]}", ["mm"], "has no shapes for mm, under mm or BlasBenchmark"),
        ("add: {shapes: [[4]]}", ["kron"], "cannot time 'kron'"),
    ],
)
def test_bad_shape_files(tmp_path, capsys, text, names, message):
    (file := tmp_path / "shapes.yaml").write_text(text)
    assert main(["bench", *names, "--shape_file", str(file)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dtypes half,flot", "'flot' is no real dtype"),
        ("--metrics speed", "unknown 'speed'"),
        ("--parallel 3", "number of devices, which is 2"),
        ("--mode cudagraph", "has no CUDA graphs"),
        ("-o results.txt", "must end in one of"),
        ("-o missing/results.json", "cannot be written"),
        ("-o plot.svg", "whole models"),
        ("--load a.json", "cannot be combined with names"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(pretend_device, capsys, arguments, message):
    assert main(["bench", "gemm", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not os.listdir()


def test_without_a_gpu_old_results_stay(tmp_path):
    (file := tmp_path / "results.json").write_text("old")
    assert main(["bench", "-o", str(file)]) == 1
    assert file.read_text() == "old"


def test_no_two_cases_have_one_name():
    """Results are told apart by it."""
    names = collections.Counter((kind.suite, kind.name, each.label) for kind, each in case.select_cases([], "cpu"))
    assert [name for name, count in names.items() if count > 1] == []


def test_collect_marks(tmp_path):
    assert main(["bench", "--collect-marks", str(tmp_path / "marks.yaml")]) == 0
    marks = read_yaml(tmp_path / "marks.yaml")
    assert "softmax" in marks["memory"] and "t5-train" in marks["soak"]
