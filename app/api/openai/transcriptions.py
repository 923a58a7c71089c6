"""`/v1/audio/transcriptions`."""

import itertools
import math
import uuid
import zlib
from collections.abc import AsyncGenerator, Iterable
from contextlib import AsyncExitStack, aclosing
from statistics import fmean, mode
from typing import Any, Literal

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.datastructures import FormData, UploadFile

from parley.app.api.openai.replies import OpenAIError, error_body
from parley.app.http import openapi
from parley.app.http.gate import tenant
from parley.app.http.relay import ClosingRelay
from parley.app.options.speech import Language, Pause, SpeechOptions, one_language
from parley.app.options.speech_refusals import refuse_ignored, unsupported
from parley.app.options.validation import invalid, parse, shown
from parley.app.settings import Settings
from parley.app.speech import files, subtitles, uploads
from parley.app.speech.decoders import Decoders
from parley.app.speech.files import Apart, Ending, Turn
from parley.app.speech.sequences import Sequences
from parley.engines.speech.types import Word

_LISTS = "timestamp_granularities", "hotwords", "keywords", "languages", "include", "redact"
# Decoding is greedy, which is the likeliest result at any temperature. A file says its own format.
_WITHOUT_EFFECT = {"temperature", "user", "sample_rate", "encoding"}
_PLAIN = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class Chunking(BaseModel):
    type: Literal["auto", "server_vad"] = "auto"
    silence_duration_ms: Pause = 500


class TranscriptionRequest(SpeechOptions):
    file: Any = Field(json_schema_extra={"type": "string", "format": "binary"})
    model: str
    response_format: Literal["json", "text", "verbose_json", "diarized_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field([], fail_fast=True)
    stream: bool = False
    languages: list[Language] = Field([], fail_fast=True)
    include: list[Literal["logprobs"]] = Field([], fail_fast=True)
    chunking_strategy: Chunking = Chunking()
    diarize: bool = False

    @property
    def apart(self) -> Apart | None:
        if self.response_format == "diarized_json":
            return Apart("diarized_json")
        return Apart("diarize") if self.diarize else None


class Transcription(BaseModel):
    """`verbose_json` adds `language`, `duration`, `segments` and, if they were asked for, `words`."""

    text: str
    usage: dict[str, Any]


def routes(settings: Settings, sequences: Sequences, decoders: Decoders) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    example = {"model": next(iter(settings.names("transcribe")), "asr")}
    described = openapi.operation(TranscriptionRequest, example, Transcription, OpenAIError, form=True)
    described["responses"][200]["content"] |= {kind: {} for kind in _PLAIN.values()}

    @router.post("/audio/transcriptions", **described)
    async def transcribe(http: Request) -> Response:
        """A recording in any common format, which is told by its content."""
        async with AsyncExitStack() as held:
            form = await held.enter_async_context(uploads.form(http, sequences, settings.limits))
            body = _read(FormData([*http.query_params.multi_items(), *form.multi_items()]))
            name, model = settings.speech_model(body.model)
            pause = body.chunking_strategy.silence_duration_ms
            request = body.request(
                name, model, correlation_id=uuid.uuid4().hex, tenant=tenant(http), endpointing_ms=pause
            )
            decoder = held.enter_context(decoders.one(tenant(http)))  # only now, so an unfinished upload holds none
            events = files.transcribe(body.file.file, decoder, sequences, request, settings.limits, body.apart)
            replies = _deltas(events, body) if body.stream else _whole(events, body)
            return ClosingRelay(replies, body.stream, error_body, held.pop_all())

    return router


def _read(form: FormData) -> TranscriptionRequest:
    pairs = [(key.partition("[")[0], value) for key, value in form.multi_items()]  # a list's are `key[]` or `key[0]`
    given: dict[str, Any] = {key: value for key, value in pairs if value != ""}
    given |= {name: [value for key, value in pairs if key == name] for name in _LISTS}
    given["hotwords"] += given.pop("keywords")
    if not isinstance(given.get("file"), UploadFile):
        raise invalid("file: the form needs the audio here, as a file.")
    refuse_ignored(pairs, {*TranscriptionRequest.model_fields, *_LISTS, *_WITHOUT_EFFECT})
    body = parse(TranscriptionRequest, given | {"chunking_strategy": _chunking(form)})
    body.language = one_language(body.language, body.languages, "languages")
    if body.include and body.response_format != "json":
        raise invalid(f"include: logprobs come with json, not with {body.response_format}.")
    if "word" in body.timestamp_granularities and body.response_format != "verbose_json":
        raise invalid(f"timestamp_granularities: words come with verbose_json, not with {body.response_format}.")
    if body.stream and body.response_format not in ("json", "text", "diarized_json"):
        raise invalid(f"stream: a stream has only text, so it cannot go with {body.response_format}.")
    if body.diarize and body.response_format != "diarized_json" and (body.stream or body.response_format == "json"):
        raise invalid("diarize: neither json nor its stream has a place for speakers. Ask for diarized_json.")
    return body


def _chunking(form: FormData) -> dict[str, Any]:
    """SDKs send its keys as `chunking_strategy[type]` and so on, and others send a word or JSON."""
    chunking: dict[str, Any] = {}
    whole = str(form.get("chunking_strategy", "")).strip()
    if whole:
        try:
            chunking = pydantic_core.from_json(whole) if whole.startswith("{") else {"type": whole.strip('"')}
        except ValueError:
            raise invalid(f"chunking_strategy: {shown(whole)} is not JSON.") from None
    for key, value in form.items():
        if key.startswith("chunking_strategy[") and value != "":
            chunking[key.partition("[")[2].removesuffix("]")] = value
    other = sorted(chunking.keys() - Chunking.model_fields.keys())
    if other:
        raise unsupported(f"chunking_strategy.{other[0]}", "tuning the voice detector, but for `silence_duration_ms`")
    return chunking


async def _deltas(events: AsyncGenerator[Turn | Ending], body: TranscriptionRequest) -> AsyncGenerator[dict[str, Any]]:
    pieces: list[str] = []
    words: list[Word] = []
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Turn):
                continue
            delta = f" {event.text}" if pieces else event.text
            segment = _diarized_segment(len(pieces), event) if event.speaker else None
            about = {"segment_id": segment["id"]} if segment else _included(body, event.words, first=not words)
            if "segment" in body.timestamp_granularities:
                about |= {"start": event.start, "end": event.final.end, **_speaker(event)}
            yield {"type": "transcript.text.delta", "delta": delta, **about}
            if segment:
                yield segment
            pieces.append(delta)
            words += event.words
    yield {"type": "transcript.text.done", "text": "".join(pieces), **_included(body, words)}


