"""Builds shared libraries once for all the processes that share a cache: the native replay, and users' kernels."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from flag_gems.runtime import torch_private
from flag_gems.runtime.files import write_whole

Make = Callable[[Path], None]  # writes a library to the path, or raises `BuildError`

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_FLAGS = (
    *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
    "-fno-access-control",  # for `current_kernel` in replay.cpp
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}",
)


class BuildError(RuntimeError):
    """A library could not be compiled or loaded."""


def cache_root() -> Path:
    return Path(os.environ.get("FLAGGEMS_CACHE_DIR") or "~/.flaggems").expanduser()


def library_for(driver_source: Path) -> Path:
    """The path of the native replay, built against the installed PyTorch."""
    sources = [*sorted(_HERE.glob("*.cpp")), *sorted(_HERE.glob("*.h")), driver_source]
    identity = [torch.__version__, torch.version.git_version, platform.machine(), *platform.libc_ver(), *_FLAGS]
    return cached_library("native", "replay", identity, sources, lambda output: _compile(driver_source, output))


def cached_library(kind: str, name: str, identity: object, inputs: Iterable[Path], make: Make) -> Path:
    """The library that `make` writes, cached by `identity` and the content of `inputs`, in the folder `kind`.

    If the cache cannot be written, the library lasts only as long as the process.
    """
    stem = f"{name}-" + _digest(repr(identity).encode() + b"".join(each.read_bytes() for each in inputs))
    try:
        folder = cache_root() / kind
        return _intact(folder, stem) or _build_once(folder, stem, make)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="flag_gems_"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _build_once(folder, stem, make)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _intact(folder: Path, stem: str) -> Path | None:
    """A library's name ends with the digest of its content, because loading a damaged one can kill the process."""
    return next((file for file in folder.glob(f"{stem}-*.so") if file.stem.endswith(_digest(file.read_bytes()))), None)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases the lock if its holder dies."""
    import fcntl

    with path.open("a") as file:
        with contextlib.suppress(OSError):  # on a file system without locks, each process builds for itself
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _build_once(folder: Path, stem: str, make: Make) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / f"{stem}.lock"):
        if built := _intact(folder, stem):
            return built
        with tempfile.TemporaryDirectory(prefix="flag_gems_") as scratch:
            output = Path(scratch, "library.so")
            make(output)
            content = output.read_bytes()
        library = folder / f"{stem}-{_digest(content)}.so"
        write_whole(library, content)
        return library


def cxx_compiler() -> list[str]:
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]:
        words = shlex.split(command)
        if words and shutil.which(words[0]):
            return words
    raise BuildError(f"found no C++ compiler ({os.environ.get('CXX') or 'g++, c++ or clang++'})")


def _compile(driver_source: Path, output: Path) -> None:
    compiler = cxx_compiler()
    print("flag_gems: building the native replay for this PyTorch, once (about 15 s)", file=sys.stderr, flush=True)
    # One translation unit, since most of the time goes into PyTorch's headers.
    driver = ["-include", str(driver_source)]
    paths = [f"-I{_HERE}", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
    command = [*compiler, *_FLAGS, *paths, *driver, str(_HERE / "replay.cpp"), "-o", str(output)]
    done = subprocess.run([*command, "-ltorch_cpu", "-lc10", "-ldl"], capture_output=True, text=True)
    if done.returncode or not output.exists():
        errors = [line for line in done.stderr.splitlines() if "error" in line] or [f"exit status {done.returncode}"]
        raise BuildError(f"{compiler[0]} failed, and has to support C++20: {errors[0].strip()}")
