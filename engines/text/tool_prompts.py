"""Writes tools, calls and results into a chat's messages, where its template has no place for them.

Tools and calls have Hermes' tags. A result is a sentence, since a small model repeats `<tool_response>` or its own call
where it should answer. Phi-4-mini has control tokens for all three.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from parley.engines.text.types import Chat

Message = dict[str, Any]
Mark = Callable[[str], str]  # makes control tokens of those in a text of our own

_BEFORE_TOOLS = "You have access to the following tools:\n<tools>"
_AFTER_TOOLS = (
    "</tools>\n\nTo call tools, reply in exactly this format, with no other text:\n"
    '<tool_call>[{"name": "tool_name", "arguments": {"argument": "value"}}]</tool_call>\n'
    "If no tool is needed, answer directly."
)
_RESULT = "The result of {name} is: {content}"
_AFTER_RESULTS = "\n\nNow tell me the answer in your own words{calls}."
MAX_NAMED_TOOLS = 4  # that the words after a result suggest


@dataclass(frozen=True, slots=True)
class Places:
    """What a template shows of a chat."""

    system: bool
    several_systems: bool  # in a row, at the start
    tools: bool
    undescribed_tools: bool  # gpt-oss's template fails on those
    system_tools: bool  # as JSON under a system message's `tools`, which is Phi-4-mini's way
    history: bool  # calls and their results
    parallel: bool  # several calls in one message
    any_ids: bool  # of calls. Mistral's templates want nine letters and digits

    @classmethod
    def probe(cls, render: Callable[[Chat], str]) -> "Places":
        """`render` gives an empty text for a chat that the template refuses."""
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
        function = {"name": "offered_probe", "description": "A probe", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        undescribed = [{"type": "function", "function": {"name": "offered_probe", "parameters": parameters}}]
        user = {"role": "user", "content": "user_probe"}
        system = {"role": "system", "content": "system_probe"}

        def shows_calls(*names: str, id_length: int = 9) -> bool:
            ids = [str(number) * id_length for number in range(len(names))]
            functions = [{"name": name, "arguments": {"key": "value"}} for name in names]
            calls = [{"id": id, "type": "function", "function": each} for id, each in zip(ids, functions, strict=True)]
            results = [{"role": "tool", "tool_call_id": id, "content": "result_probe"} for id in ids]
            text = render(Chat([user, {"role": "assistant", "content": "", "tool_calls": calls}, *results], tools))
            return all(name in text for name in (*names, "result_probe"))

        # A template that shows not even the user's text tells nothing, and gets its system messages as they are.
        is_opaque = "user_probe" not in render(Chat([user]))
        return cls(
            system=is_opaque or "system_probe" in render(Chat([system, user])),
            several_systems=is_opaque or render(Chat([system, system, user])).count("system_probe") > 1,
            tools="offered_probe" in render(Chat([user], tools)),
            undescribed_tools="offered_probe" in render(Chat([user], undescribed)),
            system_tools="offered_probe" in render(Chat([system | {"tools": "offered_probe"}, user])),
            history=shows_calls("first_probe"),
            parallel=shows_calls("first_probe", "second_probe"),
            any_ids=shows_calls("first_probe", id_length=24),
        )


def may_need_adapting(chat: Chat) -> bool:
    return _uses_tools(chat) or (bool(chat.messages) and chat.messages[0]["role"] == "system")


def _uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)


def adapted(chat: Chat, places: Places, mark: Mark) -> Chat:
    if not places.several_systems:
        chat = replace(chat, messages=_with_one_system(chat.messages))
    if _uses_tools(chat):
        chat = _adapted_tools(chat, places, mark)
    return chat if places.system else replace(chat, messages=_without_system(chat.messages))


def _adapted_tools(chat: Chat, places: Places, mark: Mark) -> Chat:
    messages = chat.messages
    tools = chat.tools
    if not places.history:
        messages = _history_in_tokens(messages, mark) if places.system_tools else _history_in_text(chat, mark)
    elif not places.parallel:
        messages = list(_one_call_each(messages))
    if places.history and not places.any_ids:
        messages = list(map(_with_short_ids, messages))
    if tools and not places.tools:
        messages = _with_tools(messages, tools, places, mark)
    elif tools and not places.undescribed_tools:
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    return replace(chat, messages=messages, tools=tools)


def _with_one_system(messages: list[Message]) -> list[Message]:
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}, *messages[len(leading) :]]


def _without_system(messages: list[Message]) -> list[Message]:
    """Its text goes at the start of the user's first turn."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if not rest or rest[0]["role"] != "user":
        return [first | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def _short_id(id: str | None) -> str:
    """A hash, so that a call keeps its ID from step to step and the prompt stays cached."""
    if id and re.fullmatch(r"[a-zA-Z0-9]{9}", id):
        return id
    return hashlib.sha256((id or "").encode()).hexdigest()[:9]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_tools(messages: list[Message], tools: list[dict[str, Any]], places: Places, mark: Mark) -> list[Message]:
    first, *rest = messages
    if places.system_tools:
        listed = {"tools": _as_json([tool["function"] for tool in tools])}
        if first["role"] == "system":
            return [first | listed, *rest]
        return [{"role": "system", "content": ""} | listed, *messages]
    offer = mark(_BEFORE_TOOLS) + _as_json(tools) + mark(_AFTER_TOOLS)
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{offer}"}, *rest]
    if places.system:
        return [{"role": "system", "content": offer}, *messages]
    return [first | {"content": f"{offer}\n\n{first['content']}"}, *rest]


def _calls_in_text(message: Message, opening: str, closing: str) -> Message:
    calls = opening + _as_json([call["function"] for call in message["tool_calls"]]) + closing
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], calls]))}


