"""Between blocking code and coroutines. `Client`'s all run on one event loop, which has a thread of its own."""

import asyncio
import itertools
import os
import queue
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork does not copy the thread
_starting = threading.Lock()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """An interruption, as by Ctrl-C, cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


def iterate(items: AsyncGenerator[T]) -> Generator[T, None, None]:
    async def take() -> list[T]:
        async for item in items:
            return [item]
        return []

    while taken := run(take()):
        try:
            yield taken[0]
        except BaseException:
            # Without waiting: the collector may close a generator on the loop's own thread, or as Python exits.
            asyncio.run_coroutine_threadsafe(items.aclose(), _loop())
            raise


async def read_in_thread(source: Iterable[T]) -> AsyncGenerator[T]:
    """In a daemon, and not by `asyncio.to_thread`: Python would not exit while a microphone's read blocks."""
    wanted = queue.SimpleQueue[Future[list[T]] | None]()

    def read() -> None:
        items = itertools.chain(source)
        while future := wanted.get():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(list(itertools.islice(items, 1)))
                except BaseException as error:
                    future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    threading.Thread(target=read, name="parley-source", daemon=True).start()
    try:
        while True:
            future = Future[list[T]]()
            wanted.put(future)
            taken = await asyncio.wrap_future(future)
            if not taken:
                return
            yield taken[0]
    finally:
        wanted.put(None)


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        with _starting:
            if process not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="parley-client", daemon=True).start()
                _loops[process] = loop
    return _loops[process]
