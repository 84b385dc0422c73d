"""What a process tells its compile server. It appends to an unnamed file, so it never waits for the reader."""

from __future__ import annotations

import os
import pickle
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from flag_gems.runtime.planning.builder import Call

_LENGTH = struct.Struct("q")


class Planned(NamedTuple):
    """A call that Python has planned. The first of them follows a `Machine`."""

    key: str
    call: Call
    routes: bool
    settings: dict[str, Any]  # by their names in `ambient.READERS`
    has_backward: bool  # autograd was recording
    is_rehearsed: bool = False  # it is yet to be made


def encode(message: Any) -> bytes:
    content = pickle.dumps(message)
    return _LENGTH.pack(len(content)) + content


class Reader:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._offset = descriptor, 0

    def arrived(self) -> Iterator[Any]:
        """The messages that have been written whole since the last call."""
        while len(head := os.pread(self._descriptor, _LENGTH.size, self._offset)) == _LENGTH.size:
            (length,) = _LENGTH.unpack(head)
            content = os.pread(self._descriptor, length, self._offset + _LENGTH.size)
            if len(content) < length:
                return
            self._offset += _LENGTH.size + length
            yield pickle.loads(content)
