"""Every way in which a call fails, as one exception."""

import json
from typing import Any

_CODES = {
    401: "unauthenticated",
    403: "forbidden",
    404: "unknown_model",
    408: "idle_timeout",
    413: "too_large",
    429: "overloaded",
    500: "internal",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class ClientError(RuntimeError):
    """`code` is one of the server's, or `unreachable` if no Parley server answered."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.status: int | None = None  # of the HTTP reply, if it was one
        self.retry_seconds = 0  # that the reply asked to wait

    def __str__(self) -> str:
        return self.message


def unreachable(url: str, cause: object) -> ClientError:
    return ClientError(
        "unreachable", f"No Parley server answers at {url} ({cause}): start one with `parley serve`, or check the URL."
    )


def reported(error: Any, status: int = 500) -> ClientError:
    """From the `error` of a body: a sentence on Triton's routes, and an object on OpenAI's."""
    if status == 401:
        return ClientError(
            _CODES[401], "The server needs one of its API keys: set PARLEY_API_KEY to one, or pass it in."
        )
    code = _CODES.get(status, "invalid_request")
    if isinstance(error, dict):
        if status not in (404, 429):
            code = error.get("code") or code
        return ClientError(code, str(error.get("message")))
    return ClientError(code, str(error))


def refusal(url: str, status: int, body: bytes, retry_after: str = "") -> ClientError:
    try:
        error = json.loads(body)["error"]
    except (ValueError, LookupError, TypeError):  # so it is from a proxy, or another program
        error = None
    no_route = status == 404 and ("model" not in str(error) or "there is no route" in str(error))
    if error is None and status == 429:
        error = f"{url} answers HTTP 429: there are too many requests."
    refused = unreachable(url, f"HTTP {status}") if error is None or no_route else reported(error, status)
    refused.status = status
    refused.retry_seconds = int(retry_after[:9]) if retry_after.isdecimal() else 0
    return refused
