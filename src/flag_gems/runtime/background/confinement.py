"""Makes a forked process unable to change anything but its own memory, so that it may run the user's code again.

It can read files. It cannot write or remove one, start or signal a process, or reach a device or the network.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import resource
import struct
from pathlib import Path

_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column below, and its AUDIT_ARCH
_OPENAT, _CLONE, _CLONE3 = (257, 56), (56, 220), (435, 435)
_ALLOWED = dict(
    read=(0, 63), write=(1, 64), close=(3, 57), stat=(4, 79), fstat=(5, 80), lstat=(6, 79), lseek=(8, 62),
    mmap=(9, 222), mprotect=(10, 226), munmap=(11, 215), brk=(12, 214), rt_sigaction=(13, 134),
    rt_sigprocmask=(14, 135), rt_sigreturn=(15, 139), pread64=(17, 67), access=(21, 48), sched_yield=(24, 124),
    mremap=(25, 216), madvise=(28, 233), getpid=(39, 172), exit=(60, 93), uname=(63, 160), getcwd=(79, 17),
    readlink=(89, 78), gettid=(186, 178), futex=(202, 98), sched_getaffinity=(204, 123), getdents64=(217, 61),
    clock_gettime=(228, 113), exit_group=(231, 94), newfstatat=(262, 79), getrandom=(318, 278), statx=(332, 291),
    set_robust_list=(273, 99), rseq=(334, 293),
)  # fmt: skip
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, linux/seccomp.h, linux/sched.h and linux/prctl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _CLONE_FLAGS_AT, _OPEN_FLAGS_AT = 0, 4, 16, 32
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_CLONE_THREAD = 0x10000
_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2


def is_possible() -> bool:
    return platform.system() == "Linux" and platform.machine() in _MACHINES


def close_descriptors(kept: int) -> None:
    """The parent's pipes, sockets and locks must close when it closes them. Their numbers stay taken."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {kept, nowhere}:
        os.dup2(nowhere, descriptor)


def confine(kept: int) -> None:
    """For this thread and those that it starts. They can still write to `kept`. Raises `OSError` if it fails."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(name: str, *arguments: int) -> None:
        if getattr(libc, name)(*map(ctypes.c_ulong, arguments)):
            raise OSError(ctypes.get_errno(), name)

    close_descriptors(kept)
    with contextlib.suppress(OSError):  # if memory runs out, this process is killed before its parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    for span, access, *_ in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
        if access.endswith(b"s") and b"w" in access:  # as a tensor in shared memory, or a mapped file
            start, end = (int(each, 16) for each in span.split(b"-"))
            call("mprotect", start, end - start, mmap.PROT_READ)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    instructions = _filter()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    call("prctl", _SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program), 0, 0)


def _filter() -> list[tuple[int, int, int, int]]:
    """A seccomp program. An instruction is an opcode, how many to skip if true and if false, and an operand."""
    column, machine = _MACHINES[platform.machine()]
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, machine), refuse, (_LOAD, 0, 0, _NUMBER_AT)]
    for numbers in _ALLOWED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), allow]
    # Recognising a module needs a thread. The flags of clone3 cannot be read here, and without it libc calls clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3[column]), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)]
    program += [(_IF_EQUAL, 0, 2, _CLONE[column]), (_LOAD, 0, 0, _CLONE_FLAGS_AT), (_IF_ANY_BIT, 3, 4, _CLONE_THREAD)]
    program += [(_IF_EQUAL, 0, 3, _OPENAT[column]), (_LOAD, 0, 0, _OPEN_FLAGS_AT), (_IF_ANY_BIT, 1, 0, _WRITING)]
    return [*program, allow, refuse]
