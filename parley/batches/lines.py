"""One line of a batch's input, and the line of the output that answers it."""

import hashlib
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from parley.client import ClientError

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MAX_LINE_BYTES = 64 << 20
MAX_ID_CHARACTERS = 1024
ID_PREFIX = "batch_req_"
_STATUSES_TO_RETRY = 403, 404, 500, 504
_KEYS = "custom_id", "method", "url", "body"


class Line(NamedTuple):
    number: int
    custom_id: str | None
    url: str = ""
    body: dict[str, Any] | None = None
    fault: str | None = None  # why it cannot be sent

    @property
    def id(self) -> str:
        """Its result's. It follows what is asked, so a rerun knows a line that has moved from one that has changed."""
        identity = [self.number, self.fault] if self.fault else [self.custom_id, self.url, self.body]
        return ID_PREFIX + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]

    def result(self, body: Any) -> dict[str, Any]:
        return self._answer({"status_code": 200, "request_id": body["id"], "body": body}, None)

    def failure(self, error: ClientError) -> dict[str, Any]:
        problem = {"code": error.code, "message": f"Line {self.number}: {error}"}
        response = {"status_code": error.status, "request_id": self.id, "body": {"error": problem}}
        return self._answer(response if error.status else None, problem | {"line": self.number})

    def _answer(self, response: dict[str, Any] | None, error: dict[str, Any] | None) -> dict[str, Any]:
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}


def may_succeed_later(answer: dict[str, Any]) -> bool:
    """Whether it is an error that another key, or a mended server, would not give."""
    status = (answer["response"] or {}).get("status_code")
    return bool(answer["error"]) and status in _STATUSES_TO_RETRY


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    """Blank ones are passed over."""
    number = 0
    while data := file.readline(MAX_LINE_BYTES + 1):
        number += 1
        if len(data) > MAX_LINE_BYTES:
            while data and not data.endswith(b"\n"):
                data = file.readline(MAX_LINE_BYTES)
            yield Line(number, None, fault=f"It is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        elif line := _parse(number, data):
            yield line


def _parse(number: int, data: bytes) -> Line | None:
    try:
        text = data.decode("utf-8-sig").strip()
        if not text:
            return None
        request = json.loads(text)
    except UnicodeDecodeError:
        return Line(number, None, fault="It is not UTF-8: save the file as that.")
    except (ValueError, RecursionError) as error:
        return Line(number, None, fault=f"It is not JSON: {getattr(error, 'msg', error)}.")
    if not isinstance(request, dict):
        return Line(number, None, fault="It should be one JSON object, with custom_id, method, url and body.")
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or len(custom_id) > MAX_ID_CHARACTERS:
        return Line(number, None, fault=f"custom_id should be a string of {MAX_ID_CHARACTERS} characters at most.")
    if fault := _fault(request):
        return Line(number, custom_id, fault=fault)
    return Line(number, custom_id, request["url"], request["body"])


def _fault(request: dict[str, Any]) -> str | None:
    if unknown := request.keys() - _KEYS:
        return f"The key {min(unknown)[:100]!r} is unknown: a line has {', '.join(_KEYS)}."
    if request.get("method", "POST") != "POST":
        return "method should be POST."
    if request.get("url") not in ROUTES:
        return f"url should be one of {', '.join(ROUTES)}. For recordings, use `parley transcribe FOLDER`."
    if not isinstance(request.get("body"), dict):
        return "body should be a JSON object."
    if request["body"].get("stream"):
        return "body.stream: a batch's replies are written whole."
    return None
