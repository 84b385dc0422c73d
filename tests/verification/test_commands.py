"""`flag-gems verify` and `flag-gems run`."""

import atexit
import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import faulty
import pytest
import torch
import yaml

import flag_gems
from flag_gems.cli import main
from flag_gems.harness import calls, workers
from flag_gems.runtime.dispatch.script import run_script
from flag_gems.testing import hooks, opinfo, suite
from flag_gems.verification import exclusions, reproducer, shadow

SAMPLE = Path(__file__).parent / "data" / "exclude_v1.yaml"


@pytest.fixture(autouse=True)
def own_process(tmp_path, monkeypatch):
    """Both commands leave the process as the script left it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", ["the command's folder", *sys.path])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(multiprocessing.current_process(), "_config", dict(multiprocessing.current_process()._config))
    monkeypatch.setattr(reproducer, "cache_root", lambda: tmp_path)


def script(code, name="script.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(code))
    return name


def left_to_stock(path):
    with flag_gems.enable():
        every = set(flag_gems.all_registered_keys())
    with flag_gems.enable(unused=path):
        return every - set(flag_gems.all_registered_keys())


def keys_of(*ops):
    return {key for name in ops for key in suite.all_ops()[name].keys}


@pytest.mark.interpreter
def test_the_suite_survives_crashes_and_hangs(capsys, monkeypatch):
    monkeypatch.setattr(opinfo, "all_opinfos", dict)  # our own cases will do
    monkeypatch.setitem(hooks.CASES, "tan", [lambda t: 1 / 0])
    with (
        faulty.running("neg", faulty.gems_crash),
        faulty.running("exp", faulty.gems_hang),
        faulty.running("tanh", faulty.gems_stray),
        faulty.spoiled("sin_", 1.1),
        faulty.spoiled("flag_gems::moe_sum", 2.0),
    ):
        ops = ["neg", "exp", "tanh", "sin_", "cos", "tan", "moe_sum"]
        assert main(["verify", "--quick", *ops, "--dtypes", "float32", "--timeout", "6", "-j", "3"]) == 1
    printed = capsys.readouterr().out
    assert "neg(<float32[" in printed and "the process died (Killed)" in printed and "it hung for 6 s" in printed
    assert "1 of 7 ops agree" in printed and "Failed: exp, moe_sum, neg, sin, tanh" in printed
    assert "avoids them: moe_sum" in printed and "NOT CHECKED tan (float32): ZeroDivisionError" in printed
    assert left_to_stock("flag_gems_exclude.yaml") == keys_of("neg", "exp", "tanh", "sin")
    assert not multiprocessing.active_children()


@pytest.mark.interpreter
def test_a_suite_that_passes_writes_an_empty_list_and_removes_nothing(capsys, monkeypatch):
    monkeypatch.setattr(opinfo, "all_opinfos", dict)
    monkeypatch.setattr(opinfo, "missing_packages", lambda: ["expecttest"])
    assert main(["verify", "neg", "--quick", "-o", "new.yaml"]) == 0
    assert yaml.safe_load(Path("new.yaml").read_text()) == {"version": 1, "exclude": []}
    shutil.copy(SAMPLE, "old.yaml")
    assert main(["verify", "neg", "--dtypes", "int64", "--quick", "-o", "old.yaml"]) == 0
    printed = capsys.readouterr()
    assert "stay so: neg" in printed.out and "pip install expecttest" in printed.err
    assert Path("old.yaml").read_text() == SAMPLE.read_text() and left_to_stock(SAMPLE) == keys_of("neg")


@pytest.mark.interpreter
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_a_host_without_memory_excludes_no_op(error, capsys, monkeypatch):
    def check_call(*arguments):
        raise AssertionError(f"we raised {error!r}")

    monkeypatch.setattr(opinfo, "all_opinfos", dict)
    monkeypatch.setattr(suite, "check_call", check_call)
    assert main(["verify", "neg", "--quick", "--dtypes", "float32", "-j", "1"]) == 1
    assert "NOT CHECKED neg" in capsys.readouterr().out and not exclusions.read(Path("flag_gems_exclude.yaml"))


@pytest.mark.interpreter
def test_kernels_that_failed_to_import_fail_the_suite(capsys, monkeypatch):
    monkeypatch.setattr(opinfo, "all_opinfos", dict)
    monkeypatch.setitem(flag_gems.runtime.backend.get_backend_state().import_errors, "acme.ops.neg", "no module")
    assert main(["verify", "neg", "--quick", "--dtypes", "float32"]) == 1
    assert "NOT CHECKED acme.ops.neg, which failed to import" in capsys.readouterr().out


def test_a_signal_during_a_check_reaches_the_program(device, monkeypatch):
    def expire(*_):
        raise TimeoutError

    monkeypatch.setattr(shadow.Shadow, "check", lambda *_: os.kill(os.getpid(), signal.SIGUSR1) or time.sleep(0.05))
    x, before = torch.ones(3, device=device), signal.signal(signal.SIGUSR1, expire)
    try:
        with flag_gems.only_enable(include=["sin"], policy="triton"), flag_gems.verify(), pytest.raises(TimeoutError):
            x.sin()
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_suite_shows_none_of_stocks_warnings(capfd, device, recwarn):
    op, x = suite.all_ops()["var"], torch.ones(1, device=device)
    [call] = calls.collect(lambda: torch.ops.aten.var.correction(x), op.keys)  # no degree of freedom is left
    report = suite.Report()
    for each in suite.other_forms(op, call):
        report.add(op, each, None)
    assert not report.failures and not capfd.readouterr().err and not recwarn.list


@pytest.mark.gpu
def test_the_suite_survives_a_fault_of_the_device(python):
    done = python(f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import faulty
        from flag_gems.cli import main
        with faulty.running("neg", faulty.gems_stray):
            assert main(["verify", "neg", "cos", "--quick", "--dtypes", "bfloat16", "-j", "1"]) == 1
    """)
    assert "1 of 2 ops agree" in done.stdout and left_to_stock("flag_gems_exclude.yaml") == keys_of("neg")