def _included(body: TranscriptionRequest, words: Iterable[Word], first: bool = True) -> dict[str, Any]:
    """What `include` asks for. Each word stands as one token, and together they spell the text."""
    if not body.include:
        return {}
    logprobs = []
    for index, word in enumerate(words):
        token = word.word if word.attached or (first and not index) else f" {word.word}"
        logprobs.append({"token": token, "bytes": list(token.encode()), "logprob": _logprob(word)})
    return {"logprobs": logprobs}


def _logprob(word: Word) -> float:
    return math.log(max(word.confidence, 1e-4))


async def _whole(events: AsyncGenerator[Turn | Ending], body: TranscriptionRequest) -> AsyncGenerator[Any]:
    turns, ending = await files.whole(events)
    if body.response_format in _PLAIN:
        yield Response(_plain_reply(turns, body.response_format), media_type=_PLAIN[body.response_format])
    else:
        yield _json_reply(turns, ending, body)


def _text(turns: list[Turn]) -> str:
    return " ".join(turn.text for turn in turns)


def _plain_reply(turns: list[Turn], response_format: str) -> str:
    if response_format == "srt":
        return subtitles.srt(turns)
    if response_format == "vtt":
        return subtitles.vtt(turns)
    if turns and turns[0].speaker:
        return "".join(f"Speaker {turn.speaker}: {turn.text}\n" for turn in turns)
    return f"{_text(turns)}\n" if turns else ""


def _json_reply(turns: list[Turn], ending: Ending, body: TranscriptionRequest) -> dict[str, Any]:
    duration = ending.duration
    usage = {"type": "duration", "seconds": math.ceil(duration * ending.speakers)}
    reply: dict[str, Any] = {"text": _text(turns), "usage": usage}
    reply |= _included(body, (word for turn in turns for word in turn.words))
    if body.response_format == "diarized_json":
        segments = list(itertools.starmap(_diarized_segment, enumerate(turns)))
        reply |= {"task": "transcribe", "duration": duration, "segments": segments}
    if body.response_format == "verbose_json":
        detected = mode(turn.final.checkpoint.language for turn in turns) if turns else None
        language = body.language or detected or "unknown"
        reply |= {"task": "transcribe", "language": language, "duration": duration}
        reply["segments"] = list(itertools.starmap(_segment, enumerate(turns)))
        if "word" in body.timestamp_granularities:
            reply["words"] = [_word(word, turn) for turn in turns for word in turn.words]
    return reply


def _speaker(turn: Turn) -> dict[str, str]:
    return {"speaker": turn.speaker} if turn.speaker else {}


def _word(word: Word, turn: Turn) -> dict[str, Any]:
    return {"word": word.word, "start": word.start, "end": word.end, **_speaker(turn)}


def _diarized_segment(number: int, turn: Turn) -> dict[str, Any]:
    times = {"start": turn.start, "end": turn.final.end}
    return {"type": "transcript.text.segment", "id": f"seg_{number}", **times, "text": turn.text, **_speaker(turn)}


def _segment(number: int, turn: Turn) -> dict[str, Any]:
    final = turn.final
    encoded = final.text.encode()
    return {
        "id": number,
        "seek": 0,
        "start": final.start,
        "end": final.end,
        "text": final.text,
        **_speaker(turn),
        # Clients' types require these three.
        "tokens": [],
        "temperature": 0.0,
        "no_speech_prob": 0.0,
        "avg_logprob": fmean(map(_logprob, final.words)),
        "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
    }
