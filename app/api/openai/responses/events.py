"""A chat's choices as a response, and as the events that build it."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from parley.app.api.openai.call_forms import Call
from parley.app.api.openai.replies import Choices, total_usage
from parley.app.api.openai.requests import ChatRequest
from parley.app.api.openai.responses.requests import Item, ResponseRequest
from parley.app.http.relay import NamedEvent
from parley.app.tracing.record import note_outcome
from parley.engines.text.types import Usage
from parley.engines.types import Code, Failure, ParleyError

Event = tuple[str, dict[str, Any]]  # its type, after `response.`


async def replies(choices: Choices, body: ResponseRequest, chat: ChatRequest, id: str) -> AsyncGenerator[Any]:
    """The response, or else its events. None comes before the first choice, so that a refusal has its status."""
    builder = _Builder(body, chat, id)
    numbers = itertools.count()
    has_begun = False

    def named(events: Iterator[Event]) -> list[NamedEvent]:
        typed = ({"type": f"response.{kind}", "sequence_number": next(numbers)} | fields for kind, fields in events)
        return [NamedEvent(str(event["type"]), event) for event in typed]

    try:
        async with aclosing(choices):
            async for choice in choices:
                for event in named(builder.add(choice)):
                    has_begun = chat.stream
                    if chat.stream:
                        yield event
        ending = named(builder.finish())
    except ParleyError as error:
        note_outcome(error.failure.code)
        if not has_begun:
            raise
        ending = named(builder.fail(error.failure))
    for event in ending if chat.stream else [ending[-1].data["response"]]:
        yield event


@dataclass(slots=True)
class _Text:
    """An item of reasoning or a message, while it grows."""

    kind: str  # of its one part
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_message(self) -> bool:
        return self.kind == "output_text"

    def part(self) -> dict[str, Any]:
        part = {"type": self.kind, "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": list(self.logprobs)} if self.is_message else part

    def item(self, status: str, *parts: dict[str, Any]) -> Item:
        own = {"type": "message", "role": "assistant"} if self.is_message else {"type": "reasoning", "summary": []}
        return {"id": self.id, **own, "status": status, "content": list(parts)}


class _Builder:
    def __init__(self, body: ResponseRequest, chat: ChatRequest, id: str) -> None:
        self._head = _head(body, chat, id)
        self._output: list[Item] = []
        self._open: _Text | None = None
        self._usages: list[Usage] = []
        self._logprobs: list[dict[str, Any]] = []  # of tokens whose text has not come yet
        self._has_begun = False
        self._is_cut_short = False

    def add(self, choice: dict[str, Any] | Usage) -> Iterator[Event]:
        if isinstance(choice, Usage):
            self._usages.append(choice)
            return
        if not self._has_begun:
            self._has_begun = True
            yield from ((kind, {"response": self._response("in_progress")}) for kind in ("created", "in_progress"))
        message = choice.get("message") or choice.get("delta") or {}
        self._logprobs += (choice["logprobs"] or {}).get("content", ())
        if message.get("reasoning"):
            yield from self._write("reasoning_text", message["reasoning"])
        if message.get("content"):
            yield from self._write("output_text", message["content"])
        for call in message.get("tool_calls", ()):
            yield from self._call(call)
        self._is_cut_short = choice["finish_reason"] == "length"

    def finish(self) -> Iterator[Event]:
        status = "incomplete" if self._is_cut_short else "completed"
        if not (self._output or self._open or self._is_cut_short):  # an empty reply is a message too
            yield from self._write("output_text", "")
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if self._is_cut_short else None
        yield status, {"response": self._response(status) | {"incomplete_details": details, "usage": self._usage()}}

    def fail(self, failure: Failure) -> Iterator[Event]:
        yield from self._close("incomplete")
        code = "rate_limit_exceeded" if failure.code == Code.OVERLOADED else "server_error"
        yield "failed", {"response": self._response("failed") | {"error": {"code": code, "message": failure.message}}}

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not self._open or self._open.kind != kind:
            yield from self._close("completed")
            self._open = _Text(kind, _new_id("msg" if kind == "output_text" else "rs"))
            yield "output_item.added", {"output_index": len(self._output), "item": self._open.item("in_progress")}
            yield "content_part.added", self._place(self._open) | {"part": self._open.part()}
        self._open.pieces.append(text)
        scores = {"logprobs": self._logprobs} if self._open.is_message else {}
        self._open.logprobs += self._logprobs
        self._logprobs = []
        yield f"{kind}.delta", self._place(self._open) | {"delta": text} | scores

    def _close(self, status: str) -> Iterator[Event]:
        if not self._open:
            return
        text = self._open
        self._open = None
        part = text.part()
        scores = {"logprobs": text.logprobs} if text.is_message else {}
        yield f"{text.kind}.done", self._place(text) | {"text": part["text"]} | scores
        yield "content_part.done", self._place(text) | {"part": part}
        yield self._done(text.item(status, part))

    def _call(self, call: Call) -> Iterator[Event]:
        yield from self._close("completed")
        function = call["function"]
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], "status": "completed", **function}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        begun = item | {"arguments": "", "status": "in_progress"}
        yield "output_item.added", {"output_index": len(self._output), "item": begun}
        yield "function_call_arguments.delta", place | {"delta": function["arguments"]}
        yield "function_call_arguments.done", place | function
        yield self._done(item)

    def _done(self, item: Item) -> Event:
        self._output.append(item)
        return "output_item.done", {"output_index": len(self._output) - 1, "item": item}

    def _place(self, text: _Text) -> dict[str, Any]:
        return {"item_id": text.id, "output_index": len(self._output), "content_index": 0}

    def _response(self, status: str) -> dict[str, Any]:
        return self._head | {"status": status, "output": list(self._output)}

    def _usage(self) -> dict[str, Any]:
        total = total_usage(self._usages)
        return {
            "input_tokens": total["prompt_tokens"],
            "input_tokens_details": total["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": total["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},  # clients require it, and they are not counted apart
            "total_tokens": total["total_tokens"],
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _head(body: ResponseRequest, chat: ChatRequest, id: str) -> dict[str, Any]:
    """What every state of the response has, most of which repeats the request."""
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "store": False,
        **dict.fromkeys(["error", "incomplete_details", "usage", "previous_response_id"]),
        **body.model_dump(include={"model", "instructions", "tool_choice", "max_output_tokens", "metadata"}),
        **chat.model_dump(include={"temperature", "top_p", "parallel_tool_calls"}),
        "tools": [{"parameters": None, "strict": None} | tool for tool in body.tools],
        "text": {"format": body.text.format or {"type": "text"}},
    }
