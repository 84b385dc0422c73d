"""Builds shared libraries once for all the processes that share a cache: the native replay, and users' kernels."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from flag_gems.runtime.adapters import torch_private
from flag_gems.runtime.concurrency.cores import cores
from flag_gems.runtime.observe import notices
from flag_gems.runtime.storage.files import write_whole

Make = Callable[[Path], None]  # writes a library to the path, or raises `BuildError`

_HERE = Path(__file__).parent
_SOURCES = sorted(_HERE.glob("*.cpp"), key=lambda each: (each.stem != "replay", each))  # the slowest first
_TORCH = Path(torch.__file__).parent
_FLAGS = (
    *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden", "-w", "-pipe"),
    "--param=ggc-min-heapsize=1048576",  # GCC then never stops to collect garbage, at 15% more memory
    "-fno-access-control",  # for stock.h
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}",
)


class BuildError(RuntimeError):
    """A library could not be compiled or loaded."""


def cache_root() -> Path:
    chosen = os.environ.get("FLAGGEMS_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else default_cache_root()


def default_cache_root() -> Path:
    try:
        return Path.home() / ".flaggems"
    except RuntimeError:  # as in a container that runs under a user id without an account
        folder = _temporary_folder()
        notices.warn_once(
            "no home", f"there is no home directory, so {folder} serves until exit. Set FLAGGEMS_CACHE_DIR"
        )
        return folder


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="flag_gems_")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def library_for(driver_source: Path, jobs: int | None = None) -> Path:
    """The path of the native replay, built against the installed PyTorch by `jobs` compilers at a time."""
    make = functools.partial(_compile, driver_source, jobs or cores())
    return cached_library("native", "replay", *_replay_inputs(driver_source), make)


def find_library(driver_source: Path) -> Path | None:
    """The native replay, or None if it is yet to be built into the cache. Raises `BuildError` without a compiler."""
    found = _intact(cache_root() / "native", _stem("replay", *_replay_inputs(driver_source)))
    if not found:
        cxx_compiler()
    return found


def _replay_inputs(driver_source: Path) -> tuple[object, list[Path]]:
    identity = [torch.__version__, torch.version.git_version, platform.machine(), *platform.libc_ver(), *_FLAGS]
    return identity, [*_SOURCES, *sorted(_HERE.glob("*.h")), driver_source]


def _stem(name: str, identity: object, inputs: Iterable[Path]) -> str:
    return f"{name}-" + _digest(repr(identity).encode() + b"".join(each.read_bytes() for each in inputs))


def is_cache_writable() -> bool:
    with contextlib.suppress(OSError):
        (cache_root() / "native").mkdir(parents=True, exist_ok=True)
    return os.access(cache_root() / "native", os.W_OK)


def cached_library(kind: str, name: str, identity: object, inputs: Iterable[Path], make: Make) -> Path:
    """The library that `make` writes, cached by `identity` and the content of `inputs`, in the folder `kind`.

    If the cache cannot be written, the library lasts only as long as the process.
    """
    stem = _stem(name, identity, inputs)
    try:
        folder = cache_root() / kind
        return _intact(folder, stem) or _build_once(folder, stem, make)
    except OSError:
        return _build_once(_temporary_folder(), stem, make)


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


def _compile(driver_source: Path, jobs: int, output: Path) -> None:
    """The sources side by side. Each includes as few of PyTorch's headers as it can, since those take most time."""
    compiler = [*cxx_compiler(), *_FLAGS]
    print("flag_gems: building the native replay for this PyTorch, once (about 10 s)", file=sys.stderr, flush=True)
    objects = {source: output.with_name(f"{at}.o") for at, source in enumerate([*_SOURCES, driver_source])}
    headers = [f"-I{_HERE}", f"-I{_TORCH / 'include'}"]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(_run, ([*compiler, *headers, "-xc++", "-c", each, "-o", made] for each, made in objects.items())))
    libraries = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-ldl"]
    _run([*compiler, "-shared", *objects.values(), "-o", output, *libraries])
    if not output.exists():
        raise BuildError(f"{compiler[0]} wrote no library")


def _run(command: list[Any]) -> None:
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        errors = [line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line]
        cause = errors[0].strip() if errors else f"exit status {done.returncode}"
        raise BuildError(f"{command[0]} failed, and has to support C++20: {cause}")
