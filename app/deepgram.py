"""Deepgram's live protocol."""

import re
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, WebSocket
from pydantic import Field

from app.channels import Channels
from app.gate import tenant
from app.http import status_of
from app.sequences import Told
from app.settings import Settings
from app.sockets import Control, Messages, Opening, Sockets
from app.speech_options import LONGEST_PAUSE_MS, Channel, Rate, SpeechOptions
from app.validation import parse, refuse_near_misses
from app.words import bare
from engines.speech.types import Done, Final, Partial, Reached, Saved, Started, Word
from engines.types import Code, Failure, ParleyError

VERSION = version("parley-serve")
_RAW = {"linear16": "pcm_s16le", "linear32": "pcm_f32le", "mulaw": "mulaw", "alaw": "alaw"}
_WITHOUT_EFFECT = {
    *("no_delay", "filler_words", "numerals", "dictation", "profanity_filter", "detect_entities", "detect_language"),
    *("mip_opt_out", "tag", "extra", "version", "tier", "keyterm", "keywords"),
}
_UNSUPPORTED = "diarize", "diarize_model", "redact", "replace", "search", "callback"


class Query(SpeechOptions):
    model: str
    encoding: Literal["linear16", "linear32", "mulaw", "alaw", "flac", "opus", "ogg-opus"] | None = None
    sample_rate: Rate = 16000
    channels: Channel = 1
    multichannel: bool = False
    interim_results: bool = False
    vad_events: bool = False
    endpointing: Annotated[int, Field(ge=0)] = 500
    utterance_end_ms: Annotated[int, Field(ge=0, le=60000)] | None = None
    punctuate: bool = False
    smart_format: bool = False


def routes(settings: Settings, sockets: Sockets) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/listen")
    async def listen(websocket: WebSocket) -> None:
        await sockets.attend(websocket, _Dialect(settings, websocket))

    return router


