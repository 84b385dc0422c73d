"""A plan: the data that every back end replays.

A plan refers to its operands by index. The call's tensors, numbers and generator come first, in the order of the
schema, with lists flattened and `None` skipped. The plan's own buffers follow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from flag_gems.runtime.declines import Decline
from flag_gems.runtime.planning.operands import Guard, Shape, TensorSpec

if TYPE_CHECKING:
    from flag_gems.runtime.devices.driver import LoadedKernel

# Where a kernel parameter comes from. A parameter is the pair (source, a).
POINTER = 0  # the TensorSpec `a`
INTEGER = 1  # the constant `a`
FLOAT = 2  # the constant `a`, as float64
NUMBER_AS_INTEGER = 3  # the number with operand index `a`
NUMBER_AS_FLOAT = 4
RANDOM = 5  # word `a` of the reserved generator state
DESCRIPTOR = 6  # the Descriptor `a`

Parameter = tuple[int, Any]


class Launch(NamedTuple):
    kernel: LoadedKernel
    grid: tuple[int, int, int]
    parameters: list[Parameter]  # flat, without compile-time constants
    scratch: TensorSpec | None  # global memory that the compiler asked for


class Overlap(NamedTuple):
    """Two operands whose memory must be disjoint, or else, if `may_coincide`, start at the same address."""

    written: int
    written_bytes: int
    other: int
    other_bytes: int
    may_coincide: bool


class Extent(NamedTuple):
    """The memory of one tensor of an op that writes a list. A written extent must be disjoint from all the others."""

    operand_index: int
    bytes: int
    is_written: bool
    group: int  # the exception: tensors of one group may start at the same address


class Resize(NamedTuple):
    operand_index: int
    shape: Shape
    strides: Shape


class Plan:
    """What to do for every call that has the same key and passes `guards` and `ambient`.

    Exactly one of three things: hand the call to stock (`decline`); give an empty `out=` tensor its size and look
    the call up again (`resize`); or allocate, launch and return.
    """

    __slots__ = (
        "guards",
        "ambient",
        "decline",
        "resize",
        "device_index",
        "overlaps",
        "extents",
        "buffers",
        "random",
        "launches",
        "bumps",
        "results",
        "is_transient",
    )

    def __init__(self, guards: list[Guard], ambient: dict[str, Any], device_index: int) -> None:
        self.guards = guards
        self.ambient = ambient  # the settings that the planner read, by their names in `ambient.READERS`
        self.device_index = device_index
        self.decline: Decline | None = None
        self.resize: Resize | None = None
        self.overlaps: list[Overlap] = []
        self.extents: list[Extent] = []
        self.buffers: list[TensorSpec] = []
        self.random: tuple[int, int] | None = (
            None  # the generator's operand index (-1: the default) and how far to advance it
        )
        self.launches: list[Launch] = []
        self.bumps: list[int] = []  # operands whose version counter the dispatcher does not move by itself
        self.results: tuple[Any, ...] = ()  # for each return: a TensorSpec, a list of them, an int or None
        self.is_transient = False  # made after a failure that may not recur, so it is not cached
