"""`/v1/chat/completions`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pydantic_core

from app.openai import tools
from app.openai.answer import MARKERS, AnswerReader
from app.openai.replies import Render, options_of, token_text
from app.openai.requests import ChatRequest, Content, Message
from app.settings import TextModel
from app.validation import invalid, shown
from engines.text.types import Chat, Delta, Logprob, Output, TextRequest
from engines.types import Code, ParleyError


def translate(body: ChatRequest, name: str, model: TextModel) -> tuple[list[TextRequest], Render]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs needs `logprobs: true`.")
    if body.echo:
        raise ParleyError(Code.UNSUPPORTED, "echo: a chat's reply cannot hold its prompt.")
    policy = tools.Policy.of(body)
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    options = options_of(
        body.model_copy(update={"echo": False}), model, policy.guide, logprobs=logprobs, markers=MARKERS
    )
    variables = (
        {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    ) | body.chat_template_kwargs
    offered = [tool.model_dump(exclude_none=True) for tool in body.tools]
    chat = Chat([_for_template(message) for message in body.messages], offered or None, variables)
    readers: dict[int, AnswerReader] = {}

    def render(_number: int, output: Output) -> Iterator[dict[str, Any]]:
        for delta in output.deltas:
            first = delta.index not in readers
            if first:
                readers[delta.index] = AnswerReader(policy, output.starts_thinking, guided=options.guide is not None)
            if choice := _choice(delta, readers[delta.index], body, first):
                yield choice

    return [TextRequest(name, chat, options, body.stream)], render


def _choice(delta: Delta, reader: AnswerReader, body: ChatRequest, first: bool) -> dict[str, Any] | None:
    piece = reader.read(delta.text, last=delta.finish_reason is not None)
    message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
    if piece.reasoning:
        message |= {"reasoning_content": piece.reasoning, "reasoning": piece.reasoning}  # clients read one or the other
    if piece.content:
        message["content"] = piece.content
    if piece.calls:
        message["tool_calls"] = [call | ({"index": i} if body.stream else {}) for i, call in enumerate(piece.calls)]
        message["content"] = piece.content or None
    if not (message or delta.logprobs or delta.finish_reason):
        return None
    return {
        "index": delta.index,
        "delta" if body.stream else "message": message,
        "logprobs": {"content": [_scored(logprob) for logprob in delta.logprobs]} if body.logprobs else None,
        "finish_reason": "tool_calls" if piece.calls and delta.finish_reason == "stop" else delta.finish_reason,
    }


def _scored(logprob: Logprob) -> dict[str, Any]:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": token_text(each.piece), "logprob": each.value, "bytes": list(each.piece)}

    return entry(logprob) | {"top_logprobs": [entry(each) for each in logprob.alternatives]}


def _for_template(message: Message) -> dict[str, Any]:
    """Templates expect plain text, and a tool's arguments as an object."""
    content = "\n".join(map(_text, message.content)) if isinstance(message.content, list) else message.content
    if content is None and message.role != "assistant":
        raise invalid(f"messages: a {message.role} message needs `content`.")
    converted: dict[str, Any] = message.model_dump(exclude_none=True) | {"content": content or ""}
    if message.role == "developer":
        converted["role"] = "system"
    if not converted.get("tool_calls"):
        converted.pop("tool_calls", None)
    for call in converted.get("tool_calls", ()):
        with suppress(ValueError):
            call["function"]["arguments"] = pydantic_core.from_json(call["function"].get("arguments") or "{}")
    return converted


def _text(part: Content) -> str:
    if part.type not in ("text", "refusal"):
        raise ParleyError(
            Code.UNSUPPORTED, f"messages: Parley reads text, not images, audio or files ({shown(part.type)})."
        )
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise invalid(f"messages: a part of type {part.type} needs the key `{part.type}`.")
    return text
