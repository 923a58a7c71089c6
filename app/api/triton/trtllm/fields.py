"""The inputs of TensorRT-LLM's models, by name, as one of Parley's requests."""

import itertools
import math
from contextlib import suppress
from typing import Annotated, Any

import pydantic_core
from pydantic import Field

from parley.app.options import bounded_json
from parley.app.options.text import MAX_ENTRIES, MAX_KEYS, TritonFields, Weight
from parley.app.options.text_refusals import ON_TRITON
from parley.app.options.validation import MAX_ID_LENGTH, invalid, parse, refuse_near_misses, shown, spellings
from parley.app.settings import TextModel
from parley.engines.text.types import TextRequest

DEFAULT_MAX_TOKENS = 16  # as on Triton's vLLM backend
MAX_SAMPLING_CHARACTERS = 1 << 20
MAX_VOCABULARY = 1 << 19

_WITHOUT_EFFECT = {"parameters", "sequence_id", "sequence_start", "sequence_end", "return_finish_reason"}
_LISTS = {"stop", "bad_words", "embedding_bias_words", "embedding_bias_weights"}
_TEXTS = {"stop", "bad_words", "embedding_bias_words", "guided_decoding_guide", "cache_salt", "id"}
_TEXTS |= {"text_input", "sampling_parameters"}
_TOKEN_LISTS = {"input_ids", "stop_words_list", "bad_words_list", "embedding_bias"}

Token = Annotated[int, Field(ge=-1, lt=2**31)]
WordList = Annotated[list[Token], Field(max_length=2 * MAX_ENTRIES, fail_fast=True)]


class Fields(TritonFields):
    id: str | None = Field(None, max_length=MAX_ID_LENGTH, description="Comes back in each reply.")
    parameters: dict[str, Any] | None = Field(None, description="Any of the other keys may stand here instead.")
    sampling_parameters: str | dict[str, Any] | None = Field(None, description="Or here, also as JSON in a string.")


class GenerateRequest(Fields):
    text_input: str = Field(description="The prompt as it stands: no chat template is applied.")


class TokensRequest(Fields):
    """What the inner `tensorrt_llm` takes."""

    input_ids: Annotated[list[Token], Field(fail_fast=True)]
    input_lengths: Annotated[int, Field(ge=0)] | None = None
    stop_words_list: WordList = Field(default_factory=list)
    bad_words_list: WordList = Field(default_factory=list)
    embedding_bias: list[Weight] = Field(default_factory=list, max_length=MAX_VOCABULARY, fail_fast=True)


Body = GenerateRequest | TokensRequest


def read(data: dict[str, Any], model: TextModel, strict: bool = False, streams: bool = False) -> Body:
    """Any value may be a list of one, as a tensor is. Unless `strict`, an unknown scalar passes, as in Triton.

    `streams` says that the route does so unless it is told otherwise.
    """
    nested = data.pop("parameters", None)
    named = set(data) if strict else set()  # of these keys, none may be unknown
    _merge(data, _from_strings(nested, "parameters"), "parameters")
    is_vllm_style = model.triton_backend == "vllm" or data.get("sampling_parameters") is not None
    sampling = _sampling_parameters(data.pop("sampling_parameters", None))
    named |= sampling.keys()
    _merge(data, sampling, "sampling_parameters")

    kind: type[Body] = TokensRequest if "input_ids" in data else GenerateRequest
    known = spellings(kind)
    fields = _from_tensors(data, known)
    if kind is TokensRequest and fields.get("stop") in ([False], False):
        del fields["stop"]
    elif kind is TokensRequest and fields.get("stop") in ([True], True):
        raise invalid("stop: Parley does not stop a request by its id. Cancel the call instead.")
    if "best_of" in fields and fields["best_of"] == fields.get("n"):  # every reply is returned, so none is chosen
        del fields["best_of"]
    fields = ON_TRITON.remove(fields)
    unknown = {key: data[key] for key in fields if key not in known and key not in _WITHOUT_EFFECT}
    refuse_near_misses(unknown, known)
    for key, value in unknown.items():
        if not isinstance(value, str | int | float) or key in named:
            raise invalid(f"Unknown key {shown(key)}.")

    body = parse(kind, fields, hidden=("str",))
    body = model.complete(body).model_copy(update={"echo": _echoes(body, model, streams)})
    if is_vllm_style and body.max_tokens is None:
        return body.model_copy(update={"max_tokens": max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)})
    return body


