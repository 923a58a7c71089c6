"""How threads share a chain of stages, with no return to Python or to a thread pool between them.

Every member runs the same code, and each stage is a loop:

    while take(member, rows, grain):
        row = taken(member)

The tasks of all stages are numbered through. Whoever is free draws the next number, and starts on it once the stages
before are done. So nobody waits for a member that is late, and no result depends on who computed it.

A task must not allocate. If it raised, it would never be done, and the other members would wait for it for ever.
"""

import threading
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from parley.engines.kernels.contention import TeamSizer
from parley.engines.kernels.pointers import I32, I64, at, call
from parley.engines.kernels.target import ARM, kernel

# A team is an array of counters, whose rows are two cache lines apart. These are its rows.
DRAWN = 0  # how many tasks have been drawn
DONE = 1  # how many are done
MEMBERS = 2  # from here on, one row for each member

# The columns of a member's row.
TASK = 0  # the task that it drew last
STAGE_START = 1  # the first task of the stage that it is in
ITEM = 2  # the item that it is working on
ITEMS_END = 3  # where its task's items end, or 0 if it has not started that task

MAX_MEMBERS = numba.config.NUMBA_NUM_THREADS
MAX_SPINS = 2048  # some tens of microseconds. After that, whoever is waited for has probably lost its core


class Member(NamedTuple):
    """One thread of a team."""

    team: np.ndarray
    number: np.int64


_per_thread = threading.local()


def use_threads(count: int) -> None:
    """Set how many cores the calling thread's kernels use, as long as other work leaves them free."""
    _per_thread.sizer = TeamSizer(min(count, MAX_MEMBERS))


def new_team() -> np.ndarray:
    """A team with a member for each of the calling thread's cores."""
    if sizer := getattr(_per_thread, "sizer", None):
        sizer.update()
    return np.zeros((MEMBERS + numba.get_num_threads(), 16), np.int64)


@kernel()
def size_of(team: np.ndarray) -> int:
    return len(team) - MEMBERS


@kernel()
def assemble(team: np.ndarray) -> int:
    """Reset the counters. Returns how many members there are."""
    for row in range(len(team)):
        for column in range(team.shape[1]):
            team[row, column] = 0
    return size_of(team)


@kernel()
def join(team: np.ndarray, number: int) -> None:
    """Draw this member's first task."""
    team[MEMBERS + number, TASK] = _increment(at(team, (DRAWN, 0)))


@kernel()
def take(member: Member, count: int, grain: int) -> bool:
    """Move on to one of a stage's `count` items, if any is left. A task is `grain` of them."""
    team = member.team
    own = team[MEMBERS + member.number]
    own[ITEM] += 1
    if own[ITEM] < own[ITEMS_END]:
        return True
    if own[ITEMS_END]:  # it has just finished a task
        _increment(at(team, (DONE, 0)))
        own[TASK] = _increment(at(team, (DRAWN, 0)))
        own[ITEMS_END] = 0
    own[ITEM] = (own[TASK] - own[STAGE_START]) * grain
    if own[ITEM] >= count:  # its task belongs to a later stage
        own[STAGE_START] += (count + grain - 1) // grain
        return False

    # Wait until every task of the earlier stages is done.
    spins = 0
    while _read(at(team, (DONE, 0))) < own[STAGE_START]:
        spins += 1
        _pause(spins > MAX_SPINS)
    own[ITEMS_END] = min(count, own[ITEM] + grain)
    return True


@kernel()
def take_row(member: Member, rows: int) -> bool:
    """`take`, with about four tasks for each member."""
    return take(member, rows, 1 + rows // (4 * size_of(member.team)))


@kernel()
def taken(member: Member) -> int:
    """The item that `take` moved on to. It is not returned, because Numba miscompiles `:=` in a loop's condition."""
    return member.team[MEMBERS + member.number, ITEM]


@intrinsic
def _increment(_: Any, counter: Any) -> Any:
    """Add 1 atomically, and return the value before."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], I64(1), "acq_rel")

    return types.int64(counter), build


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(counter), build


@intrinsic
def _pause(_: Any, yield_core: Any) -> Any:
    """One turn of a spin-wait."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        with builder.if_then(args[0]):
            call(builder, "sched_yield", I32)
        if not ARM:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(types.boolean), build
