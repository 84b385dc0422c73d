"""Builds users' source and object files into a cached shared library."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flag_gems.runtime.replay.native.build import BuildError, cached_library, cxx_compiler

INCLUDE_DIR = Path(__file__).parent  # holds gems_extern.h

_SUFFIXES = (".cu", ".cc", ".cpp", ".cxx", ".o")
_DEFAULTS = {"-O": "-O3", "-std": "-std=c++17"}
_NAMES_AN_ARCH = re.compile(r"(-arch|--gpu-architecture|-gencode|--generate-code)\b")
_OUTPUT_OPTIONS = ("-o", "-MF", "-MT", "-MQ")  # each takes the next word
_WRITES_A_RULE = re.compile(r"-(MM?D|MP|M[FTQ].+|Wp,-MM?D,.+)")


def needs_nvcc(file: Path) -> bool:
    return file.suffix == ".cu" or (file.suffix == ".o" and b"__cudaRegisterFatBinary" in file.read_bytes())


def check_files(files: Sequence[Path]) -> None:
    if not files:
        raise ValueError("no file was given")
    for file in files:
        if file.suffix not in _SUFFIXES:
            raise ValueError(f"{file}: a kernel's file must end in one of {', '.join(_SUFFIXES)}")
        if not file.is_file():
            raise FileNotFoundError(f"{file}: there is no such file")


def build(files: Sequence[Path], flags: Sequence[str], target: str | None) -> Path:
    """The library of `files`, cached by them, their headers, the flags, the files in those, and the compiler."""
    flags = _without_outputs(flags)
    if any(map(needs_nvcc, files)):
        compiler, defaults = _nvcc(), ["-Xcompiler=-fPIC", *_arch_flags(flags, target)]
    else:
        compiler, defaults = cxx_compiler(), ["-fPIC"]
    defaults += [value for option, value in _DEFAULTS.items() if not any(flag.startswith(option) for flag in flags)]
    command = [*compiler, *defaults, f"-I{INCLUDE_DIR}"]
    inputs = [*files, *_files_in(flags)]
    for source in files:
        if source.suffix != ".o":
            inputs += _dependencies(_run([*command, "-M", str(source), *flags], source))
    host = platform.node() if any("native" in flag for flag in flags) else ""  # -march=native, -arch=native
    identity = [_version(*compiler), platform.machine(), host, *platform.libc_ver(), defaults, list(flags)]

    def make(output: Path) -> None:
        # The flags come last, since a library has to follow the files that need it.
        _run([*command, "-shared", *map(str, files), *flags, "-o", str(output)], files[0])
        if not output.exists():
            raise BuildError(f"{files[0]}: {compiler[0]} wrote no library. Do the flags stop it before linking?")

    return cached_library("extern", re.sub(r"\W", "_", files[0].stem, flags=re.ASCII)[:40], identity, inputs, make)


def _without_outputs(flags: Sequence[str]) -> list[str]:
    """Flags from a build system would send the list of headers to a file, and the cache would miss a change in one."""
    kept, words = [], iter(flags)
    for word in words:
        if word in _OUTPUT_OPTIONS:
            next(words, None)
        elif not _WRITES_A_RULE.fullmatch(word):
            kept.append(word)
    return kept


def _nvcc() -> list[str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    for candidate in (*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"):
        if found := shutil.which(candidate):
            return [found]
    raise BuildError("found no nvcc: put it on PATH, or set CUDA_HOME")


def _arch_flags(flags: Sequence[str], target: str | None) -> list[str]:
    if not target or not target.startswith("sm_") or any(_NAMES_AN_ARCH.match(flag) for flag in flags):
        return []
    number = target[3:] + ("a" if int(target[3:]) >= 90 else "")  # with the instructions of that GPU alone
    return [f"-gencode=arch=compute_{number},code=sm_{number}"]


def _files_in(flags: Sequence[str]) -> list[Path]:
    """The files that the flags name, outright or as static libraries."""
    folders = [flag[2:] for flag in flags if flag.startswith("-L")]
    archives = [f"{folder}/lib{flag[2:]}.a" for flag in flags if flag.startswith("-l") for folder in folders]
    return [Path(each) for each in (*flags, *archives) if os.path.isfile(each)]


def _dependencies(rule: str) -> list[Path]:
    """From a rule in make's syntax."""
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " "))
    names = [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
    return [Path(name) for name in names[1:] if os.path.isfile(name)]


@functools.cache
def _version(*compiler: str) -> str:
    return _run([*compiler, "--version"], Path(compiler[0]))


def _run(command: list[str], subject: Path) -> str:
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip() or f"exit status {done.returncode}"
        raise BuildError(f"building {subject} failed:\n{said}\nThe command was: {shlex.join(command)}")
    return os.fsdecode(done.stdout)
