"""Recordings on their way to the server, and streamed speech on its way to a file or a sound card."""

import asyncio
import io
import os
import shutil
import struct
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from parley.client.types import Recording

_HEADER_BYTES = 44


@contextmanager
def rewindable(audio: Recording) -> Iterator[IO[bytes]]:
    """A request that is sent again reads its file again, so a pipe is copied first."""
    if isinstance(audio, bytes):
        yield io.BytesIO(audio)
    elif isinstance(audio, str | os.PathLike):
        with Path(audio).open("rb") as file, rewindable(file) as opened:
            yield opened
    elif audio.seekable():
        yield audio
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(audio, copy)
            copy.flush()
            yield copy


@asynccontextmanager
async def rewindable_in_thread(audio: Recording) -> AsyncIterator[IO[bytes]]:
    """The same, without blocking the event loop on a path or a pipe."""
    may_block = isinstance(audio, str | os.PathLike) or not (isinstance(audio, bytes) or audio.seekable())
    with ExitStack() as stack:
        enter = partial(stack.enter_context, rewindable(audio))
        yield await asyncio.to_thread(enter) if may_block else enter()


def with_length(wav: bytes) -> bytes:
    """The server sends a WAV's header before it knows the length."""
    mended = bytearray(wav)
    struct.pack_into("<I", mended, 4, len(wav) - 8)
    struct.pack_into("<I", mended, _HEADER_BYTES - 4, len(wav) - _HEADER_BYTES)
    return bytes(mended)


async def in_whole_samples(parts: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Of 16 bits. The network may cut anywhere."""
    rest = b""
    async for part in parts:
        data = rest + part
        whole = len(data) - len(data) % 2
        rest = data[whole:]
        if whole:
            yield data[:whole]
