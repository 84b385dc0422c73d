"""Building the native replay, and what it asks of a vendor."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flag_gems import vendors
from flag_gems.runtime.replay.native import build

DRIVER = Path(vendors.__path__[0], "interpreter", "launch.cpp")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A stand-in compiler and an empty cache. Returns how many builds there have been."""
    compiler = tmp_path / "compiler.py"
    compiler.write_text(
        "import os, sys, time\n"
        f"open({str(tmp_path / 'count')!r}, 'a').write('x' * ('-shared' in sys.argv))\n"
        "open(sys.argv[sys.argv.index('-o') + 1], 'w').write('library')\n"
        "time.sleep(0.15)\n"
        "if os.environ.get('DIE'): os.kill(os.getpid(), 9)\n"
    )
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "count").read_text())


@pytest.mark.filterwarnings("ignore:This process.*fork")
def test_eight_processes_build_once(builds, capfd):
    with concurrent.futures.ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        paths = set(pool.map(build.library_for, [DRIVER] * 8))
    assert builds() == 1 and [path.read_text() for path in paths] == ["library"]
    assert capfd.readouterr().err.count("building the native replay") == 1


def test_an_interrupted_build_leaves_nothing_to_load(builds, monkeypatch):
    monkeypatch.setenv("DIE", "1")
    with pytest.raises(build.BuildError):
        build.library_for(DRIVER)
    assert not list(build.cache_root().rglob("*.so"))
    monkeypatch.delenv("DIE")
    assert build.library_for(DRIVER).read_text() == "library"


def test_a_damaged_library_is_rebuilt(builds):
    build.library_for(DRIVER).write_text("libr")
    assert build.library_for(DRIVER).read_text() == "library" and builds() == 2


def test_a_cache_that_cannot_be_written_is_passed_over(builds):
    build.cache_root().write_text("a file where the folder should be")
    assert build.library_for(DRIVER).read_text() == "library"


def test_another_torch_gets_its_own_build(builds, monkeypatch):
    first = build.library_for(DRIVER)
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert build.library_for(DRIVER) != first and first.exists()


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_gpu_launch_functions_compile(vendor):
    includes = [f"-I{Path(build.__file__).parent}", f"-I{Path(torch.__file__).parent / 'include'}"]
    source = Path(vendors.__path__[0], vendor, "launch.cpp")
    done = subprocess.run(
        [os.environ.get("CXX", "g++"), "-std=c++20", "-fsyntax-only", *includes, source], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_without_a_compiler_the_python_replay_runs(python, tmp_path):
    code = """
        import os, warnings, pytest, torch, flag_gems
        from flag_gems.runtime.backend import get_backend_state
        from flag_gems.runtime.dispatch.overrides import get_overrides
        get_backend_state().driver.prefers_native = True
        for name, message in [("native", "found no C\\\\+\\\\+ compiler"), ("cpp", "python, native")]:
            os.environ["GEMS_LAUNCHER"] = name
            with pytest.raises((RuntimeError, ValueError), match=message):
                flag_gems.enable()
        del os.environ["GEMS_LAUNCHER"]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            flag_gems.enable(), flag_gems.enable()
        assert [str(each.message).count("found no C++ compiler") for each in caught] == [1]
        assert get_overrides().launcher.name == "python"
        assert torch.ones(2, device=flag_gems.device).neg().tolist() == [-1, -1] and flag_gems.stats()["neg"].triton
    """
    python(code, CXX="no-such-compiler", FLAGGEMS_CACHE_DIR=tmp_path)


def test_an_untested_launch_convention_is_refused(monkeypatch):
    from flag_gems.runtime.adapters import triton_private
    from flag_gems.runtime.backend import get_backend_state
    from flag_gems.runtime.replay.native.launcher import native_library

    monkeypatch.setattr(get_backend_state().driver, "native_table", lambda: None)
    monkeypatch.setattr(triton_private, "VERSION", (9, 1))
    with pytest.raises(build.BuildError, match="Triton 9.1"):
        native_library(get_backend_state().driver)


@pytest.mark.interpreter
def test_the_device_guard_and_the_stream_with_a_recording_launcher(python):
    code = """
        import pytest, torch, flag_gems
        from flag_gems.runtime.backend import get_backend_state
        from flag_gems.vendors.interpreter.native import NativeTable

        class Recording(NativeTable):
            current, launches = 3, []

            def exchange_device(self, device):
                before, self.current = self.current, device
                return before

            def current_stream(self, device):
                return 1000 + device

            def launch(self, words, grid, stream, parameters):
                self.launches.append((self.current, stream, grid[:3]))
                return super().launch(words, grid, stream, parameters)

        driver = get_backend_state().driver
        driver.table = table = Recording(driver)
        x, weight, far = torch.ones(5), torch.ones(2, 4), torch.tensor([7])
        with flag_gems.only_enable(include=["neg", "embedding"]):
            assert x.neg().tolist() == x.neg().tolist() == [-1] * 5
            assert table.launches == [(x.get_device(), 1000 + x.get_device(), [1, 1, 1])] * 2 and table.current == 3
            with pytest.raises(RuntimeError, match="could not launch"):
                torch.embedding(weight, far)
            assert table.current == 3
    """
    python(code, GEMS_LAUNCHER="native")


def test_an_interrupt_while_planning_and_a_clean_exit(python):
    code = """
        import signal, time, pytest, torch, flag_gems
        from flag_gems.runtime.dispatch.registry import REGISTRY, Implementation

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

        def interrupted(*args):
            raise KeyboardInterrupt

        x = torch.ones(4, device=flag_gems.device)
        flag_gems.enable()
        REGISTRY.add("neg", "default", Implementation("test", interrupted))
        with pytest.raises(KeyboardInterrupt):
            x.neg()
            time.sleep(5)
        REGISTRY.remove("neg", "default", "test")
        assert x.neg().tolist() == [-1] * 4 and flag_gems.stats()["neg"].triton == 1

        class UsesAnOpAtExit:
            def __del__(self, x=x):
                x[:3].abs()

        kept = UsesAnOpAtExit()
    """
    assert "Exception" not in python(code, GEMS_LAUNCHER="native").stderr
