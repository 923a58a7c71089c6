"""vLLM's `/tokenize` and `/detokenize`. A worker answers them, since only it has the tokenizer."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from parley.app.api.openai.messages import chat_of
from parley.app.api.openai.replies import OpenAIError, error_body
from parley.app.api.openai.requests import ChatRequest, StrictModel, Tokens, read
from parley.app.http import openapi
from parley.app.http.bodies import Bodies
from parley.app.http.gate import tenant
from parley.app.http.relay import Relay
from parley.app.jobs.admission import Jobs
from parley.app.jobs.generation import generate
from parley.app.options.validation import invalid, parse, refuse_near_misses
from parley.app.settings import Settings
from parley.engines.text.types import Chat, ReadOnly, TextRequest


class TokenizeRequest(StrictModel):
    """In place of `prompt` it takes a chat's `messages`, with its `tools` and its template's options."""

    model: str | None = Field(None, description="By default, the first text model.")
    prompt: str | None = None
    add_special_tokens: bool | None = Field(None, description="By default true for a prompt.")
    return_token_strs: bool | None = None


class DetokenizeRequest(StrictModel):
    model: str | None = None
    tokens: Tokens


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


def routes(settings: Settings, bodies: Bodies, jobs: Jobs) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    usual = next(iter(settings.names("generate")), "llm")

    def reading(http: Request, model: str | None, prompt: str | list[int] | Chat, how: ReadOnly) -> Response:
        name, _ = settings.text_model(model or usual)
        return Relay(_reply(jobs, TextRequest(name, prompt, tenant=tenant(http), read_only=how)), False, error_body)

    @router.post("/tokenize", **openapi.operation(TokenizeRequest, {"prompt": "Hello"}, Tokenized, OpenAIError))
    async def tokenize(http: Request) -> Response:
        """The tokens that a prompt or a chat would have, also where they do not fit the context."""
        data = await bodies.json(http)
        body = parse(TokenizeRequest, data)
        if (body.prompt is None) == (data.get("messages") is None):
            raise invalid("Give either `prompt` or `messages`.")
        how = ReadOnly(add_special_tokens=body.add_special_tokens is not False, names=bool(body.return_token_strs))
        if body.prompt is not None:
            refuse_near_misses(data, TokenizeRequest.model_fields)
            return reading(http, body.model, body.prompt, how)
        chat = read(ChatRequest, data | {"model": body.model or usual})
        return reading(http, body.model, chat_of(chat, [tool.function for tool in chat.tools]), how)

    @router.post("/detokenize", **openapi.operation(DetokenizeRequest, {"tokens": [100]}, Detokenized, OpenAIError))
    async def detokenize(http: Request) -> Response:
        body = parse(DetokenizeRequest, await bodies.json(http))
        return reading(http, body.model, body.tokens, ReadOnly())

    return router


async def _reply(jobs: Jobs, request: TextRequest) -> AsyncGenerator[dict[str, Any]]:
    async with aclosing(generate(jobs, request)) as outputs:
        prompt = (await anext(outputs)).prompt
    assert prompt
    if isinstance(request.prompt, list):
        yield {"prompt": prompt.text}
    else:
        sizes = {"count": len(prompt.tokens), "max_model_len": prompt.context_length}
        yield sizes | {"tokens": prompt.tokens, "token_strs": prompt.names}
