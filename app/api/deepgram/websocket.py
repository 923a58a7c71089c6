"""Deepgram's live protocol."""

import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from fastapi import APIRouter, WebSocket

from parley.app.api.deepgram import errors, words
from parley.app.api.deepgram.query import RAW, LiveQuery
from parley.app.http import frames
from parley.app.http.gate import tenant
from parley.app.options.speech import MAX_PAUSE_MS, usual_rate
from parley.app.options.speech_refusals import unsupported
from parley.app.settings import Settings
from parley.app.speech.channels import Channels
from parley.app.speech.sequences import SequenceEvent
from parley.app.speech.sockets import Control, Messages, Opening, Sockets
from parley.engines.speech.types import Done, Final, Partial, Reached, Saved, Started, Word
from parley.engines.types import Code, Failure, ParleyError


def routes(settings: Settings, sockets: Sockets) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/listen")
    async def listen(websocket: WebSocket) -> None:
        await sockets.attend(websocket, DeepgramDialect(settings, websocket))

    return router


class DeepgramDialect:
    controls: ClassVar[Mapping[str, Control]] = {
        "Finalize": "flush",
        "CloseStream": "end",
        "KeepAlive": "keepalive",
        "Configure": "configure",
    }
    empty_frame_ends: ClassVar[bool] = True  # as older SDKs end a stream
    options_follow = False

    def __init__(self, settings: Settings, websocket: WebSocket) -> None:
        self._settings = settings
        self._websocket = websocket
        self._id = str(uuid.uuid4())
        self._created = words.now()
        self._last_word_end: dict[int, float] = {}  # by channel
        # Sets of channels.
        self._unended: set[int] = set()  # no `UtteranceEnd` has followed its last words
        self._sounding: set[int] = set()  # a segment is open, which may turn out to be only noise
        self._unsettled: set[int] = set()  # a client is waiting for a result with `speech_final`

    def opening(self, options: dict[str, Any] | None = None) -> Opening:
        query = LiveQuery.read(self._websocket.query_params, self._settings)
        self._query = query
        self._name, self._model = self._settings.speech_model(query.model)
        request = query.request(
            self._name,
            self._model,
            tenant=tenant(self._websocket),
            correlation_id=self._id,
            sample_rate=query.sample_rate or usual_rate(query.encoding),
            encoding=RAW.get(query.encoding or "", "pcm_s16le"),
            channels=query.channels,
            partials=query.interim_results,
            endpointing_ms=min(query.endpointing, MAX_PAUSE_MS),
            speech_events=query.vad_events or query.utterance_end_ms is not None,
            acknowledge=query.utterance_end_ms is not None,
        )
        query.check_language(request.language)
        return Opening(request, [None] * query.sequences(), never_raw=query.encoding not in RAW)

    def configure(self, message: dict[str, Any], channels: Channels, begun: bool) -> Messages:
        """All of it takes effect or none, and the call goes on either way."""
        try:
            query = self._query.configured(message)
            query.check_language(channels.request.language)
            request = query.request(self._name, self._model, correlation_id=self._id)
            if set(request.hotwords) != set(channels.request.hotwords):
                if begun:
                    raise unsupported("keyterms", "changing them once audio has been sent")
                channels.use_hotwords(request.hotwords)
        except ParleyError as error:
            code = _configure_code(error.failure)
            yield {"type": "ConfigureFailure", "request_id": self._id, "code": code, "description": str(error)}
            return
        self._query = query
        channels.reword(request.wording)
        replaced = {} if message.get("keyterms") is None else {"keyterms": query.hotwords}
        yield {"type": "ConfigureSuccess", "request_id": self._id, **replaced}

    def greet(self, channels: Channels) -> Messages:
        self._channels = channels
        return ()

    def tell(self, channel: int, event: SequenceEvent) -> Messages:
        match event:
            case Failure():
                yield errors.error_message(event)
            case Done(duration):
                about = {
                    "request_id": self._id,
                    "created": self._created,
                    "transaction_key": "deprecated",
                    "sha256": "",
                    **words.extra(self._query),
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
            case Partial(_, heard):
                self._unsettled.add(channel)
                yield self._results(channel, heard, None)
            case Final(_, heard, ended_by):
                self._last_word_end[channel] = event.end
                self._unended.add(channel)
                yield self._results(channel, heard, ended_by)
            case Saved(_, ended_by) if ended_by == "flush" or (ended_by and channel in self._unsettled):
                yield self._results(channel, [], ended_by)
        if isinstance(event, Final | Saved) and event.ended_by not in (None, "length"):
            self._sounding.discard(channel)

    def close_code(self, ending: Done | Failure) -> int:
        return frames.close_code(ending) if isinstance(ending, Failure) else 1000

    def _utterance_end(self, channel: int, now: float) -> Messages:
        gap_ms = self._query.utterance_end_ms
        if gap_ms is None or channel not in self._unended or channel in self._sounding:
            return
        if now - self._last_word_end[channel] >= gap_ms / 1000:
            self._unended.remove(channel)
            index = [channel, len(self._channels)]
            yield {"type": "UtteranceEnd", "channel": index, "last_word_end": self._last_word_end[channel]}

    def _results(self, channel: int, heard: list[Word], ended_by: str | None) -> dict[str, Any]:
        settled = ended_by not in (None, "length")
        if settled:
            self._unsettled.discard(channel)
        best = words.alternative(words.shown(heard, self._query, self._channels.request.language, channel))
        start = heard[0].start if heard else self._last_word_end.get(channel, 0.0)
        name = self._channels.request.model
        return {
            "type": "Results",
            "channel_index": [channel, len(self._channels)],
            "start": start,
            "duration": round(heard[-1].end - start, 3) if heard else 0.0,
            "is_final": ended_by is not None,
            "speech_final": settled and (self._query.endpoints or ended_by != "pause"),
            "from_finalize": ended_by == "flush",
            "channel": {"alternatives": [best]},
            "metadata": {
                "request_id": self._id,
                "model_uuid": words.model_uuid(name),
                "model_info": words.model_info(name),
                **words.extra(self._query),
            },
        }


def _configure_code(failure: Failure) -> str:
    if "keyterms" not in failure.message.partition(":")[0]:
        return "CONFIGURE_INTERNAL_ERROR"  # Deepgram has no closer one
    if failure.code == Code.UNSUPPORTED:
        return "CONFIGURE_KEYTERMS_NOT_SUPPORTED"
    return "CONFIGURE_KEYTERM_LIMIT_EXCEEDED"
