"""What a request allows its reply to call, and the grammars that hold calls to that."""

import functools
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic_core

from parley.app.api.openai.call_forms import PHI, Call, Schemas
from parley.app.api.openai.requests import AllowedToolChoice, ChatRequest, Function, Tool
from parley.app.api.openai.schemas import surely_fits
from parley.app.options.schemas import enforceable
from parley.app.options.text import checked_guide, schema_guide
from parley.app.options.validation import did_you_mean, invalid
from parley.engines.text.types import JSON_STYLE, Guide

MAX_FORCED_CALLS = 16


@dataclass(frozen=True)
class ToolPolicy:
    recognised: bool  # calls are looked for in free text
    guide: Guide | None  # or the whole reply is a JSON list of them
    parallel: bool
    offered: list[Function] = field(default_factory=list)  # to the model

    @classmethod
    def of(cls, body: ChatRequest) -> "ToolPolicy":
        """Raises ParleyError, also for a strict function's schema that no grammar can hold."""
        functions = [tool.function for tool in body.tools]
        for function in functions:
            if function.strict:
                _schema(function)
        choice = body.tool_choice
        if isinstance(choice, Tool):
            guide = _forcing(_among(functions, [choice]), max_calls=1)
            return cls(recognised=False, guide=guide, parallel=False, offered=functions)
        if isinstance(choice, AllowedToolChoice):
            functions = _among(functions, choice.allowed_tools.tools)
            mode: str = choice.allowed_tools.mode
        else:
            mode = choice
        offered = [] if mode == "none" else functions
        policy = cls(recognised=bool(offered), guide=None, parallel=body.parallel_tool_calls, offered=offered)
        return policy.required() if mode == "required" else policy

    @functools.cached_property
    def schemas(self) -> Schemas:
        return {function.name: function.parameters or {} for function in self.offered}

    @functools.cached_property
    def heads(self) -> tuple[str, ...]:
        """How a reply begins, without its white space, that is a call with no marker. Llama 3 writes those."""
        if not self.recognised:
            return ()
        starts = "{", "[{", '{"type":"function",'
        keys = "parameters", "arguments"
        named = (f'{start}"name":"{name}","{key}"' for name in self.schemas for start in starts for key in keys)
        return (f"{PHI}[", *named)

    def required(self) -> "ToolPolicy":
        if not self.offered:
            raise invalid("tool_choice: 'required' needs at least one tool.")
        max_calls = MAX_FORCED_CALLS if self.parallel else 1
        return replace(self, recognised=False, guide=_forcing(self.offered, max_calls))

    def correction(self, calls: list[Call], then_more: bool = False) -> Guide | None:
        """A guide to write these calls again, unless they surely fit. It keeps those that do as they are.

        With `then_more`, at least one call follows them, in place of a broken one.
        """
        if self.guide:
            return None
        if then_more and not calls:
            return self.required().guide
        numbers = {function.name: number for number, function in enumerate(self.offered)}
        any_call = "(" + " | ".join(f"call_{number}" for number in numbers.values()) + ")"
        written: list[str] = []
        needed: set[int] = set()
        for call in calls:
            name = call["function"]["name"]
            if self.fits(call):
                written.append(_literal(_as_written(name, call["function"]["arguments"])))
            elif name in numbers:
                written.append(f"call_{numbers[name]}")
                needed.add(numbers[name])
            else:
                written.append(any_call)
                needed.update(numbers.values())
        if then_more:
            written.append(f'{any_call} (", " {any_call}){{0,{max(1, MAX_FORCED_CALLS - len(calls) - 1)}}}')
            needed.update(numbers.values())
        if not needed:
            return None
        start = 'start: "[" ' + ' ", " '.join(written) + ' "]"'
        rules = [_rules(number, self.offered[number]) for number in sorted(needed)]
        return checked_guide(Guide("grammar", "\n".join([start, *rules])))

    def fits(self, call: Call) -> bool:
        """Whether it surely names an offered function and fits its schema."""
        functions = {function.name: function for function in self.offered}
        function = functions.get(call["function"]["name"])
        return function is not None and _fits(call["function"]["arguments"], function)

    def may_keep(self, calls: list[Call]) -> bool:
        """Whether they can stand as they are, if no grammar can be made of their schemas."""
        lenient = {function.name for function in self.offered if not function.strict}
        return bool(calls) and all(call["function"]["name"] in lenient for call in calls)


def _among(functions: list[Function], chosen: list[Tool]) -> list[Function]:
    known = {function.name for function in functions}
    names = {tool.function.name for tool in chosen}
    unknown = names - known
    if unknown:
        raise invalid(f"tool_choice: {min(unknown)!r} is not among the tools.{did_you_mean(min(unknown), known)}")
    return [function for function in functions if function.name in names]


def _forcing(functions: list[Function], max_calls: int) -> Guide:
    """A grammar for a JSON list of calls to these functions."""
    rules = [f'start: "[" call (", " call){{0,{max_calls - 1}}} "]"' if max_calls > 1 else 'start: "[" call "]"']
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(functions))))
    rules += [_rules(number, function) for number, function in enumerate(functions)]
    return checked_guide(Guide("grammar", "\n".join(rules)))


def _rules(number: int, function: Function) -> str:
    """Each schema is compiled apart, so that its own `$ref`s hold."""
    opening = _literal(f'{{"name": "{function.name}", "arguments": ')
    schema = _schema(function)
    schema["x-guidance"] = JSON_STYLE | {"lenient": not function.strict}
    return f'call_{number}: {opening} arguments_{number} "}}"\narguments_{number}: %json {schema_guide(schema).source}'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_written(name: str, arguments: str) -> str:
    """A call as a model would write it."""
    value: Any = arguments
    with suppress(ValueError):
        value = pydantic_core.from_json(arguments)
    return json.dumps({"name": name, "arguments": value}, ensure_ascii=False)


def _schema(function: Function) -> dict[str, Any]:
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    if "properties" in schema and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
        schema.setdefault("additionalProperties", False)  # or a model may invent arguments without end
    return enforceable(schema, bool(function.strict), f"tools.{function.name}.parameters")


def _fits(arguments: str, function: Function) -> bool:
    try:
        return surely_fits(pydantic_core.from_json(arguments, allow_inf_nan=False), _schema(function))
    except ValueError:
        return False
