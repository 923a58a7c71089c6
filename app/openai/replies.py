"""What OpenAI's two kinds of completion share: options, the envelope, usage, and errors."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from app.http import status_of
from app.openai.requests import Common
from app.settings import TextModel
from app.validation import invalid
from engines.text.types import Guide, Options, Output, Usage
from engines.types import Code, Failure

# Turns an output of the prompt with this number into choices.
Render = Callable[[int, Output], Iterable[dict[str, Any]]]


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
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    code = "model_not_found" if failure.code == Code.UNKNOWN_MODEL else failure.code
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


def options_of(body: Common, model: TextModel, guide: Guide | None = None, **route: Any) -> Options:
    """With OpenAI's defaults. `guide` is one that the route itself demands."""
    guide = guide or (body.response_format.guide() if body.response_format else None)
    if guide and body.guided_decoding_guide_type:
        raise invalid("guided_decoding_guide_type cannot go with response_format or a forced tool call.")
    if guide:
        kind = "ebnf_grammar" if guide.kind == "grammar" else guide.kind
        body = body.model_copy(update={"guided_decoding_guide_type": kind, "guided_decoding_guide": guide.source})
    body = model.complete(body)
    if body.top_p == 0:  # "only the best token" here, and "unset" to Triton
        body = body.model_copy(update={"top_k": 1})
    return body.resolve(n=1, temperature=1.0, **route)


async def replies(
    outputs: AsyncGenerator[tuple[int, Output]], render: Render, body: Common, name: str, kind: str
) -> AsyncGenerator[Any]:
    head = {"id": name, "object": kind, "created": int(time.time()), "model": body.model}
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    choices: list[dict[str, Any]] = []
    usages: list[Usage] = []
    async with aclosing(outputs):
        async for number, output in outputs:
            usages += [output.usage] if output.usage else []
            for choice in render(number, output):
                if body.stream:
                    yield head | {"choices": [choice]} | ({"usage": None} if wants_usage else {})
                else:
                    choices.append(choice)
    if not body.stream or wants_usage:
        yield head | {"choices": sorted(choices, key=lambda choice: choice["index"]), "usage": _total(usages)}
    if body.stream:
        yield b"[DONE]"


def _total(usages: list[Usage]) -> dict[str, Any]:
    prompt, completion = sum(each.prompt_tokens for each in usages), sum(each.completion_tokens for each in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in usages)},
    }


def token_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")
