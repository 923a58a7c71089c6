"""Tool calls: forced through a grammar, or recognised in the Hermes and Mistral formats."""

import json
import re
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from app.openai.requests import ChatRequest, Function, Tool
from app.options import checked_guide
from app.validation import did_you_mean, invalid
from engines.text.types import Guide

HERMES, MISTRAL = "<tool_call>", "[TOOL_CALLS]"
MOST_FORCED_CALLS = 16

# What stands before a call's JSON. Newer Mistral models write the name there.
_OPENING = re.compile(r"(?:<tool_call>|\[TOOL_CALLS\](?:\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?)?)\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>)?\s*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True, slots=True)
class Policy:
    """What a request allows its reply to call."""

    recognised: bool  # calls are looked for in free text
    guide: Guide | None  # or the whole reply is a JSON list of them
    parallel: bool

    @classmethod
    def of(cls, body: ChatRequest) -> "Policy":
        functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in functions:
                raise invalid(f"tool_choice: {name!r} is not among the tools.{did_you_mean(name, functions)}")
            return cls(False, _guide([functions[name]], 1), False)
        if choice != "required":
            return cls(choice == "auto" and bool(functions), None, body.parallel_tool_calls)
        if not functions:
            raise invalid("tool_choice: 'required' needs at least one tool.")
        most = MOST_FORCED_CALLS if body.parallel_tool_calls else 1
        return cls(False, _guide(list(functions.values()), most), body.parallel_tool_calls)

    def split(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """The calls in a text that starts with one, and what else it says. What is not a call stays text."""
        rest, calls = "", []
        for found in _scan(MISTRAL + text if self.guide else text):
            if isinstance(found, str):
                rest += found
            else:
                calls += found
        return (rest, calls if self.parallel else calls[:1]) if calls else (text, [])


def _guide(functions: list[Function], most: int) -> Guide:
    """Each schema is compiled apart, so that its own `$ref`s hold."""
    style = {"x-guidance": {"whitespace_pattern": " ?", "coerce_one_of": True}}
    rules = [f'start: "[" call (", " call){{0,{most - 1}}} "]"' if most > 1 else 'start: "[" call "]"']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        schema = {"type": "object"} | (function.parameters or {"properties": {}}) | style
        if "properties" in schema and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
            schema.setdefault("additionalProperties", False)  # or a model may invent arguments without end
        rules += [f'call_{index}: {opening} arguments_{index} "}}"', f"arguments_{index}: %json {json.dumps(schema)}"]
    return checked_guide(Guide("grammar", "\n".join(rules)))


def _scan(text: str) -> Iterator[str | list[dict[str, Any]]]:
    position = 0
    while opening := _OPENING.search(text, position):
        try:
            value, end = _DECODER.raw_decode(text, opening.end())
            named = [{"name": opening["name"], "arguments": value}] if opening["name"] else value
            calls = [_call(each) for each in (named if isinstance(named, list) else [named])]
        except (ValueError, RecursionError):
            yield text[position : opening.end()]
            position = opening.end()
        else:
            yield text[position : opening.start()]
            yield calls
            closing = _CLOSING.match(text, end)
            position = closing.end() if closing else end
    yield text[position:]


def _call(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (value["name"] + arguments).encode()  # JSON can spell half a surrogate pair, which no reply can carry
    # Nine letters and digits, because Mistral's templates accept no other ID when it comes back.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": identifier, "type": "function", "function": {"name": value["name"], "arguments": arguments}}
