"""A reply's text, by the same code as a chat completion's."""

import itertools
import secrets
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from parley.app.api.openai.chat import ChatCompletion
from parley.app.api.openai.realtime.requests import MAX_OUTPUT_TOKENS, NamedFunction, ReplyOptions
from parley.app.api.openai.requests import ChatRequest
from parley.app.api.openai.tools import ToolPolicy
from parley.app.conversation.history import Line, joined
from parley.app.conversation.items import Call, new_id
from parley.app.conversation.reply import Finished, Order
from parley.app.conversation.services import Services
from parley.app.options.validation import parse
from parley.engines.text.types import Usage


@dataclass(frozen=True, slots=True)
class ChatOptions:
    body: dict[str, Any]  # of a chat request, but for its model and messages
    insists: bool  # its `tool_choice` holds even after a tool's result


def chat_options(reply: ReplyOptions, insists: bool) -> ChatOptions:
    """Raises ParleyError now, for what a chat request would be refused."""
    choice: Any = reply.tool_choice
    if isinstance(choice, NamedFunction):
        choice = {"type": "function", "function": {"name": choice.name}}
    body = {
        "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in reply.tools],
        "tool_choice": choice,
        "parallel_tool_calls": reply.parallel_tool_calls,
        "max_tokens": None if reply.max_output_tokens == "inf" else reply.max_output_tokens,
        "temperature": reply.temperature,
        "reasoning_effort": reply.reasoning and reply.reasoning.effort,
    }
    if reply.tools:  # a client may name its choice before it names its tools
        ToolPolicy.of(parse(ChatRequest, body | {"model": "", "messages": [{"role": "user", "content": ""}]}))
    return ChatOptions(body, insists and choice not in ("auto", "none"))


class ChatWriter:
    """Of one session."""

    def __init__(self, services: Services, tenant: str, session_id: str) -> None:
        self._services = services
        self._tenant = tenant
        self._session_id = session_id
        self._seed = secrets.randbits(31)

    async def __call__(self, order: Order) -> AsyncGenerator[str | Finished]:
        name, model = self._services.settings.text_model(order.model)
        body = self._body(order)
        body["temperature"] = next(
            each for each in (body["temperature"], model.defaults.temperature, 0.0) if each is not None
        )
        if order.is_turn:  # any other ends with the context, as a chat's does
            body["max_tokens"] = body["max_tokens"] or model.defaults.max_tokens or MAX_OUTPUT_TOKENS
        request = parse(ChatRequest, body)
        conversation = self._session_id if order.is_turn else ""
        completion = ChatCompletion(
            self._services.jobs, request, name, model, self._session_id, self._tenant, conversation
        )
        finished = Finished()
        async with aclosing(completion.choices()) as choices:
            async for choice in choices:
                if isinstance(choice, Usage):
                    finished.usage.prompt_tokens += choice.prompt_tokens
                    finished.usage.cached_tokens += choice.cached_tokens
                    finished.usage.completion_tokens += choice.completion_tokens
                    continue
                if text := choice["delta"].get("content"):
                    yield text
                finished.calls += map(_call, choice["delta"].get("tool_calls", ()))
                finished.is_cut_short = choice["finish_reason"] == "length"
        yield finished

    def _body(self, order: Order) -> dict[str, Any]:
        options: ChatOptions = order.writing
        system = [{"role": "system", "content": order.instructions}] if order.instructions else []
        messages = [*system, *map(_message, joined(order.lines))] or [{"role": "user", "content": ""}]
        # A reply that is begun again must come out the same, and the next turn's must not.
        seed = self._seed + zlib.crc32(repr(messages).encode())
        body = options.body | {"model": order.model, "messages": messages, "seed": seed}
        has_result = messages[-1]["role"] == "tool"
        if not body["tools"] or (has_result and not options.insists and body["tool_choice"] != "none"):
            body["tool_choice"] = "auto"  # a session that forces a call would otherwise never say a word
        if has_result and not options.insists and _repeats_its_calls(messages):
            body["tool_choice"] = "none"  # a small model would go on calling for ever
        return body | {"stream": True, "n": 1, "beam_width": 1}


def _repeats_its_calls(messages: list[dict[str, Any]]) -> bool:
    """Whether the last two replies made the same calls, with no word from the caller between."""
    since_the_caller = itertools.takewhile(lambda message: message["role"] != "user", reversed(messages))
    replies = [message["tool_calls"] for message in since_the_caller if "tool_calls" in message][:2]
    called = [{(call["function"]["name"], call["function"]["arguments"]) for call in calls} for calls in replies]
    return len(called) == 2 and called[0] == called[1]


def _message(line: Line) -> dict[str, Any]:
    message: dict[str, Any] = {"role": line.role, "content": line.text}
    if line.calls:
        message["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in line.calls
        ]
    if line.call_id:
        message["tool_call_id"] = line.call_id
    return message


def _call(call: dict[str, Any]) -> Call:
    return Call(new_id("item"), call["id"], call["function"]["name"], call["function"]["arguments"])
