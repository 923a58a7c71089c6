"""Between blocking code and coroutines. `Client`'s all run on one event loop, which has a thread of its own."""

import asyncio
import itertools
import os
import queue
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_LOOP_THREAD = "parley-client"
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork does not copy the thread
_starting = threading.Lock()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """An interruption, as by Ctrl-C, cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


def clean_up(coroutine: Coroutine[Any, Any, None]) -> None:
    """Like `run`, for what the collector may call where a wait would never end."""
    if sys.is_finalizing():  # the loop's thread has stopped
        coroutine.close()
    elif threading.current_thread().name == _LOOP_THREAD:
        asyncio.run_coroutine_threadsafe(coroutine, _loop())
    else:
        run(coroutine)


def iterate(items: AsyncGenerator[T]) -> Generator[T, None, None]:
    async def take() -> list[T]:
        async for item in items:
            return [item]
        return []

    process = os.getpid()
    while taken := run(take()):
        try:
            yield taken[0]
        except BaseException:
            # Without waiting: the collector may close a generator on the loop's own thread, or as Python exits.
            if os.getpid() == process:  # a fork's copy is still the parent's stream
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


class _DaemonExecutor(ThreadPoolExecutor):
    """A thread for each call. Python's own pool refuses calls once the main thread has ended, and holds up an exit."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future = Future[T]()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **keywords))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=call, name="parley-call", daemon=True).start()
        return future


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        with _starting:
            if process not in _loops:
                loop = asyncio.new_event_loop()
                loop.set_default_executor(_DaemonExecutor())
                threading.Thread(target=loop.run_forever, name=_LOOP_THREAD, daemon=True).start()
                _loops[process] = loop
    return _loops[process]