@pytest.mark.interpreter
def test_a_step_restarts_the_clock_and_a_crowded_job_runs_again_alone(tmp_path):
    def job(index):
        workers.begin_step(f"step {index}", extra_seconds=60)
        multiprocessing.Event().wait(0.3)
        if index and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise MemoryError
        return index

    heard = []
    assert workers.try_all(job, 2, 0.25, workers=2, on_outcome=lambda *each: heard.append(each)) == {0: 0, 1: 1}
    assert heard == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "# mine\nexclude:\n- mm  # slow\n",
        "# mine\nexclude: [mm]  # slow\ninclude: [add]",
        "# mine\n- mm  # slow\n",
        "# mine\nExclude: mm  # slow\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_adding_to_a_file_keeps_what_it_had(text, encoding):
    path = Path("mine.yaml")
    path.write_text(text, encoding=encoding)
    exclusions.add(path, {"sin": "a reason: with\n- signs # in it"})
    assert exclusions.read(path) == ["mm", "sin", "sin_"]
    assert all(part in path.read_text() for part in ("# mine", "# slow", "add" * ("add" in text)))
    assert [each.name for each in Path().iterdir()] == ["mine.yaml"]


def test_an_exclusion_holds_while_the_library_is_on():
    with flag_gems.enable(), flag_gems.enable(unused=["embedding_dense_backward"]):
        assert {"embedding", "embedding_dense_backward"} & {*flag_gems.all_registered_keys()} == {"embedding"}


def test_a_reader_that_leaves_is_no_error(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["info"]) == 141
    assert not capsys.readouterr().err


