"""Runs on the accelerator if there is one, and in the interpreter if not."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

_FIND_VENDOR = "import flag_gems; print(flag_gems.vendor_name)"

if "GEMS_VENDOR" not in os.environ:
    # The vendor is fixed at import, so another process has to look.
    found = subprocess.run([sys.executable, "-c", _FIND_VENDOR], capture_output=True, text=True, check=True)
    os.environ["GEMS_VENDOR"] = found.stdout.strip().replace("None", "interpreter")

os.environ.setdefault("GEMS_COMPILE_WORKERS", "0")  # a test must know which kernel and which replay it runs

import torch  # noqa: E402

import flag_gems  # noqa: E402
from flag_gems.runtime.configs import store  # noqa: E402
from flag_gems.runtime.dispatch.overrides import get_overrides  # noqa: E402
from flag_gems.testing.suite import all_ops  # noqa: E402

torch.set_num_threads(1)
_no_results = tempfile.TemporaryDirectory()
store.cache_root = lambda: Path(_no_results.name)  # what was tuned on this machine would change the configs under test


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="fewer samples and dtypes")
    parser.addoption("--ref", choices=sorted({"cpu", flag_gems.device}), help="where to compute the float64 reference")
    parser.addoption("--dtypes", help="only these, such as float32,int64")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::flag_gems.runtime.observe.notices.KernelFailureWarning")
    config.addinivalue_line("markers", "gpu: needs an accelerator")
    config.addinivalue_line("markers", "interpreter: needs the interpreter")
    for op in all_ops().values():
        config.addinivalue_line("markers", f"{op.name.strip('_')}: tests of the op")
    for family in {op.family for op in all_ops().values()}:
        config.addinivalue_line("markers", f"{family}: tests of the family's ops")


def pytest_runtest_setup(item):
    interpreted = flag_gems.vendor_name == "interpreter"
    if item.get_closest_marker("gpu" if interpreted else "interpreter"):
        pytest.skip("needs an accelerator" if interpreted else "needs the interpreter")


@pytest.fixture(autouse=True)
def library_off():
    with flag_gems.disable():
        flag_gems.reset_stats()
        yield
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # after a fault every later test would fail; xdist reports this one and starts anew
            os._exit(1)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def replanned():
    get_overrides().forget_plans()
    yield
    get_overrides().forget_plans()


@pytest.fixture
def device():
    return flag_gems.device


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and returns it once it has exited cleanly. A variable given as None is unset."""

    def run(code, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        environment = {name: str(value) for name, value in {**os.environ, **variables}.items() if value is not None}
        done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    return run
