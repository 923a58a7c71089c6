"""Triton's `generate` and `generate_stream`, with the inputs and outputs of TensorRT-LLM's models."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from app import openapi
from app.backend import Backend
from app.generation import generate
from app.health import check_version
from app.http import Relay, read_json
from app.options import MOST_KEYS, TritonFields, invalid, without_unsupported
from app.settings import Settings
from app.validation import parse, refuse_near_misses, shown, spellings
from engines.text.types import Delta, Options, Output, TextRequest, Usage
from engines.types import Failure

_WITHOUT_EFFECT = {"parameters", "priority", "timeout", "sequence_id", "sequence_start", "sequence_end"}
_LISTS = {"stop", "bad_words", "embedding_bias_words", "embedding_bias_weights"}


class GenerateRequest(TritonFields):
    text_input: str = Field(description="The prompt as it stands: no chat template is applied.")
    id: str | None = Field(None, max_length=256, description="Comes back in each reply.")
    parameters: dict[str, Any] | None = Field(None, description="Any of the other keys may stand here instead.")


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


def routes(settings: Settings, backend: Backend) -> APIRouter:
    router = APIRouter(tags=["Triton"])

    async def answer(http: Request, events: bool) -> Response:
        asked = http.path_params["model"]
        name, model = settings.text_model(asked)
        check_version(asked, http.path_params.get("version"))
        body = _read(await read_json(http, settings.limits))
        echo = next(
            choice
            for choice in (body.wants_prompt, model.defaults.wants_prompt, not model.exclude_input_in_output)
            if choice is not None
        )
        body = body.over(model.defaults).model_copy(update={"echo": echo})
        request = TextRequest(name, body.text_input, _options(body), stream=events and body.stream is not False)
        return Relay(_replies(generate(backend, request), request, body, asked), events, error_body)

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


def _read(data: dict[str, Any]) -> GenerateRequest:
    nested = data.pop("parameters", None)
    if nested is not None and (not isinstance(nested, dict) or len(nested) > MOST_KEYS):
        raise invalid(f"parameters: should be an object of at most {MOST_KEYS} keys, not {shown(nested)}.")
    for key, value in (nested or {}).items():
        if data.get(key) is None:
            data[key] = value
        elif value not in (None, data[key]):
            raise invalid(f"{shown(key)} has one value at the top level and another under `parameters`.")

    known, fields = spellings(GenerateRequest), {}
    for key, value in data.items():
        tensor_of_one = known.get(key) not in _LISTS and isinstance(value, list) and len(value) == 1
        fields[key] = value[0] if tensor_of_one else value
    fields = without_unsupported(fields)
    unknown = {key: data[key] for key in fields if key not in known and key not in _WITHOUT_EFFECT}
    refuse_near_misses(unknown, known)
    for key, value in unknown.items():  # Triton lets an unknown scalar pass, and so must we
        if not isinstance(value, str | int | float):
            raise invalid(f"Unknown key {shown(key)}.")
    return parse(GenerateRequest, fields, hidden=("str",))


def _options(body: GenerateRequest) -> Options:
    if body.max_tokens is None:
        raise invalid("max_tokens: this key is required.")
    samples = (body.top_k or 0) > 0 or bool(body.top_p)
    return body.resolve(
        temperature=1.0 if samples else 0.0,
        penalty_rule="tensorrt",
        keep_stop=True,
        logprobs=0 if body.return_log_probs else None,
    )


async def _replies(
    outputs: AsyncGenerator[Output], request: TextRequest, body: GenerateRequest, asked: str
) -> AsyncGenerator[dict[str, Any]]:
    head: dict[str, Any] = {} if body.id is None else {"id": body.id}
    head |= {"model_name": asked, "model_version": "1"}
    if asked == "ensemble":
        head |= {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    options, counts = request.options, dict[int, int]()
    several = (options.n or options.beam_width) > 1

    async with aclosing(outputs):
        async for output in outputs:
            for delta in output.deltas:
                counts[delta.index] = counts.get(delta.index, 0) + len(delta.tokens)
            if not request.stream or options.beam_width > 1:
                yield head | _outputs(output.deltas, counts, output.usage, body, several)
                continue
            for delta in output.deltas:
                if delta.text or delta.finish_reason or delta.logprobs:
                    usage = output.usage if delta is output.deltas[-1] else None
                    tag = {"sequence_index": delta.index} if several else {}
                    yield head | tag | _outputs([delta], counts, usage, body, several=False)


def _outputs(
    deltas: list[Delta], counts: dict[int, int], usage: Usage | None, body: GenerateRequest, several: bool
) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {"text_output": [delta.text for delta in deltas]}
    if deltas[0].finish_reason:
        columns["finish_reason"] = [delta.finish_reason for delta in deltas]
        if body.return_num_output_tokens:
            columns["num_output_tokens"] = [counts[delta.index] for delta in deltas]
    if body.return_log_probs:
        columns["cum_log_probs"] = [delta.cumulative_logprob for delta in deltas]
    outputs = {name: column if several else column[0] for name, column in columns.items()}

    if body.return_log_probs:
        rows = [[logprob.value for logprob in delta.logprobs] for delta in deltas]
        longest = max(map(len, rows))
        flat = [value for row in rows for value in row + [0.0] * (longest - len(row))]
        outputs["output_log_probs"] = flat[0] if len(flat) == 1 else flat
    if usage and body.return_num_input_tokens:
        outputs["num_input_tokens"] = usage.prompt_tokens
    if usage and body.return_perf_metrics:
        outputs |= {
            "kv_cache_alloc_new_blocks": usage.new_blocks,
            "kv_cache_reused_blocks": usage.reused_blocks,
            "kv_cache_alloc_total_blocks": usage.new_blocks + usage.reused_blocks,
            "arrival_time_ns": usage.arrival_ns,
            "first_scheduled_time_ns": usage.first_scheduled_ns,
            "first_token_time_ns": usage.first_token_ns,
            "last_token_time_ns": usage.last_token_ns,
        }
    return outputs
