"""Reads and writes a websocket's frames."""

from typing import Any

import msgspec
import pydantic_core
from fastapi import WebSocket, WebSocketDisconnect

from parley.app.http.statuses import status_of
from parley.app.options.validation import invalid
from parley.engines.types import Failure

MAX_TEXT_FRAME = 512 << 10  # characters: the longest hotwords, prompt and checkpoint fit, however they are escaped
MAX_KEYS = 64
MAX_REASON_BYTES = 123  # by RFC 6455
_CLOSE_CODES = {429: 1013, 503: 1013, 500: 1011, 408: 1011}  # by HTTP status: try again later, or internal error
_POLICY_VIOLATION = 1008  # for any other


async def receive_frame(websocket: WebSocket) -> bytes | str:
    message = await websocket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    data = message.get("bytes")
    return message["text"] if data is None else data


async def send_json(websocket: WebSocket, *messages: dict[str, Any]) -> None:
    for message in messages:
        await websocket.send_text(msgspec.json.encode(message).decode())


def read_json(text: str) -> dict[str, Any]:
    """It is empty if the text is no JSON object."""
    if len(text) > MAX_TEXT_FRAME:
        raise invalid(f"A text frame may have {MAX_TEXT_FRAME:,} characters.")
    try:
        message = pydantic_core.from_json(text)
    except ValueError:
        return {}
    if not isinstance(message, dict):
        return {}
    if len(message) > MAX_KEYS:
        raise invalid(f"A text frame may have {MAX_KEYS} keys.")
    return message


def close_code(failure: Failure) -> int:
    return _CLOSE_CODES.get(status_of(failure), _POLICY_VIOLATION)


async def close_with_reason(websocket: WebSocket, failure: Failure) -> None:
    """Some clients show only the reason, and not the error message before it."""
    reason = failure.message.encode()[:MAX_REASON_BYTES].decode(errors="ignore")
    await websocket.close(close_code(failure), reason)
