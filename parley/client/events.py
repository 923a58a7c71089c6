"""Server-sent events."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from parley.client import errors


class EventParser:
    """Takes a response's bytes, cut anywhere, and gives its events.

    httpx's `iter_lines` will not do: it also breaks at U+2028 and the like, inside a model's text.
    """

    def __init__(self) -> None:
        self._rest = b""

    def read(self, part: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._rest = (self._rest + part).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise errors.reported(event["error"])
                yield event


async def events_of(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    parser = EventParser()
    async for part in response.aiter_bytes():
        for event in parser.read(part):
            yield event
