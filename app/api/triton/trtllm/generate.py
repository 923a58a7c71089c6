"""Triton's `generate` and `generate_stream`: the inputs and outputs of a text model as one flat JSON object."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from parley.app.api.triton.statistics import Statistics
from parley.app.api.triton.trtllm import fields
from parley.app.api.triton.trtllm.fields import Body, GenerateRequest
from parley.app.api.triton.trtllm.outputs import OF_THE_REQUEST, Outputs, padded
from parley.app.http import openapi
from parley.app.http.bodies import Bodies
from parley.app.http.gate import tenant
from parley.app.http.relay import Relay
from parley.app.jobs.admission import Jobs
from parley.app.jobs.generation import generate
from parley.app.options.validation import check_version
from parley.app.settings import Settings
from parley.engines.text.types import TextRequest
from parley.engines.types import Failure


class GenerateReply(BaseModel):
    """Outputs are lists if several beams or sequences were asked for. `return_*` options add more."""

    id: str | None = None
    model_name: str
    model_version: str
    text_output: str | list[str]
    finish_reason: str | list[str] | None = None


class TritonError(BaseModel):
    error: str


def error_body(failure: Failure) -> dict[str, Any]:
    return {"error": failure.message}


def routes(settings: Settings, bodies: Bodies, jobs: Jobs, statistics: Statistics) -> APIRouter:
    router = APIRouter(tags=["Triton"])

    async def replies(request: TextRequest, body: Body, asked: str) -> AsyncGenerator[dict[str, Any]]:
        head: dict[str, Any] = {} if body.id is None else {"id": body.id}
        head |= {"model_name": asked, "model_version": "1"}
        if asked == "ensemble":
            head |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
        outputs = Outputs(body, request)
        with statistics.timing(request.model) as timing:
            async with aclosing(generate(jobs, request)) as events:
                async for output in events:
                    timing.note(output.usage)
                    timing.succeeded = output.usage is not None
                    for columns in outputs.replies(output):
                        yield head | {name: _flat(name, column, body, outputs) for name, column in columns.items()}

    async def answer(http: Request, events: bool) -> Response:
        asked = http.path_params["model"]
        name, model = settings.text_model(asked)
        check_version(asked, http.path_params.get("version"))
        body = fields.read(await bodies.json(http), model, streams=events)
        stream = events and body.stream is not False
        request = fields.translate(body, name, model, stream, body.id or "", tenant(http))
        return Relay(replies(request, body, asked), events, error_body)

    async def generate_text(http: Request) -> Response:
        """One JSON reply."""
        return await answer(http, events=False)

    async def generate_stream(http: Request) -> Response:
        """Server-sent events, each with the next piece of text. The last has `finish_reason`."""
        return await answer(http, events=True)

    example = {"text_input": "The capital of France is", "max_tokens": 16}
    for path, endpoint in (("generate", generate_text), ("generate_stream", generate_stream)):
        described = openapi.operation(
            GenerateRequest, example, GenerateReply, TritonError, models=list(settings.names("generate"))
        )
        router.post(f"/v2/models/{{model:path}}/versions/{{version}}/{path}", include_in_schema=False)(endpoint)
        router.post(f"/v2/models/{{model:path}}/{path}", **described)(endpoint)
    return router


def _flat(name: str, column: list[Any], body: Body, outputs: Outputs) -> Any:
    """An output of one element is a bare value, but several beams are a list even if only one is left."""
    if isinstance(column[0], list):
        flat = [value for row in padded(name, column, body) for value in row]
        return flat[0] if len(flat) == 1 else flat
    return column if outputs.side_by_side and name not in OF_THE_REQUEST else column[0]
