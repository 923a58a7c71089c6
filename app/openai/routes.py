"""The routes under `/v1`."""

import time
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from app import openapi
from app.backend import Backend
from app.generation import generate_all
from app.http import Relay, read_json
from app.openai import chat, completions
from app.openai.replies import Completion, OpenAIError, error_body, replies
from app.openai.requests import ChatRequest, CompletionRequest, read
from app.settings import Settings


class ModelCard(BaseModel):
    id: str
    created: int
    object: Literal["model"] = "model"
    owned_by: str = "parley"


class ModelList(BaseModel):
    data: list[ModelCard]
    object: Literal["list"] = "list"


def routes(settings: Settings, backend: Backend) -> APIRouter:
    router, started = APIRouter(prefix="/v1", tags=["OpenAI"]), int(time.time())
    example = {"model": next(iter(settings.names("generate")), "llm"), "max_tokens": 16}
    prompt, messages = "The capital of France is", [{"role": "user", "content": "What is the capital of France?"}]

    @router.get("/models")
    async def list_models() -> ModelList:
        """Every model, under its name and each of its aliases."""
        return ModelList(data=[ModelCard(id=name, created=started) for name in settings.names()])

    @router.get("/models/{model:path}", responses={404: {"model": OpenAIError}})
    async def retrieve_model(model: str) -> ModelCard:
        settings.find(model)
        return ModelCard(id=model, created=started)

    @router.post(
        "/completions", **openapi.operation(CompletionRequest, example | {"prompt": prompt}, Completion, OpenAIError)
    )
    async def complete(http: Request) -> Response:
        """Continues a prompt as it stands."""
        body = read(CompletionRequest, await read_json(http, settings.limits))
        requests, render = completions.translate(body, *settings.text_model(body.model))
        return Relay(
            replies(generate_all(backend, requests), render, body, "cmpl", "text_completion"), body.stream, error_body
        )

    @router.post(
        "/chat/completions", **openapi.operation(ChatRequest, example | {"messages": messages}, Completion, OpenAIError)
    )
    async def complete_chat(http: Request) -> Response:
        """Answers a conversation, through the model's chat template."""
        body = read(ChatRequest, await read_json(http, settings.limits))
        requests, render = chat.translate(body, *settings.text_model(body.model))
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return Relay(replies(generate_all(backend, requests), render, body, "chatcmpl", kind), body.stream, error_body)

    return router
