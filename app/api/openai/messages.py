"""A chat request as its model's template expects it: plain text, and a tool's arguments as an object."""

from contextlib import suppress
from typing import Any

import pydantic_core

from parley.app.api.openai.requests import ChatRequest, Content, Function, Message, ToolCall
from parley.app.options import bounded_json
from parley.app.options.validation import invalid, shown
from parley.engines.text.types import Chat
from parley.engines.types import Code, ParleyError


def chat_of(body: ChatRequest, offered: list[Function]) -> Chat:
    calls = [call for message in body.messages for call in message.get("tool_calls") or ()]
    arguments = "".join(call["function"].get("arguments") or "" for call in calls)
    bounded_json.check_size(arguments.encode(), "messages: the JSON in the tool calls")

    hints = {"reasoning_effort": body.reasoning_effort, "verbosity": body.verbosity}
    variables = {name: hint for name, hint in hints.items() if hint} | body.chat_template_kwargs
    tools = [{"type": "function", "function": _function(function)} for function in offered]
    _check_begun_reply(body)
    opens_turn = body.add_generation_prompt and not body.continues
    return Chat(list(map(_message, body.messages)), tools or None, variables, opens_turn, body.continues)


def _check_begun_reply(body: ChatRequest) -> None:
    *earlier, last = body.messages
    if any(message.get("prefix") for message in earlier) or (last.get("prefix") and last["role"] != "assistant"):
        raise invalid("messages: only the last can have `prefix`, and only if it is the assistant's.")
    if body.continues and last.get("tool_calls"):
        raise invalid("messages: one with `tool_calls` cannot be continued.")
    if body.continue_final_message and body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
        raise invalid("continue_final_message and add_generation_prompt cannot both be true.")


def _function(function: Function) -> dict[str, Any]:
    return {key: value for key, value in function if key != "strict" and value is not None}


def _message(message: Message) -> dict[str, Any]:
    role = message["role"]
    content = message.get("content")
    if message.get("function_call") or message.get("audio"):
        raise ParleyError(Code.UNSUPPORTED, "messages: Parley does not support `audio` or the old `function_call`.")
    if content is None and role != "assistant":
        raise invalid(f"messages: a {role} message needs `content`.")
    if isinstance(content, list):
        content = "\n".join(map(_text, content))
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    converted = {
        "role": "system" if role == "developer" else role,
        "content": content or message.get("refusal") or "",
        "name": message.get("name"),
        # Templates differ in their name for it. gpt-oss's refuses its own beside both content and a call.
        "reasoning_content": reasoning,
        "reasoning": reasoning,
        "thinking": None if content and message.get("tool_calls") else reasoning,
        "tool_calls": list(map(_call, message.get("tool_calls") or ())) or None,
        "tool_call_id": message.get("tool_call_id"),
    }
    return {key: value for key, value in converted.items() if value is not None}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: Any = call["function"].get("arguments") or "{}"
    with suppress(ValueError):
        arguments = pydantic_core.from_json(arguments)
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return identity | {"type": "function", "function": {"name": call["function"]["name"], "arguments": arguments}}


def _text(part: Content) -> str:
    kind = part["type"]
    if kind not in ("text", "refusal"):
        raise ParleyError(Code.UNSUPPORTED, f"messages: Parley reads text, not images, audio or files ({shown(kind)}).")
    text = part.get("text") if kind == "text" else part.get("refusal")
    if text is None:
        raise invalid(f"messages: a part of type {kind} needs the key `{kind}`.")
    return text