def _history_in_text(chat: Chat, mark: Mark) -> list[Message]:
    """Results are the user's turn, with what the user says after them, since some templates demand alternation."""
    messages = chat.messages
    uncalled = dict.fromkeys(tool["function"]["name"] for tool in chat.tools or ())
    names: dict[str | None, str] = {}  # by the ID of each call so far
    turns: list[list[Message]] = []
    for before, message, after in zip([{}, *messages], messages, [*messages[1:], {}], strict=False):
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                names[call.get("id")] = call["function"]["name"]
                uncalled.pop(call["function"]["name"], None)
            message = _calls_in_text(message, mark("<tool_call>"), mark("</tool_call>"))
        elif message["role"] == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name", "the call")
            result = _RESULT.format(name=name, content=message["content"])
            message = {"role": "user", "content": result + _after_result(after, list(uncalled))}
        if before.get("role") == "tool" and message["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n".join(each["content"] for each in turn)} for turn in turns]


def _after_result(following: Message, uncalled: list[str]) -> str:
    """It depends on nothing later in the chat than the next message, so that the next step finds it cached."""
    if following.get("role") in ("tool", "user"):
        return ""
    tools = ", ".join(uncalled) if len(uncalled) <= MAX_NAMED_TOOLS else "another tool"
    return _AFTER_RESULTS.format(calls=f", or call {tools}" if tools else "")


def _history_in_tokens(messages: list[Message], mark: Mark) -> list[Message]:
    written = []
    for message in messages:
        if "tool_calls" in message:
            message = _calls_in_text(message, mark("<|tool_call|>"), mark("<|/tool_call|>"))
        written.append(message | {"role": "tool_response"} if message["role"] == "tool" else message)
    return written


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, just before its result. Llama 3's and gpt-oss's templates need that."""
    turn: Message = {}
    unanswered: list[dict[str, Any]] = []

    def asking(call: dict[str, Any]) -> Message:
        nonlocal turn
        unanswered.remove(call)
        message = turn | {"tool_calls": [call]}
        turn = {"role": "assistant", "content": ""}  # its words and its reasoning stand once
        return message

    for message in messages:
        if message["role"] == "tool" and unanswered:
            answered = (call for call in unanswered if call.get("id") == message.get("tool_call_id"))
            yield asking(next(answered, unanswered[0]))
        else:
            yield from map(asking, list(unanswered))
        if "tool_calls" in message:
            turn = message
            unanswered = list(message["tool_calls"])
        else:
            yield message
    yield from map(asking, list(unanswered))
