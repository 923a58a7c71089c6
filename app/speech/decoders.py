"""The threads that decode containers, and how many may be open."""

import asyncio
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from parley.app.settings import Settings
from parley.app.shares import Shares
from parley.app.speech.containers import Block
from parley.engines.types import Code, ParleyError


class Decoders:
    """Each open decoder has a thread, so they are counted."""

    def __init__(self, settings: Settings) -> None:
        self._shares = Shares(settings.limits.decoders, settings.tenants)

    @contextmanager
    def one(self, tenant: str) -> Iterator["DecoderThread"]:
        """Raises ParleyError if the tenant may have no more."""
        if not self._shares.allows(tenant):
            raise ParleyError(Code.OVERLOADED, self._shares.refusal(f"{self._shares.capacity} files and containers"))
        self._shares.take(tenant)
        decoder = DecoderThread()
        try:
            yield decoder
        finally:
            self._shares.give_back(tenant)
            decoder.close()


class DecoderThread:
    """Decodes one file or container stream, a block at a time, off the event loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="decoder")
        self._blocks: Generator[Block] | None = None

    def begin(self, blocks: Generator[Block]) -> None:
        """In place of any before it."""
        self._blocks = blocks

    async def next(self) -> Block | None:
        """None at the end."""
        assert self._blocks
        return await asyncio.get_running_loop().run_in_executor(self._thread, next, self._blocks, None)

    def close(self) -> None:
        if self._blocks:
            self._thread.submit(self._blocks.close)  # after the block that it may be working on
        self._thread.shutdown(wait=False)
