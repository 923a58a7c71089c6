"""Reads tool calls in the forms of Hermes and Qwen, Mistral, Llama 3, Phi-4-mini, Qwen3-Coder and gpt-oss."""

import json
import re
import secrets
import string
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pydantic_core

MISTRAL = "[TOOL_CALLS]"
LLAMA = "<|python_tag|>"
PHI = "functools"  # only at a reply's start
OPENINGS = "<tool_call>", MISTRAL, LLAMA, "<|tool_call|>", "<function="
# Some tokenizers mark these as special, and the engine would otherwise drop them.
MARKERS = (*OPENINGS, "</tool_call>", "<|/tool_call|>", "[CALL_ID]", "[ARGS]")
MAX_HEAD_CHARACTERS = 32  # after an opening, that may yet turn out to be more of it, such as Mistral's `[ARGS]`

_OPENING = re.compile(
    r"(?:<tool_call>\s*)?<function=(?P<xml>[^>\s]{1,200})>\s*"
    r"|(?:\[TOOL_CALLS\](?:\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?)?"
    r"|<tool_call>|<\|tool_call\|>|<\|python_tag\|>|(?=<function=))\s*"
)
_CLOSING = re.compile(r"\s*(?:</function>)?\s*(?:</tool_call>|<\|/tool_call\|>|<\|call\|>)?\s*")
_ANOTHER = re.compile(r'[;,]?\s*(?=\{\s*"(?:name|type)")')
_PARAMETER = re.compile(r"<parameter=([^>\n]{1,200})>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL)
_PYTHON_VALUES = {"True": True, "False": False, "None": None}  # as a template writes them
_DECODER = json.JSONDecoder()

Call = dict[str, Any]  # as a reply has it
Schemas = Mapping[str, dict[str, Any]]  # of the functions' parameters, by their names


@dataclass(slots=True)
class Reading:
    """Of a text that starts with a call. It stops at the first call that is not whole."""

    calls: list[Call] = field(default_factory=list)
    text: str = ""  # between and after them
    unfinished: bool = False
    malformed: bool = False  # no more text could mend it


class _UnfinishedError(Exception):
    pass


def read(text: str, schemas: Schemas) -> Reading:
    reading = Reading()
    position = 0
    while opening := _OPENING.search(text, position):
        reading.text += text[position : opening.start()]
        try:
            position = _read_calls(text, opening, schemas, reading.calls)
        except _UnfinishedError:
            reading.unfinished = True
            return reading
        except (ValueError, RecursionError):
            reading.malformed = True
            return reading
    reading.text += text[position:]
    return reading


def _read_calls(text: str, opening: re.Match[str], schemas: Schemas, calls: list[Call]) -> int:
    """Adds those that follow one opening. Returns where they end."""
    name = opening["xml"] or opening["name"]
    start = opening.end()
    if opening["xml"] and not text.startswith("{", start):
        end = text.find("</function>", start)
        if end < 0:
            raise _UnfinishedError
        calls.append(_call({"name": name, "arguments": _parameters(text[start:end], schemas.get(name, {}))}))
        return _after(_CLOSING, text, end)
    while True:
        value, end = _json_at(text, start)
        if name:
            value = {"name": name, "arguments": value}
        calls += [_call(each) for each in (value if isinstance(value, list) else [value])]
        end = _after(_CLOSING, text, end)
        start = _after(_ANOTHER, text, end)
        if name or not _ANOTHER.match(text, end):
            return end


def _after(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _json_at(text: str, start: int) -> tuple[Any, int]:
    with suppress(ValueError):
        return _DECODER.raw_decode(text, start)
    rest = text[start:]
    try:
        pydantic_core.from_json(rest)
    except ValueError as error:
        may_go_on = str(error).startswith("EOF") or rest.startswith("<function=") or len(rest) < MAX_HEAD_CHARACTERS
        if not may_go_on:
            raise
    raise _UnfinishedError


def _parameters(body: str, schema: dict[str, Any]) -> dict[str, Any]:
    """XML's values have no quotes, so the schema says which are strings."""
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    return {key: _typed(value, properties.get(key)) for key, value in _PARAMETER.findall(body)}


def _typed(value: str, schema: Any) -> Any:
    types = _types(schema)
    if "string" in types and not ("null" in types and value in ("null", "None")):
        return value
    with suppress(ValueError):
        return pydantic_core.from_json(value, allow_inf_nan=False)
    return _PYTHON_VALUES.get(value.strip(), value)


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    branches = schema.get("anyOf")
    others = [kind for branch in branches for kind in _types(branch)] if isinstance(branches, list) else []
    return (own if isinstance(own, list) else [own]) + others


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    (value["name"] + arguments).encode()  # JSON can spell half a surrogate pair, which no reply can carry
    # Nine letters and digits, because Mistral's templates accept no other ID when it comes back.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": identifier, "type": "function", "function": {"name": value["name"], "arguments": arguments}}
