"""A speech stream that outlives its connections."""

import asyncio
import json
import random
import string
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Iterable
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from parley.client import errors
from parley.client.address import Address
from parley.client.errors import ClientError
from parley.client.portal import read_in_thread
from parley.client.replay_buffer import ReplayBuffer
from parley.client.types import Done, Final, Partial, Word

# The ID is in use when the server has not yet noticed that our own connection was lost.
RETRYABLE_CODES = {"unreachable", "unavailable", "overloaded", "correlation_id_in_use"}
FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 15.0
KEEPALIVE_SECONDS = 5.0
MAX_URL = 4000  # characters; a proxy allows 8 KB for the request line and the headers together
STABLE_SECONDS = 60  # a connection that lasted this long had recovered, even if nobody spoke

Event = Partial | Final | Done


class LiveStream:
    def __init__(self, address: Address, model: str, query: dict[str, Any], buffer: ReplayBuffer, retries: int) -> None:
        self._address = address
        self._model = model
        self._query = query
        self._buffer = buffer
        self._retries = retries
        self._correlation_id = ""
        self._checkpoint: str | None = None  # of the last final
        self._offset = 0  # the sample from which that checkpoint resumes
        self._accepted = False  # a stream that was never accepted fails at once
        self._failures = 0  # in a row

    async def events(self, audio: AsyncIterable[bytes] | Iterable[bytes]) -> AsyncGenerator[Event]:
        chunks = audio if isinstance(audio, AsyncIterable) else read_in_thread(audio)
        filling = asyncio.create_task(self._buffer.fill(chunks))
        try:
            while True:
                try:
                    async with aclosing(self._run_connection()) as events:
                        async for event in events:
                            yield event
                    return
                except ClientError as error:
                    retryable = self._accepted and error.code in RETRYABLE_CODES and error is not self._buffer.error
                    if not retryable or self._failures >= self._retries:
                        raise
                await asyncio.sleep(self._backoff_seconds())
                self._failures += 1
        finally:
            filling.cancel()

    def _backoff_seconds(self) -> float:
        """With jitter, since a server that stops loses all of its callers at once."""
        doubled = FIRST_BACKOFF_SECONDS * 2 ** min(self._failures, 10)
        return min(doubled, MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1.25)

    async def _run_connection(self) -> AsyncGenerator[Event]:
        if not self._buffer.seek(self._offset):
            fix = "send raw samples, not a container" if self._buffer.in_container else "raise `buffer_mb`"
            raise ClientError("cannot_resume", f"The connection was lost, and the stream cannot resume: {fix}.")
        async with AsyncExitStack() as stack:
            socket = await self._connect(stack)
            began = time.monotonic()
            try:
                while True:
                    message = json.loads(await socket.recv())
                    if message["type"] == "done":
                        break
                    if message["type"] == "ready":
                        self._accepted = True
                        stack.callback(asyncio.create_task(self._send(socket)).cancel)
                    elif event := self._read(message):
                        yield event
            except ConnectionClosed as error:
                raise ClientError("unavailable", f"The connection to {self._address.url} was lost ({error}).") from None
            finally:
                if time.monotonic() - began > STABLE_SECONDS:
                    self._failures = 0
        if self._buffer.error:  # the audio before it has had its finals
            raise self._buffer.error
        yield Done(message["duration"])

    async def _connect(self, stack: AsyncExitStack) -> ClientConnection:
        if not self._checkpoint:  # without one, the old connection cannot be displaced from its ID
            self._correlation_id = uuid.uuid4().hex
        address = self._address
        options = {"correlation_id": self._correlation_id, **self._query, "resume": self._checkpoint}
        url = address.stream_url(self._model, options)
        options_in_message = len(url) > MAX_URL
        if options_in_message:
            url = address.stream_url(self._model, {"options": "message"})
        try:
            socket = await stack.enter_async_context(
                connect(
                    url,
                    additional_headers=address.headers,
                    proxy=None if address.local else True,
                    compression=None,
                    max_size=None,
                    max_queue=1024,  # while it is full, pings go unanswered
                    close_timeout=1,
                )
            )
            if options_in_message:
                await socket.send(json.dumps(options | {"type": "options"}, default=_as_in_a_url))
            return socket
        except InvalidStatus as error:
            raise errors.refusal(address.url, error.response.status_code, bytes(error.response.body)) from None
        except (OSError, WebSocketException) as error:
            raise errors.unreachable(address.url, error) from error

    async def _send(self, socket: ClientConnection) -> None:
        with suppress(ConnectionClosed):  # the receiving side has the reason
            while frame := await self._next_frame():
                await socket.send(frame)
            await socket.send(json.dumps({"type": "end"}))

    async def _next_frame(self) -> bytes | str:
        try:
            async with asyncio.timeout(KEEPALIVE_SECONDS):
                return await self._buffer.read()
        except TimeoutError:  # as with a muted microphone
            return json.dumps({"type": "keepalive"})

    def _read(self, message: dict[str, Any]) -> Partial | Final | None:
        if message["type"] == "error":
            raise ClientError(message["code"], message["message"])
        speaker = string.ascii_uppercase[message.get("channel", 0)] if self._query.get("multichannel") else None
        if message["type"] == "partial":
            return Partial(message["segment"], message["text"], speaker)
        if message["type"] != "final":
            return None
        self._checkpoint = message["checkpoint"]
        self._offset = message["offset"]
        self._failures = 0
        self._buffer.in_container = message.get("container", False)
        self._buffer.release(self._offset)
        words = [Word(each["word"], each["start"], each["end"], each["confidence"]) for each in message["words"]]
        return Final(message["segment"], message["text"], message["start"], message["end"], words, speaker)


def _as_in_a_url(value: object) -> object:
    return list(value) if isinstance(value, Collection) else str(value)
