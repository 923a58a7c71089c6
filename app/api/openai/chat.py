"""`/v1/chat/completions`."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from parley.app.api.openai import call_forms
from parley.app.api.openai.answer import MARKERS, AnswerReader, Piece
from parley.app.api.openai.call_forms import Call
from parley.app.api.openai.messages import chat_of
from parley.app.api.openai.replies import Choices, options_of, token_text
from parley.app.api.openai.requests import ChatRequest
from parley.app.api.openai.tools import ToolPolicy
from parley.app.jobs.admission import Jobs
from parley.app.jobs.generation import Window, generate
from parley.app.options.validation import invalid
from parley.app.settings import TextModel
from parley.app.tasks.usage import Unit
from parley.engines.text.types import Chat, Delta, Guide, Logprob, Options, Output, TextRequest, Usage
from parley.engines.types import Code, ParleyError

MAX_PREAMBLE_CHARACTERS = 300  # of prose, after which a reply that has a format to follow is taken to call nothing


class _Part(NamedTuple):
    delta: Delta
    piece: Piece  # what its text turned out to be


@dataclass(slots=True)
class _Reader:
    """Of one choice, which may go on from a begun reply."""

    answer: AnswerReader
    unread: str = ""  # to read before the model's own text
    opening: Piece = field(default_factory=Piece)  # to give before it

    def read(self, delta: Delta) -> Piece:
        piece = self.answer.read(self.unread + delta.text, delta.finish_reason)
        piece.reasoning = self.opening.reasoning + piece.reasoning
        piece.content = self.opening.content + piece.content
        self.unread = ""
        self.opening = Piece()
        return piece


class ChatCompletion:
    def __init__(
        self, jobs: Jobs, body: ChatRequest, name: str, model: TextModel, id: str, tenant: str, conversation: str = ""
    ) -> None:
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs needs `logprobs: true`.")
        if body.echo:
            raise ParleyError(Code.UNSUPPORTED, "echo: a chat's reply cannot hold its prompt.")
        self._jobs = jobs
        self._body = body
        self._policy = ToolPolicy.of(body)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        unechoed = body.model_copy(update={"echo": False})
        markers = MARKERS + call_forms.MARKERS if body.tools else MARKERS
        options = options_of(unechoed, model, self._policy.guide, logprobs=logprobs, markers=markers)
        chat = chat_of(body, self._policy.offered)
        self._chat = chat
        options = replace(options, priority=0) if conversation else options
        self._request = TextRequest(name, chat, options, body.stream, id=id, tenant=tenant, conversation=conversation)
        self._bill = jobs.accounts.bill(self._request)  # for all of its passes
        self._began = time.monotonic()

    async def choices(self) -> Choices:
        if self._request.options.guide and self._policy.recognised:
            await self._choose_between_calls_and_format()
            outputs = self._second_pass(self._request)
        elif self._policy.recognised and self._has_one_reply:  # streamed, so that a broken call can be stopped
            outputs = generate(self._jobs, replace(self._request, stream=True), self._bill)
        else:
            outputs = generate(self._jobs, self._request, self._bill)
        unsent: dict[int, list[_Part]] = defaultdict(list)
        begun: set[int] = set()
        async with aclosing(self._parts(outputs)) as parts:
            async for part in parts:
                index = part.delta.index
                unsent[index].append(part)
                if self._body.stream or part.delta.finish_reason:
                    choice = _choice(_joined(unsent.pop(index)), self._body, first=index not in begun)
                    begun.add(index)
                    if choice:
                        yield choice
        yield self._usage()

    def _usage(self) -> Usage:
        total = self._bill.total
        return Usage(int(total[Unit.PROMPT_TOKENS]), int(total[Unit.GENERATED_TOKENS]), int(total[Unit.CACHED_TOKENS]))

    @property
    def _has_one_reply(self) -> bool:
        return self._request.options.n == self._request.options.beam_width == 1

    async def _parts(self, outputs: AsyncGenerator[Output]) -> AsyncGenerator[_Part]:
        """The model writes its calls freely, in its own form. Those that do not fit are written again, guided."""
        readers: dict[int, _Reader] = {}
        async with aclosing(outputs):
            async for output in outputs:
                for delta in output.deltas:
                    if delta.index not in readers:
                        readers[delta.index] = self._reader(output, self._request.options.guide is not None)
                    piece = readers[delta.index].read(delta)
                    is_stopped = piece.malformed and self._has_one_reply and self._policy.recognised
                    if is_stopped:
                        await outputs.aclose()
                    if is_stopped or (delta.finish_reason and self._policy.recognised):
                        delta, piece = await self._held_to_schemas(delta, piece)
                    yield _Part(delta, piece)

    def _reader(self, first: Output, guided: bool) -> _Reader:
        reader = AnswerReader(self._policy, first.starts_thinking, guided)
        if not self._chat.continues:
            return _Reader(reader)
        begun = self._chat.messages[-1]["content"]
        if not self._body.messages[-1].get("prefix"):
            if not self._policy.guide:
                reader.skip(begun)
            return _Reader(reader)
        # As at Mistral, the reply holds its own start.
        if not self._policy.guide:
            return _Reader(reader, unread=begun)
        free = AnswerReader(replace(self._policy, recognised=True, guide=None), first.starts_thinking, guided=False)
        return _Reader(reader, opening=free.read(begun, "length"))  # the forced calls replace any that it begins

    async def _held_to_schemas(self, delta: Delta, piece: Piece) -> tuple[Delta, Piece]:
        """The last part of a reply, with calls that fit."""
        written = piece.before_fault if piece.malformed else piece.calls
        try:
            guide = self._policy.correction(written, then_more=piece.malformed)
            output = await self._call_again(guide) if guide else None
        except ParleyError as error:
            if error.failure.code != Code.INVALID_REQUEST or not self._policy.may_keep(piece.calls):
                raise
            output = None
        if output is None:
            return delta, piece
        (again,) = output.deltas
        reader = AnswerReader(replace(self._policy, guide=guide), thinking=False, guided=True)
        calls = reader.read(again.text, again.finish_reason).calls
        calls += filter(self._policy.fits, written[len(calls) :])  # if the token limit cut the second pass short
        piece = replace(piece, calls=calls)
        is_cut_short = delta.finish_reason == "length" and not piece.malformed
        return replace(delta, finish_reason="length" if is_cut_short else again.finish_reason), piece

    async def _choose_between_calls_and_format(self) -> None:
        """A format's guide would rule out every call, so the model first shows, unguided, whether it starts one."""
        unguided = replace(self._request, options=self._one_reply(None), stream=True)
        reader = None
        content = ""
        preamble = 0  # characters that the model has written since its content began
        async with aclosing(generate(self._jobs, unguided, self._bill)) as outputs:
            async for output in outputs:
                reader = reader or self._reader(output, guided=False)
                for delta in output.deltas:
                    content += reader.read(delta).content
                    preamble += len(delta.text) if content else 0
                if reader.answer.in_calls:
                    self._policy = self._policy.required()
                    options = replace(self._request.options, guide=self._policy.guide)
                    self._request = replace(self._request, prompt=self._without_begun_reply(), options=options)
                    break
                if content.lstrip().startswith(("{", "[")) or preamble > MAX_PREAMBLE_CHARACTERS:
                    break

    def _without_begun_reply(self) -> Chat:
        """The chat from which calls are forced, since what was begun may be the very call."""
        chat = self._chat
        if not chat.continues:
            return chat
        return replace(chat, messages=chat.messages[:-1] or chat.messages, add_generation_prompt=True, continues=False)

    async def _call_again(self, guide: Guide) -> Output:
        chat = self._without_begun_reply()
        options = replace(self._one_reply(guide), stop=())
        async with aclosing(
            self._second_pass(replace(self._request, prompt=chat, options=options, stream=False))
        ) as outputs:
            return await anext(outputs)

    def _one_reply(self, guide: Guide | None) -> Options:
        return replace(self._request.options, guide=guide, n=1, beam_width=1, logprobs=None, ignore_eos=False)

    async def _second_pass(self, request: TextRequest) -> AsyncGenerator[Output]:
        """It waits for room instead of being refused, and shares the first pass's deadline."""
        window = Window(self._jobs, self._began, self._bill.further())
        async with aclosing(window.outputs([request])) as outputs:
            async for _, output in outputs:
                yield output


