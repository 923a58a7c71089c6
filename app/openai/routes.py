"""The routes under `/v1`."""

import time
import uuid
from dataclasses import replace
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from app import openapi
from app.gate import tenant
from app.generation import generate_all
from app.http import Bodies, Relay
from app.jobs import Jobs
from app.openai import chat, completions
from app.openai.replies import Completion, OpenAIError, Render, error_body, replies
from app.openai.requests import ChatRequest, Common, CompletionRequest, read
from app.settings import Settings
from engines.text.types import TextRequest
from engines.types import Task


class ModelCard(BaseModel):
    id: str
    created: int
    task: Task
    root: str = Field(description="The model's own name, where `id` is an alias.")
    object: Literal["model"] = "model"
    owned_by: str = "parley"


class ModelList(BaseModel):
    data: list[ModelCard]
    object: Literal["list"] = "list"


def routes(settings: Settings, bodies: Bodies, jobs: Jobs) -> APIRouter:
    router, started = APIRouter(prefix="/v1", tags=["OpenAI"]), int(time.time())
    example = {"model": next(iter(settings.names("generate")), "llm"), "max_tokens": 16}
    prompt, messages = "The capital of France is", [{"role": "user", "content": "What is the capital of France?"}]

    def relay(
        http: Request, body: Common, requests: list[TextRequest], render: Render, prefix: str, kind: str
    ) -> Relay:
        name = f"{prefix}-{uuid.uuid4().hex}"
        outputs = generate_all(jobs, [replace(request, id=name, tenant=tenant(http)) for request in requests])
        return Relay(replies(outputs, render, body, name, kind), body.stream, error_body)

    def card(asked: str) -> ModelCard:
        name = settings.find(asked)
        return ModelCard(id=asked, created=started, task=settings.model(name).task, root=name)

    @router.get("/models")
    async def list_models() -> ModelList:
        """Every model, under its name and each of its aliases."""
        return ModelList(data=[card(name) for name in settings.names()])

    @router.get("/models/{model:path}", responses={404: {"model": OpenAIError}})
    async def retrieve_model(model: str) -> ModelCard:
        return card(model)

    @router.post(
        "/completions", **openapi.operation(CompletionRequest, example | {"prompt": prompt}, Completion, OpenAIError)
    )
    async def complete(http: Request) -> Response:
        """Continues a prompt as it stands."""
        body = read(CompletionRequest, await bodies.json(http))
        requests, render = completions.translate(body, *settings.text_model(body.model))
        return relay(http, body, requests, render, "cmpl", "text_completion")

    @router.post(
        "/chat/completions", **openapi.operation(ChatRequest, example | {"messages": messages}, Completion, OpenAIError)
    )
    async def complete_chat(http: Request) -> Response:
        """Answers a conversation, through the model's chat template."""
        body = read(ChatRequest, await bodies.json(http))
        requests, render = chat.translate(body, *settings.text_model(body.model))
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return relay(http, body, requests, render, "chatcmpl", kind)

    return router
