"""The routes under `/v1`."""

import time
import uuid
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from parley.app.api.openai.chat import ChatCompletion
from parley.app.api.openai.completions import TextCompletion
from parley.app.api.openai.replies import Completion, OpenAIError, error_body, replies
from parley.app.api.openai.requests import ChatRequest, CompletionRequest, read
from parley.app.api.openai.responses import events
from parley.app.api.openai.responses import requests as responses
from parley.app.api.openai.responses.requests import ResponseRequest
from parley.app.backend import Workers
from parley.app.http import openapi
from parley.app.http.bodies import Bodies
from parley.app.http.gate import tenant
from parley.app.http.relay import Relay
from parley.app.jobs.admission import Jobs
from parley.app.settings import Settings


class ModelCard(BaseModel):
    id: str
    created: int
    task: str = Field(description="As in the configuration, such as `generate`.")
    root: str = Field(description="The model's own name, where `id` is an alias.")
    max_model_len: int | None = Field(description="A text model's context, in tokens, once a worker has it.")
    object: Literal["model"] = "model"
    owned_by: str = "parley"


class ModelList(BaseModel):
    data: list[ModelCard]
    object: Literal["list"] = "list"


def routes(settings: Settings, bodies: Bodies, jobs: Jobs, workers: Workers) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    started = int(time.time())
    example = {"model": next(iter(settings.names("generate")), "llm"), "max_tokens": 16}
    prompt = "The capital of France is"
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    async def cards(*names: str) -> list[ModelCard]:
        roots = {asked: settings.find(asked) for asked in names}
        lengths = {
            name: load.context_length for worker in await workers.status() for name, load in worker.loads.items()
        }
        return [
            ModelCard(
                id=asked, created=started, task=settings.model(name).task, root=name, max_model_len=lengths.get(name)
            )
            for asked, name in roots.items()
        ]

    @router.get("/models")
    async def list_models(http: Request) -> ModelList:
        """Every model that the key may use, under its name and each of its aliases."""
        allowed = settings.models_of(tenant(http))
        return ModelList(data=await cards(*(asked for asked, name in settings.names().items() if name in allowed)))

    @router.get("/models/{model:path}", responses={404: {"model": OpenAIError}})
    async def retrieve_model(model: str) -> ModelCard:
        (card,) = await cards(model)
        return card

    @router.post(
        "/completions", **openapi.operation(CompletionRequest, example | {"prompt": prompt}, Completion, OpenAIError)
    )
    async def complete(http: Request) -> Response:
        """Continues a prompt as it stands."""
        body = read(CompletionRequest, await bodies.json(http))
        reply_id = f"cmpl-{uuid.uuid4().hex}"
        name, model = settings.text_model(body.model)
        completion = TextCompletion(jobs, body, name, model, reply_id, tenant(http))
        return Relay(replies(completion.choices(), body, reply_id, "text_completion"), body.stream, error_body)

    @router.post(
        "/chat/completions", **openapi.operation(ChatRequest, example | {"messages": messages}, Completion, OpenAIError)
    )
    async def complete_chat(http: Request) -> Response:
        """Answers a conversation, through the model's chat template."""
        body = read(ChatRequest, await bodies.json(http))
        reply_id = f"chatcmpl-{uuid.uuid4().hex}"
        name, model = settings.text_model(body.model)
        completion = ChatCompletion(jobs, body, name, model, reply_id, tenant(http))
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        return Relay(replies(completion.choices(), body, reply_id, kind), body.stream, error_body)

    question = {"model": example["model"], "input": messages[0]["content"], "max_output_tokens": 16}

    @router.post("/responses", **openapi.operation(ResponseRequest, question, None, OpenAIError))
    async def respond(http: Request) -> Response:
        """The same, in the shape of OpenAI's Responses API. Nothing is stored."""
        body, chat = responses.read(await bodies.json(http))
        reply_id = f"resp_{uuid.uuid4().hex}"
        name, model = settings.text_model(body.model)
        completion = ChatCompletion(jobs, chat, name, model, reply_id, tenant(http))
        return Relay(events.replies(completion.choices(), body, chat, reply_id), chat.stream, error_body)

    return router
