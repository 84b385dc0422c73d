import os
import subprocess
import sys

import pytest
import torch

import flag_gems
from flag_gems.cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line[0] != " ")
    assert rows["vendor"] == f"{flag_gems.vendor_name} (GEMS_VENDOR)"
    assert rows["launcher"].split()[0] in ("python", "native") and "flag_gems.ops" in rows["layers"]


def test_demo():
    environment = {name: value for name, value in os.environ.items() if name != "GEMS_VENDOR"}
    done = subprocess.run([sys.executable, "-m", "flag_gems", "demo"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The two agree" in done.stdout and "\nmm " in done.stdout
    assert ("times mean nothing" in done.stdout) == (not torch.cuda.is_available())


@pytest.mark.parametrize("words", ["a.py -j 2 -- --steps 3", "-j 2 a.py -- --steps 3", "-j 2 -- a.py --steps 3"])
def test_options_may_come_between_a_script_and_its_arguments(words, monkeypatch):
    monkeypatch.setattr("flag_gems.cli.warmup.run", lambda arguments: (arguments.what, arguments.jobs))
    assert main(["warmup", *words.split()]) == (["a.py", "--steps", "3"], 2)
    with pytest.raises(SystemExit):
        main(["warmup", "--mistyped", *words.split()])


def test_bench_lists_its_names_and_refuses_others(capsys):
    assert main(["bench", "--list"]) == 0
    assert "softmax" in capsys.readouterr().out
    assert main(["bench", "sofmax"]) == 2
    assert "no benchmark is called 'sofmax'" in capsys.readouterr().err


@pytest.mark.interpreter
def test_bench_does_not_time_the_interpreter(capsys):
    assert main(["bench", "softmax"]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_assert_close():
    x = torch.ones(3)
    flag_gems.testing.assert_close(x + 5e-4, x.double(), torch.float32, reduce_dim=10)
    flag_gems.testing.assert_equal(x * torch.nan, x * torch.nan, equal_nan=True)
    for result, dtype in ((x + 5e-4, None), (x, torch.float16)):
        with pytest.raises(AssertionError):
            flag_gems.testing.assert_close(result, x, dtype)
