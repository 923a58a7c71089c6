"""Receives a recording onto disk. While it is open, it takes its share of the disk that backlogs have."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from parley.app import idle
from parley.app.http.gate import tenant
from parley.app.options.validation import invalid
from parley.app.settings import Limits
from parley.app.speech.sequences import Sequences
from parley.engines.types import Code, ParleyError

# The fields stay in memory.
MAX_FIELDS = 1100
MAX_FIELD_BYTES = 32 << 10
MAX_FIELD_CHARACTERS = 128 << 10  # in all
MEMORY_BYTES = 64 << 10  # of the file; a larger one goes to disk
MIN_BYTES_PER_SECOND = 256  # a third of the thinnest speech codec, sent as it is recorded


@asynccontextmanager
async def form(http: Request, sequences: Sequences, limits: Limits) -> AsyncIterator[FormData]:
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("The body should be multipart/form-data, with the audio as `file`.")

    async def checked(parts: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
        async for part in parts:
            fields = (len(name) + len(text) for name, text in parser.items if isinstance(text, str))
            if sum(fields) > MAX_FIELD_CHARACTERS:
                raise invalid(f"The form's fields may have {MAX_FIELD_CHARACTERS:,} characters in all.")
            yield part

    with _counted(http, sequences, limits) as parts:
        parser = MultiPartParser(
            http.headers, checked(parts), max_files=1, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES
        )
        parser.spool_max_size = MEMORY_BYTES
        try:
            parsed = await parser.parse()
        except (MultiPartException, FormParserError) as error:
            cause = str(getattr(error, "message", error)).rstrip(".")
            raise invalid(f"The form cannot be read: {cause}.") from None
        except OSError:
            raise _disk_failure() from None
        try:
            yield parsed
        finally:
            await parsed.close()


@asynccontextmanager
async def body(http: Request, sequences: Sequences, limits: Limits, header: bytes) -> AsyncIterator[IO[bytes]]:
    """The whole body, after `header`."""
    with _counted(http, sequences, limits) as parts, SpooledTemporaryFile(MEMORY_BYTES) as file:
        file.write(header)
        try:
            async for part in parts:
                await asyncio.to_thread(file.write, part)
            await asyncio.to_thread(file.flush)
        except OSError:
            raise _disk_failure() from None
        yield file


@contextmanager
def _counted(http: Request, sequences: Sequences, limits: Limits) -> Iterator[AsyncIterator[bytes]]:
    """The body's parts, within the limits."""
    size = 0
    too_large = ParleyError(Code.TOO_LARGE, f"The upload is larger than the limit of {limits.file_mb:g} MiB.")
    if int(http.headers.get("content-length", 0)) > limits.file_mb * 2**20:
        raise too_large

    async def parts() -> AsyncGenerator[bytes]:
        nonlocal size
        async for part in _unless_stalled(http.stream(), limits.idle_seconds):
            if size + len(part) > limits.file_mb * 2**20:
                raise too_large
            sequences.disk.take(tenant(http), len(part), reserved=False)
            size += len(part)
            yield part

    try:
        yield parts()
    finally:
        sequences.disk.give_back(tenant(http), size)


def _disk_failure() -> ParleyError:
    return ParleyError(Code.OVERLOADED, "The server could not write the upload to its disk.")


async def _unless_stalled(parts: AsyncIterator[bytes], idle_seconds: float) -> AsyncGenerator[bytes]:
    """Each byte buys a little time, up to `idle_seconds`, so that a trickle ends as a silence does."""
    seconds_left = idle_seconds
    while True:
        began = time.monotonic()
        try:
            async with idle.timeout(seconds_left):
                part = await anext(parts, b"")
        except TimeoutError:
            problem = f"The upload stalled: it fell {idle_seconds:g} s behind {MIN_BYTES_PER_SECOND} bytes a second."
            raise ParleyError(Code.IDLE_TIMEOUT, problem) from None
        if not part:
            return
        waited = min(time.monotonic() - began, seconds_left)
        seconds_left = min(seconds_left - waited + len(part) / MIN_BYTES_PER_SECOND, idle_seconds)
        yield part
