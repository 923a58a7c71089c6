"""What OpenAI's two kinds of completion share: options, the envelope, usage, and errors."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from pydantic import BaseModel

from parley.app.api.openai.requests import CommonRequest, StreamOptions
from parley.app.http.statuses import status_of
from parley.app.options.validation import invalid
from parley.app.settings import TextModel
from parley.engines.text.types import Guide, Options, Usage
from parley.engines.types import Code, Failure

Choices = AsyncGenerator[dict[str, Any] | Usage]  # a reply's choices, or their pieces, among the usages to add up

PADDED_BYTES = 64


class Completion(BaseModel):
    """When streamed, each event has this shape, and `[DONE]` follows the last."""

    id: str
    object: str
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: dict[str, Any] | None = None


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class OpenAIError(BaseModel):
    error: Problem


def error_body(failure: Failure) -> dict[str, Any]:
    status = status_of(failure)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    code = "model_not_found" if failure.code == Code.UNKNOWN_MODEL else failure.code
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


def options_of(body: CommonRequest, model: TextModel, guide: Guide | None = None, **route: Any) -> Options:
    """The engine's options, with OpenAI's defaults. `guide` is one that the route itself demands."""
    guide = guide or (body.response_format.guide() if body.response_format else None)
    if guide and body.guided_decoding_guide_type:
        raise invalid("guided_decoding_guide_type cannot go with response_format or a forced tool call.")
    if guide:
        kind = "ebnf_grammar" if guide.kind == "grammar" else guide.kind
        body = body.model_copy(update={"guided_decoding_guide_type": kind, "guided_decoding_guide": guide.source})
    body = model.complete(body)
    if body.top_p == 0:  # "only the best token" here, and "unset" to Triton
        body = body.model_copy(update={"top_k": 1})
    return body.resolve(n=1, temperature=1.0, cache_key=body.prompt_cache_key, **route)


async def replies(choices: Choices, body: CommonRequest, reply_id: str, kind: str) -> AsyncGenerator[Any]:
    """Puts the choices in OpenAI's envelope: one for them all, or one for each event of a stream."""
    head = {"id": reply_id, "object": kind, "created": int(time.time()), "model": body.model}
    wanted = body.stream_options or StreamOptions()
    whole: list[dict[str, Any]] = []
    usages: list[Usage] = []
    async with aclosing(choices):
        async for each in choices:
            if isinstance(each, Usage):
                usages.append(each)
            elif body.stream:
                event = head | {"choices": [each]}
                if wanted.include_usage:
                    event["usage"] = None
                yield _padded(event) if wanted.include_obfuscation else event
            else:
                whole.append(each)
    if not body.stream or wanted.include_usage:
        yield head | {"choices": sorted(whole, key=lambda choice: choice["index"]), "usage": total_usage(usages)}
    if body.stream:
        yield b"[DONE]"


def _padded(event: dict[str, Any]) -> dict[str, Any]:
    """So that the size of an encrypted event does not give away its token's length."""
    missing = -len(msgspec.json.encode(event)) % PADDED_BYTES
    return event | {"obfuscation": secrets.token_urlsafe(PADDED_BYTES)[:missing]}


def total_usage(usages: list[Usage]) -> dict[str, Any]:
    prompt = sum(each.prompt_tokens for each in usages)
    completion = sum(each.completion_tokens for each in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in usages)},
    }


def token_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