def translate(body: Body, name: str, model: TextModel, stream: bool, request_id: str, tenant: str) -> TextRequest:
    if body.max_tokens is None:
        raise invalid("max_tokens: this key is required.")
    samples = (body.top_k or 0) > 0 or bool(body.top_p)
    route: dict[str, Any] = {
        "temperature": 1.0 if samples else 0.0,
        "penalty_rule": "tensorrt",
        "keep_stop": True,
        "logprobs": 0 if body.return_log_probs or body.return_cumulative_logprob else None,
    }
    if model.triton_backend == "vllm":
        route |= {"temperature": 1.0, "penalty_rule": "openai", "keep_stop": False}
    if body.timeout:
        deadline_seconds = min(body.timeout / 1e6, body.deadline_seconds or math.inf)
        body = body.model_copy(update={"deadline_seconds": deadline_seconds})
    if isinstance(body, GenerateRequest):
        return TextRequest(name, body.text_input, body.resolve(**route), stream, id=request_id, tenant=tenant)

    if (body.input_lengths or 0) > len(body.input_ids):
        raise invalid(f"input_lengths is {body.input_lengths}, and input_ids has {len(body.input_ids)} tokens.")
    bias = {str(token): weight for token, weight in enumerate(body.embedding_bias) if weight}
    if len(bias) > MAX_ENTRIES:
        raise invalid(f"embedding_bias: {MAX_ENTRIES} of its entries may be other than 0.")
    route["stop_tokens"] = _words("stop_words_list", body.stop_words_list)
    route["bad_tokens"] = _words("bad_words_list", body.bad_words_list)
    biased = body.model_copy(update={"logit_bias": (body.logit_bias or {}) | bias})
    options = biased.resolve(**route)
    return TextRequest(name, body.input_ids[: body.input_lengths], options, stream, id=request_id, tenant=tenant)


def _from_tensors(data: dict[str, Any], known: dict[str, str]) -> dict[str, Any]:
    """A list of one becomes a scalar where the field is one, and a lone token becomes a list."""
    fields = {}
    for key, value in data.items():
        if known.get(key) in _TOKEN_LISTS:
            fields[key] = value if value is None or isinstance(value, list) else [value]
        elif _is_list_of_one(value) and known.get(key) not in _LISTS:
            fields[key] = value[0]
        else:
            fields[key] = value
    return fields


def _echoes(body: Body, model: TextModel, streams: bool) -> bool:
    if body.wants_prompt is not None:
        return body.wants_prompt
    if model.defaults.wants_prompt is not None:
        return model.defaults.wants_prompt
    if model.triton_backend == "vllm" and (streams if body.stream is None else body.stream):
        return False
    return not model.exclude_input_in_output


def _merge(data: dict[str, Any], nested: Any, name: str) -> None:
    """Adds to `data` the keys of the object that stood under `name`."""
    if nested is not None and (not isinstance(nested, dict) or len(nested) > MAX_KEYS):
        raise invalid(f"{name}: should be an object of at most {MAX_KEYS} keys, not {shown(nested)}.")
    for key, value in (nested or {}).items():
        outer = data.get(key)
        if outer is None:
            data[key] = value
            continue
        agreeing = [None, outer]
        if _is_list_of_one(outer):
            agreeing.append(outer[0])
        if value not in agreeing:
            raise invalid(f"{shown(key)} has one value at the top level and another under `{name}`.")


def _sampling_parameters(given: Any) -> dict[str, Any]:
    """The options as Triton's vLLM backend takes them: JSON in a string, whose numbers may be strings too."""
    given = given[0] if _is_list_of_one(given) else given
    if isinstance(given, str):
        if len(given) > MAX_SAMPLING_CHARACTERS:
            raise invalid(f"sampling_parameters: it may have {MAX_SAMPLING_CHARACTERS} characters.")
        given = bounded_json.loads(given.encode() or b"{}", "sampling_parameters")
    return _from_strings(given, "sampling_parameters")


def _from_strings(given: Any, name: str) -> dict[str, Any]:
    """Triton's parameters have no floats, so clients send numbers as strings."""
    options: dict[str, Any] = {}
    _merge(options, given, name)
    for key, value in options.items():
        if isinstance(value, str) and len(value) < 32 and spellings(GenerateRequest).get(key) not in _TEXTS:
            with suppress(ValueError):
                options[key] = pydantic_core.from_json(value.lower())
    return options


def _is_list_of_one(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 1


def _words(name: str, rows: list[int]) -> tuple[tuple[int, ...], ...]:
    """Two rows: the tokens of all words end to end, and where each word ends, padded with -1."""
    width = len(rows) // 2
    tokens = rows[:width]
    ends = [end for end in rows[width:] if end >= 0]
    if len(rows) % 2 or ends != sorted(ends) or max(ends, default=0) > len(tokens):
        raise invalid(f"{name}: should be two rows, of tokens and of the rising offsets at which words end.")
    return tuple(tuple(tokens[start:end]) for start, end in itertools.pairwise([0, *ends]) if end > start)
