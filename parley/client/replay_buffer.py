"""The audio of a live stream that no final covers yet, which is what a new connection must send again."""

import asyncio
import math
import time
from collections.abc import AsyncIterable
from contextlib import suppress

FRAME_BYTES = 256 << 10
# Once the buffer is half full, the source waits for finals, so that they can keep up with a file.
# Silence brings no finals, so this long after the last one the source goes on...
FINAL_TIMEOUT_SECONDS = 20
# ...at this many times real time.
THROTTLED_PACE = 10


class ReplayBuffer:
    """One task fills it, and each connection in turn reads it. Positions are bytes from the stream's start."""

    def __init__(self, sample_bytes: int, sample_rate: int, max_bytes: int) -> None:
        self._sample_bytes = sample_bytes
        self._bytes_per_second = sample_bytes * sample_rate
        self._max_bytes = max_bytes
        self._data = bytearray()
        self._start = 0  # the position of `_data[0]`
        self._read_position = 0
        self._released_at = -math.inf
        self._changed = asyncio.Event()  # it pulses
        self._source_ended = False
        self.error: Exception | None = None  # what the source raised
        self.in_container = False  # so samples cannot be found by their number; the server's first final says so

    async def fill(self, audio: AsyncIterable[bytes]) -> None:
        """Copies the source in, until it ends or fails."""
        size = max(1, min(FRAME_BYTES, self._max_bytes // 4))
        try:
            async for chunk in audio:
                data = memoryview(chunk).cast("B")
                for start in range(0, len(data), size):
                    await self._append(data[start : start + size])
                data.release()  # the source may resize its buffer for the next chunk
        except Exception as error:
            self.error = error
        self._source_ended = True
        self._notify()

    def seek(self, sample: int) -> bool:
        """The next `read` begins at this sample. False if the sample is gone."""
        position = sample * self._sample_bytes
        if position < self._start or (sample and self.in_container):
            return False
        self._read_position = position
        self._notify()
        return True

    async def read(self) -> bytes:
        """The next frame, or an empty one at the end of the audio."""
        while not (self._source_ended or self._unread_bytes > 0):
            await self._changed.wait()
        index = self._read_position - self._start
        frame = bytes(self._data[index : index + FRAME_BYTES])
        self._read_position += len(frame)
        self._notify()
        return frame

    def release(self, sample: int) -> None:
        """Nothing before this sample is needed again."""
        self._drop(min(self._read_position, sample * self._sample_bytes) - self._start)
        self._released_at = time.monotonic()
        self._notify()

    @property
    def _unread_bytes(self) -> int:
        return self._start + len(self._data) - self._read_position

    async def _append(self, data: memoryview) -> None:
        # A full buffer drops its oldest audio, but never audio that has not been sent.
        while self._unread_bytes + len(data) > self._max_bytes:
            await self._changed.wait()
        self._drop(len(self._data) + len(data) - self._max_bytes)
        self._data += data
        self._notify()
        await self._throttle(len(data))

    async def _throttle(self, appended_bytes: int) -> None:
        """Holds the source back while the buffer is half full."""
        due = time.monotonic() + appended_bytes / self._bytes_per_second / THROTTLED_PACE
        while len(self._data) >= self._max_bytes / 2 and not self.in_container:
            remaining = max(due, self._released_at + FINAL_TIMEOUT_SECONDS) - time.monotonic()
            if remaining <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(remaining):
                    await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _drop(self, count: int) -> None:
        if count > 0:
            del self._data[:count]
            self._start += count
