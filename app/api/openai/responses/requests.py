"""A request of the Responses API, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from parley.app.api.openai import requests as chat
from parley.app.api.openai.requests import MAX_ALTERNATIVES, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, StrictModel
from parley.app.options.text_refusals import Feature, Unsupported
from parley.app.options.validation import invalid, parse, refuse_near_misses, shown
from parley.engines.types import Code, ParleyError

Item = dict[str, Any]
LOGPROBS = "message.output_text.logprobs"
_STATEFUL = "stored state: send the whole history as `input`"
_UNSUPPORTED = Unsupported(
    {
        r"previous_response_id|conversation": Feature(_STATEFUL),
        r"background": Feature("a response that outlives its request"),
        r"prompt": Feature("stored prompts: send `instructions`"),
        r"truncation": Feature("dropping the start of a prompt", off=("disabled",)),
        r"context_management": Feature("compacting a history"),
        r"n|num_return_sequences": Feature("several replies on this route", off=(1,)),
        r"messages|response_format": Feature("this key of a chat here: use `input` and `text.format`"),
    }
)
_TEXT_PARTS = "input_text", "output_text", "text", "reasoning_text", "summary_text"


class Text(StrictModel):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class Reasoning(StrictModel):
    effort: str | None = None
    summary: str | None = Field(None, description="No summary is made: the reasoning comes whole.")


class ResponseRequest(StrictModel):
    """It takes a chat's other options too."""

    model: str
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    tools: list[Item] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Item = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    include: list[str] = Field([], max_length=64, fail_fast=True)
    metadata: dict[str, str] | None = None
    max_tool_calls: int | None = Field(None, description="It limits hosted tools, of which there are none.")


def read(data: dict[str, Any]) -> tuple[ResponseRequest, chat.ChatRequest]:
    data = _UNSUPPORTED.remove({key: value for key, value in data.items() if value is not None})
    body = parse(ResponseRequest, data, hidden=("str",))
    others = {key: value for key, value in data.items() if key not in ResponseRequest.model_fields}
    unknown = others.keys() - chat.ChatRequest.model_fields.keys() - chat.WITHOUT_EFFECT
    refuse_near_misses(unknown - {"max_completion_tokens"}, ResponseRequest.model_fields)
    refuse_near_misses(data.get("text", ()), Text.model_fields)
    refuse_near_misses(data.get("reasoning", ()), Reasoning.model_fields)
    translated = {
        "model": body.model,
        "messages": _messages(body),
        "tools": [_tool(tool, "tools") for tool in body.tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _format(body.text.format),
        "verbosity": body.text.verbosity,
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
        "logprobs": True if LOGPROBS in body.include or body.top_logprobs else None,
        "top_logprobs": body.top_logprobs,
    }
    given = {key: value for key, value in translated.items() if value is not None}
    return body, chat.read(chat.ChatRequest, others | given)


def _refusal(place: str, what: str) -> ParleyError:
    return ParleyError(Code.UNSUPPORTED, f"{place}: Parley does not support {what}.")


def _tool(tool: Any, place: str) -> Item:
    kind = tool.get("type") if isinstance(tool, dict) else tool
    if kind != "function" or not isinstance(tool, dict):
        raise _refusal(place, f"the tool {shown(kind)}, but only functions")
    return {"type": "function", "function": {key: tool[key] for key in chat.Function.model_fields if key in tool}}


def _tool_choice(choice: str | Item) -> str | Item:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return _tool(choice, "tool_choice")
    tools = choice.get("tools")
    if not isinstance(tools, list):
        raise invalid("tool_choice.tools: this key is required, as a list.")
    allowed = {"mode": choice.get("mode", "auto"), "tools": [_tool(tool, "tool_choice.tools") for tool in tools]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _format(format: Item | None) -> Item | None:
    return {"type": "json_schema", "json_schema": format} if format and format.get("type") == "json_schema" else format


def _messages(body: ResponseRequest) -> list[Item]:
    """The items of one response, which are its reasoning, its message and its calls, make one message."""
    messages: list[Item] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not (items or messages):
        raise invalid("input: it needs at least one item.")

    def reply(*without: str) -> Item:
        """The assistant's message that is still open, unless it has one of these keys already."""
        if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in without):
            messages.append({"role": "assistant"})
        return messages[-1]

    for number, item in enumerate(items):
        place = f"input.{number}"
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message" if item.get("role") == "assistant":
                reply("content")["content"] = _text(item.get("content"), f"{place}.content")
            case "message":
                messages.append({"role": item.get("role"), "content": _text(item.get("content"), f"{place}.content")})
            case "reasoning":
                parts = item.get("content") or item.get("summary") or ""
                reply("reasoning", "content", "tool_calls")["reasoning"] = _text(parts, place)
            case "function_call":
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
            case "function_call_output":
                output = _text(item.get("output"), f"{place}.output")
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case "item_reference":
                raise _refusal(f"{place}: item_reference", _STATEFUL)
            case other:
                raise _refusal(place, f"items of type {shown(other)}")
        if item.get("prefix") is not None:  # the chat's own rules then say where it may stand
            messages[-1]["prefix"] = item["prefix"]
    return messages


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or len(content) > MAX_PARTS:
        raise invalid(f"{place}: should be a string, or a list of up to {MAX_PARTS} parts, not {shown(content)}.")
    return "\n".join(_part(part, f"{place}.{number}") for number, part in enumerate(content))


def _part(part: Any, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in (*_TEXT_PARTS, "refusal"):
        raise _refusal(place, f"parts of type {shown(kind)}, but only text")
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(part.get(key), str):
        raise invalid(f"{place}.{key}: this key is required, as a string.")
    return part[key]
