"""Server-sent events."""

import json
from collections.abc import Iterator
from typing import Any

from parley.client import errors


class Events:
    """httpx's `iter_lines` will not do: it also breaks at U+2028 and the like, inside a model's text."""

    def __init__(self) -> None:
        self._rest = b""

    def read(self, part: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._rest = (self._rest + part).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    raise errors.reported(event["error"])
                yield event