def test_ctrl_c_gives_a_traceback_only_in_a_script(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("flag_gems.verification.installed.choose_ops", interrupt)
    monkeypatch.setattr("flag_gems.cli.run.Switch.turn_on", interrupt)
    assert main(["verify"]) == 130
    with pytest.raises(KeyboardInterrupt):
        main(["run", script("")])


def test_every_op_has_names_that_exclude_it_alone():
    for name in suite.all_ops():
        selected = flag_gems.runtime.dispatch.selection.select(exclusions.names_to_exclude([name]), None)
        assert selected == {key for key in keys_of(name) if "::" not in key}, name


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["verify", "sofmax"], "The nearest match is 'softmax'"),
        (["verify", "neg,sofmax"], "no op or family is called 'sofmax'"),
        (["verify", "train.py"], "flag-gems verify -- train.py"),
        (["verify", "--dtypes", "float33"], "no op has the dtype 'float33'"),
        (["verify", "sin", "-j", "0"], "--jobs must be positive"),
        (["verify", "--times", "2"], "--times is for a script"),
        (["verify", "--quick", "--", "script.py"], "--quick is for the suite"),
        (["verify", "-o", "absent/x.yaml"], "there is no folder"),
        (["verify", "-o", "broken.yaml"], "unknown key 'other'"),
        (["verify", "--"], "a script must follow"),
        (["verify", "--", "absent.py"], "absent.py"),
        (["run"], "run needs a script"),
        (["run", "absent.py"], "there is no script absent.py"),
        (["run", "sh", "train.sh"], "is a Python script: flag-gems run /"),
        (["run", "python3", "script.py"], "leave out 'python3': flag-gems run script.py"),
        (["verify", "--", "torchrun", "script.py"], "torchrun [its options] -m flag_gems verify -- script.py"),
        (["run", "--exclude", "absent.yaml", "script.py"], "absent.yaml"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    script("other: 1", "broken.yaml"), script("")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err and not Path("flag_gems_exclude.yaml").exists()


def test_a_script_is_verified(capsys):
    name = script("""
        import os, sys, torch, flag_gems
        os.makedirs("elsewhere", exist_ok=True), os.chdir("elsewhere")
        torch.ones(3, 4, device=flag_gems.device).t().mul_(3).cos()
        os.chdir("..")
        sys.exit(int(sys.argv[2]))
    """)
    assert main(["verify", "--", name, "--quick", "0"]) == 0
    assert "all agree with stock" in capsys.readouterr().err and not Path("flag_gems_exclude.yaml").exists()
    sys.path.insert(0, "")
    with faulty.spoiled("mul_.Tensor", 1.5):
        assert main(["verify", "--policy", "triton", "--", name, "--", "0"]) == 1
        assert "mul disagrees with stock in mul_.Tensor(<float32[4, 3] strides [1, 4]" in capsys.readouterr().err
        assert main(["verify", "--", name, "-h", "7"]) == 7
        assert left_to_stock("flag_gems_exclude.yaml") == keys_of("mul")
        assert main(["verify", "--exclude", "flag_gems_exclude.yaml", "--", name, "", "0"]) == 0


@pytest.mark.interpreter
def test_a_wrong_op_in_a_child_process_counts(capsys):
    name = script("""
        import multiprocessing, torch
        child = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(3).sin())
        child.start()
        child.join()
    """)
    with faulty.spoiled("sin", 2.0):
        assert main(["verify", "-o", "found.yaml", "--", name]) == 1
    assert "now excludes sin" in capsys.readouterr().err and left_to_stock("found.yaml") == keys_of("sin")


def test_threads_and_processes_that_outlive_a_script_are_verified(python, device):
    script(
        f"""
        import concurrent.futures, multiprocessing, threading, time, torch
        def late(op):
            time.sleep(0.5)
            op(torch.ones(100, device={device!r}))
        if {device!r} == "cpu":
            multiprocessing.get_context("fork").Process(target=late, args=[torch.cos]).start()
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(int)
        threading.Thread(target=lambda: (threading.main_thread().join(), late(torch.sin))).start()
    """,
        "late.py",
    )
    done = python(
        f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import faulty
        from flag_gems.cli import main
        with faulty.spoiled("sin", 2.0), faulty.spoiled("cos", 2.0):
            assert main(["verify", "--include", "sin,cos", "--policy", "triton", "--", "late.py"]) == 1
        """
    )
    assert f"now excludes {'cos, ' * (device == 'cpu')}sin" in done.stderr
    assert "ours" not in Path("flag_gems_exclude.yaml").read_text()  # no value from the user's tensors


def test_saved_tensors_are_announced_and_private(capsys, device, tmp_path):
    x = torch.randn(100, device=device)
    with faulty.spoiled("sin", 2.0), flag_gems.only_enable(include=["sin"], policy="triton"), flag_gems.verify():
        x.sin()
    [file] = (tmp_path / "verify").iterdir()
    assert f"saved the tensors of this sin call in {file}" in capsys.readouterr().err
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)


_WHO_AM_I = (
    "import sys; print(sys.argv, __name__, __file__, sys.path[0], sys.modules[__name__].__dict__ is globals())\n"
)


@pytest.mark.parametrize(
    "ending", ["", "sys.exit(3)", "sys.exit('why')", "sys.exit(None)", "raise ValueError('mine')", "print("]
)
@pytest.mark.parametrize("command", [["app/script.py"], ["-m", "app.script"], ["app"]], ids=" ".join)
def test_a_script_runs_as_under_python(command, ending, capsys, monkeypatch):
    for name in ("app/script.py", "app/__main__.py"):
        script(_WHO_AM_I + ending, name)
    monkeypatch.delitem(sys.modules, "app", raising=False)
    path, *args = [*command, "-x", "--", "a b"]
    expected = subprocess.run([sys.executable, "-S", path, *args], capture_output=True, text=True)
    before = sys.argv[:], sys.path[:], sys.modules["__main__"]
    assert run_script(path, args) == expected.returncode
    printed = capsys.readouterr()
    assert printed.out == expected.stdout and printed.err.splitlines()[-1:] == expected.stderr.splitlines()[-1:]
    assert "flag_gems" not in printed.err and (sys.argv, sys.path, sys.modules["__main__"]) == before


def test_run_selects_ops_and_prints_stats_at_exit(capsys, monkeypatch):
    at_exit = []
    monkeypatch.setattr(atexit, "register", at_exit.append)
    name = script("""
        import sys, torch, flag_gems
        torch.ones(3, device=flag_gems.device).sin().cos().exp()
        print(sys.argv[1:], "the command's folder" in sys.path)
        sys.exit(5)
    """)
    assert main(["run", "--stats", "--include", "sin,cos", name, "--stats", "--", "--pol", "-m"]) == 5
    assert capsys.readouterr().out == "['--stats', '--', '--pol', '-m'] False\n"
    at_exit[-1]()
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()[2:]] == ["cos", "sin", "total"]


def test_run_reaches_spawned_processes():
    name = script("""
        import multiprocessing

        def work():
            import torch, flag_gems
            torch.ones(3, device=flag_gems.device).sin()

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
            print("status", child.exitcode)
    """)
    done = subprocess.run([sys.executable, "-m", "flag_gems", "run", "--stats", name], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "status 0\n") and "\nsin " in done.stderr
