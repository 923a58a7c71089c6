"""The methods of `serve.get_app_handle("parley")`.

They are `AsyncClient`'s, and reach the ingress's own routes with no socket between. So a call has the options, results,
keys, limits and failover that it would have over HTTP.
"""

import functools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.types import ASGIApp

from parley.app.tracing.request_id import REQUEST_ID, usable_id
from parley.client import AsyncClient, ClientError, Reply, Segment, Status, Transcript
from parley.client.address import Address, checked_key
from parley.client.connection import Connection
from parley.client.types import Prompt, Task, Voice
from parley.deployments import ray_compat
from parley.deployments.in_process import StreamingTransport

REMEMBERED_KEYS = 1024


class HandleMethods:
    """Each takes `api_key`, which a server that has keys needs."""

    def answer_handles_with(self, app: ASGIApp) -> None:
        transport = StreamingTransport(app, lambda: {REQUEST_ID: usable_id(ray_compat.request_id())})

        @functools.lru_cache(REMEMBERED_KEYS)
        def client_for(api_key: str | None) -> AsyncClient:
            address = Address("http://localhost", checked_key(api_key or ""))
            # A call that waited for room would hold one of Serve's places, which no limit of ours counts.
            return AsyncClient.over(Connection(address, timeout=None, max_wait=0, transport=transport))

        self._client = client_for

    async def generate(self, prompt: Prompt, *, api_key: str | None = None, **options: Any) -> Reply:
        return await self._client(api_key).generate(prompt, **options)

    async def generate_stream(
        self, prompt: Prompt, *, api_key: str | None = None, **options: Any
    ) -> AsyncGenerator[str | Reply]:
        async with aclosing(self._client(api_key).generate_stream(prompt, **options)) as events:
            async for event in events:
                yield event

    async def stream(self, prompt: Prompt, *, api_key: str | None = None, **options: Any) -> AsyncGenerator[str]:
        async with aclosing(self._client(api_key).stream(prompt, **options)) as pieces:
            async for piece in pieces:
                yield piece

    async def transcribe(self, audio: bytes, *, api_key: str | None = None, **options: Any) -> Transcript:
        return await self._client(api_key).transcribe(_content(audio), **options)

    async def transcribe_stream(
        self, audio: bytes, *, api_key: str | None = None, **options: Any
    ) -> AsyncGenerator[Segment]:
        async with aclosing(self._client(api_key).transcribe_stream(_content(audio), **options)) as segments:
            async for segment in segments:
                yield segment

    async def speak(self, text: str, *, api_key: str | None = None, **options: Any) -> bytes:
        return await self._client(api_key).speak(text, **options)

    async def speak_stream(self, text: str, *, api_key: str | None = None, **options: Any) -> AsyncGenerator[bytes]:
        async with aclosing(self._client(api_key).speak_stream(text, **options)) as parts:
            async for part in parts:
                yield part

    async def voices(self, *, api_key: str | None = None) -> list[Voice]:
        return await self._client(api_key).voices()

    async def models(self, task: Task, *, api_key: str | None = None) -> list[str]:
        return await self._client(api_key).models(task)

    async def status(self, *, api_key: str | None = None) -> Status:
        return await self._client(api_key).status()


def _content(audio: object) -> bytes:
    """A path would be opened on the ingress's machine, with the server's rights."""
    if not isinstance(audio, bytes | bytearray):
        problem = f"Through the handle, a recording is its file's bytes, not a {type(audio).__name__}."
        raise ClientError("invalid_request", problem)
    return bytes(audio)