def _joined(parts: list[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    deltas, pieces = zip(*parts, strict=True)
    logprobs = [logprob for delta in deltas for logprob in delta.logprobs]
    reasoning = "".join(piece.reasoning for piece in pieces)
    content = "".join(piece.content for piece in pieces)
    return _Part(replace(deltas[-1], logprobs=logprobs), Piece(reasoning, content, pieces[-1].calls))


def _choice(part: _Part, body: ChatRequest, first: bool) -> dict[str, Any] | None:
    delta, piece = part
    message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
    if piece.reasoning and body.include_reasoning:
        message |= {"reasoning_content": piece.reasoning, "reasoning": piece.reasoning}  # clients read one or the other
    if piece.content:
        message["content"] = piece.content
    if piece.calls:
        message["tool_calls"] = _numbered(piece.calls) if body.stream else piece.calls
        message["content"] = piece.content or None
    if not (message or delta.logprobs or delta.finish_reason):
        return None
    return {
        "index": delta.index,
        "delta" if body.stream else "message": message,
        "logprobs": {"content": [_scored(logprob) for logprob in delta.logprobs]} if body.logprobs else None,
        "finish_reason": "tool_calls" if piece.calls and delta.finish_reason == "stop" else delta.finish_reason,
    }


def _numbered(calls: list[Call]) -> list[Call]:
    return [call | {"index": index} for index, call in enumerate(calls)]


def _scored(logprob: Logprob) -> dict[str, Any]:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"token": token_text(each.piece), "logprob": each.value, "bytes": list(each.piece)}

    return entry(logprob) | {"top_logprobs": [entry(each) for each in logprob.alternatives]}
