"""Waiting for room on a server that answers 429."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from parley.client.errors import ClientError

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 8.0


class WaitingLine:
    """The calls of one client, to one model, that have been refused.

    With backoff alone, the threads that have places would take them again at once, and the others would never get one.
    So a call that ends hands its place to the oldest that waits, and new calls queue behind those.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}  # by ticket

    @asynccontextmanager
    async def admitted(self, attempt: Callable[[], Awaitable[T]]) -> AsyncIterator[T]:
        """The result of the first attempt that is not `overloaded`. Its place is taken to last until the exit."""
        result = await self._get_in(attempt)
        try:
            yield result
        finally:
            if self._waiting:
                self._waiting.pop(min(self._waiting)).set_result(None)

    async def _get_in(self, attempt: Callable[[], Awaitable[T]]) -> T:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._max_wait
        ticket = next(self._tickets)
        if self._waiting:
            await self._wait(ticket, min(FIRST_PAUSE_SECONDS, self._max_wait))
        backoff = FIRST_PAUSE_SECONDS
        while True:
            try:
                return await attempt()
            except ClientError as error:
                left = deadline - clock()
                if error.code != "overloaded" or error.retry_seconds >= left:
                    raise
                pause = max(error.retry_seconds, backoff) * random.uniform(1, 1.25)
            await self._wait(ticket, min(pause, left))
            backoff = min(2 * backoff, MAX_PAUSE_SECONDS)

    async def _wait(self, ticket: int, seconds: float) -> None:
        called = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = called
        try:
            await asyncio.wait([called], timeout=seconds)
        finally:
            self._waiting.pop(ticket, None)