class _Dialect:
    controls: ClassVar[Mapping[str, Control]] = {"Finalize": "flush", "CloseStream": "end", "KeepAlive": "keepalive"}

    def __init__(self, settings: Settings, websocket: WebSocket) -> None:
        self._settings, self._websocket, self._id = settings, websocket, str(uuid.uuid4())
        self._created = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self._said_until: dict[int, float] = {}  # by channel, like the next
        self._unended: set[int] = set()  # no `UtteranceEnd` has followed its last words
        self._sounding: set[int] = set()  # a segment is open, which may turn out to be only noise
        self._unsettled: set[int] = set()  # a client is waiting for a result with `speech_final`

    def opening(self) -> Opening:
        self._query = query = self._read_query()
        name, model = self._settings.speech_model(query.model)
        request = query.request(
            name,
            model,
            tenant=tenant(self._websocket),
            correlation_id=self._id,
            sample_rate=query.sample_rate,
            encoding=_RAW.get(query.encoding or "", "pcm_s16le"),
            channels=query.channels,
            partials=query.interim_results,
            endpointing_ms=min(query.endpointing, LONGEST_PAUSE_MS),
            speech_events=query.vad_events or query.utterance_end_ms is not None,
            acknowledge=query.utterance_end_ms is not None,
        )
        return Opening(request, [None] * (query.channels if query.multichannel else 1), query.encoding not in _RAW)

    def greet(self, channels: Channels) -> Messages:
        self._channels = channels
        return ()

    def tell(self, channel: int, event: Told) -> Messages:
        match event:
            case Failure(code, message):
                yield {"type": "Error", "variant": code, "description": message, "code": code, "message": message}
            case Done(duration):
                about = {
                    "request_id": self._id,
                    "created": self._created,
                    "transaction_key": "deprecated",
                    "sha256": "",
                }
                yield {"type": "Metadata", **about, "duration": duration, "channels": len(self._channels)}
            case Started(start):
                yield from self._utterance_end(channel, start)
                self._sounding.add(channel)
                if self._query.vad_events:
                    self._unsettled.add(channel)
                    yield {"type": "SpeechStarted", "channel": [channel, len(self._channels)], "timestamp": start}
            case Reached(position):
                yield from self._utterance_end(channel, position / self._channels.request.bytes_per_second)
            case Partial(_, words):
                self._unsettled.add(channel)
                yield self._results(channel, words, None)
            case Final(_, words, ended_by):
                self._said_until[channel] = event.end
                self._unended.add(channel)
                yield self._results(channel, words, ended_by)
            case Saved(_, ended_by) if ended_by == "flush" or (ended_by and channel in self._unsettled):
                yield self._results(channel, [], ended_by)
        if isinstance(event, Final | Saved) and event.ended_by not in (None, "length"):
            self._sounding.discard(channel)

    def close_code(self, ending: Done | Failure) -> int:
        if isinstance(ending, Done):
            return 1000
        return {429: 1013, 503: 1013, 500: 1011, 408: 1011}.get(status_of(ending), 1008)

    def _read_query(self) -> Query:
        asked = self._websocket.query_params
        given: dict[str, Any] = {key: value for key, value in asked.items() if value}
        for name in _UNSUPPORTED:
            if given.pop(name, "false").lower() != "false":
                raise ParleyError(Code.UNSUPPORTED, f"{name}: Parley does not do this.")
        refuse_near_misses(given.keys() - _WITHOUT_EFFECT, Query.model_fields)
        given.setdefault("model", next(iter(self._settings.names("transcribe")), "nova-3"))
        endpointing = given.get("endpointing", "").lower()
        self._endpoints = endpointing != "false"  # without them finals still come at pauses, and end no turn
        if endpointing in ("true", "false"):
            given["endpointing"] = 0 if self._endpoints else Query.model_fields["endpointing"].default
        # A keyword may have a weight after it. A negative one asks to suppress it, which a hotword cannot do.
        keywords = [re.sub(r":[\d.]+$", "", each) for each in asked.getlist("keywords") if ":-" not in each]
        return parse(Query, given | {"hotwords": [*asked.getlist("keyterm"), *keywords, *asked.getlist("hotwords")]})

    def _utterance_end(self, channel: int, now: float) -> Messages:
        gap, waiting = self._query.utterance_end_ms, self._unended - self._sounding
        if gap is not None and channel in waiting and now - self._said_until[channel] >= gap / 1000:
            self._unended.remove(channel)
            index = [channel, len(self._channels)]
            yield {"type": "UtteranceEnd", "channel": index, "last_word_end": self._said_until[channel]}

    def _results(self, channel: int, words: list[Word], ended_by: str | None) -> dict[str, Any]:
        if settled := ended_by not in (None, "length"):
            self._unsettled.discard(channel)
        punctuated = self._query.punctuate or self._query.smart_format
        described = [
            {"word": text, "start": word.start, "end": word.end, "confidence": word.confidence}
            | ({"punctuated_word": word.word} if punctuated else {})
            for word in words
            if (text := bare(word.word))
        ]
        start = words[0].start if words else self._said_until.get(channel, 0.0)
        best = {
            "transcript": " ".join(str(word.get("punctuated_word", word["word"])) for word in described),
            "confidence": round(fmean(word.confidence for word in words), 4) if words else 0.0,
            "words": described,
        }
        name = self._channels.request.model
        return {
            "type": "Results",
            "channel_index": [channel, len(self._channels)],
            "start": start,
            "duration": round(words[-1].end - start, 3) if words else 0.0,
            "is_final": ended_by is not None,
            "speech_final": settled and (self._endpoints or ended_by != "pause"),
            "from_finalize": ended_by == "flush",
            "channel": {"alternatives": [best]},
            "metadata": {
                "request_id": self._id,
                "model_uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, name)),
                "model_info": {"name": name, "version": VERSION, "arch": "parley"},
            },
        }
