"""Leaves a core out of the team for as long as other work keeps taking it.

A thread that loses its core in mid-task holds up its whole team. Beside one busy process, two threads on two cores
are half as fast as one. No result depends on a team's size, so the size may follow the machine's load.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from parley.engines.kernels.pointers import I64, call
from parley.engines.kernels.target import ARM, kernel

WINDOW_SECONDS = 0.25  # longer than the burst that a crowd of requests makes as it arrives
MAX_HOLD_SECONDS = 2.0  # before a core is tried again
MAX_STALLED_SHARE = 0.4  # of the time. Past it, one thread is as fast as two. One busy process makes it 0.5

_SYS_GETTID = 178 if ARM else 186


def seconds_waited() -> dict[int, float]:
    """How long each thread of the caller's team has waited for a core so far, by its id. Only Linux tells."""
    if sys.platform != "linux":
        return {}
    waited = {}
    for thread in _thread_ids(numba.get_num_threads()).tolist():
        with suppress(OSError):
            _, nanoseconds, _ = Path(f"/proc/self/task/{thread}/schedstat").read_text().split()
            waited[thread] = int(nanoseconds) / 1e9
    return waited


class TeamSizer:
    """Sets the number of threads of the one thread that calls it."""

    def __init__(
        self,
        max_size: int,
        read_waits: Callable[[], dict[int, float]] = seconds_waited,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_size = max_size
        self._read_waits = read_waits
        self._clock = clock
        self._hold_seconds = WINDOW_SECONDS
        self._hold_end = 0.0
        self._start_window(max_size)

    def update(self) -> None:
        """Before each piece of work. It does something only once in a window."""
        now = self._clock()
        if now - self._window_start < WINDOW_SECONDS:
            return
        size = self._size
        # Idle time counts too, so a little work that was held up takes no core from the next.
        waited = sum(total - self._waits.get(thread, total) for thread, total in self._read_waits().items())
        if size > 1 and waited / (now - self._window_start) > MAX_STALLED_SHARE:
            size -= 1
            self._hold_end = now + self._hold_seconds
            self._hold_seconds = min(2 * self._hold_seconds, MAX_HOLD_SECONDS)
        elif size == self._max_size:
            self._hold_seconds = WINDOW_SECONDS
        elif now >= self._hold_end:
            rested = now - self._window_start > MAX_HOLD_SECONDS
            size = self._max_size if rested else size + 1
        self._start_window(size)

    def _start_window(self, size: int) -> None:
        self._size = size
        numba.set_num_threads(size)
        self._waits = self._read_waits()
        self._window_start = self._clock()


@intrinsic
def _thread_id(_: Any) -> Any:
    return types.int64(), lambda _context, builder, _signature, _args: call(builder, "syscall", I64, I64(_SYS_GETTID))


@kernel(parallel=True)
def _thread_ids(count: int) -> np.ndarray:
    ids = np.empty(count, np.int64)
    for number in numba.prange(count):
        ids[number] = _own_id(number)
    return ids


@kernel()
def _own_id(_number: int) -> int:
    """Without an argument that changes, Numba would move the call out of the loop."""
    return _thread_id()
