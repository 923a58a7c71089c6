"""Parley's speech websocket."""

import uuid
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, WebSocket
from pydantic import Field

from parley.app.api.native import checkpoints
from parley.app.http.gate import tenant
from parley.app.options.speech import Channel, Pause, Rate, SpeechOptions, usual_rate
from parley.app.options.speech_refusals import refuse_ignored
from parley.app.options.validation import MAX_ID_LENGTH, invalid, parse
from parley.app.settings import Settings
from parley.app.speech.channels import Channels, Checkpoints, offset_of
from parley.app.speech.sequences import SequenceEvent
from parley.app.speech.sockets import Control, Messages, Opening, Sockets
from parley.engines.speech.types import Done, Encoding, Final, Partial, Started
from parley.engines.types import Failure

WORD_FIELDS = "word", "start", "end", "confidence"


class Query(SpeechOptions):
    correlation_id: Annotated[str, Field(max_length=MAX_ID_LENGTH)]
    sample_rate: Rate | None = None
    encoding: Encoding = "pcm_s16le"
    channels: Channel = 1
    multichannel: bool = False
    recording: bool = False
    partials: bool | None = None  # on, but for a recording
    speech_events: bool = False
    endpointing_ms: Pause = 500
    resume: str | None = None
    options: Literal["message"] | None = None


def routes(settings: Settings, sockets: Sockets) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v2/models/{model:path}/stream")
    async def stream(websocket: WebSocket, model: str) -> None:
        await sockets.attend(websocket, NativeDialect(settings, websocket, model))

    return router


class NativeDialect:
    controls: ClassVar[Mapping[str, Control]] = {"flush": "flush", "end": "end", "keepalive": "keepalive"}
    empty_frame_ends: ClassVar[bool] = False

    def __init__(self, settings: Settings, websocket: WebSocket, model: str) -> None:
        self._settings = settings
        self._model = model
        self._tenant = tenant(websocket)
        self._asked = websocket.query_params
        self._id = self._asked.get("correlation_id", "")[:MAX_ID_LENGTH] or uuid.uuid4().hex
        self.options_follow = self._asked.get("options") == "message"
        self._finals: list[tuple[float, str]] = []  # the start and the text of each

    def opening(self, options: dict[str, Any] | None = None) -> Opening:
        name, model = self._settings.speech_model(self._model)
        query = self._read_query(options or {})
        self._id = query.correlation_id
        count = query.channels if query.multichannel else 1
        saved: Checkpoints = checkpoints.read(query.resume) if query.resume else [None] * count
        if len(saved) != count:
            raise invalid(
                f"resume: the checkpoint is of {len(saved)} separate channel(s), and this stream has {count}."
            )
        own = query.model_dump(exclude={*SpeechOptions.model_fields, "multichannel", "resume", "options"})
        if query.recording and (query.partials or query.speech_events):
            raise invalid("recording: its segments are heard together, so it has no partials or speech_events.")
        own["partials"] = not query.recording if query.partials is None else query.partials
        own["sample_rate"] = query.sample_rate or usual_rate(query.encoding)
        return Opening(query.request(name, model, tenant=self._tenant, **own), saved)

    def greet(self, channels: Channels) -> Messages:
        self._channels = channels
        yield self._message("ready", offset=channels.offset)

    def tell(self, channel: int, event: SequenceEvent) -> Messages:
        if isinstance(event, Failure):
            yield self._message("error", code=event.code, message=event.message)
            return
        where = {"channel": channel} if len(self._channels) > 1 else {}
        if isinstance(event, Done):
            finals = sorted(self._finals) if where else self._finals
            yield self._message("done", text=" ".join(text for _, text in finals), duration=event.duration)
        elif isinstance(event, Started):
            yield self._message("speech_started", start=event.start, **where)
        elif isinstance(event, Partial):
            yield self._message("partial", segment=event.segment, text=event.text, **where)
        elif isinstance(event, Final):
            self._finals.append((event.start, event.text))
            container = {"container": True} if self._channels.in_container else {}
            yield self._message(
                "final",
                segment=event.segment,
                text=event.text,
                start=event.start,
                end=event.end,
                words=[{name: getattr(word, name) for name in WORD_FIELDS} for word in event.words],
                checkpoint=checkpoints.write(self._channels.checkpoints),
                offset=offset_of(self._channels.checkpoints, self._channels.request.sample_rate),
                **container,
                **where,
            )

    def close_code(self, ending: Done | Failure) -> int:
        return 1000

    def _read_query(self, options: dict[str, Any]) -> Query:
        """A first message's options take the place of the URL's."""
        pairs = [*self._asked.multi_items(), *options.items()]
        refuse_ignored(pairs, Query.model_fields)
        given: dict[str, Any] = {"correlation_id": self._id}
        given |= {key: value for key, value in pairs if value not in ("", None)}
        hotwords = options.get("hotwords") or self._asked.getlist("hotwords")
        given["hotwords"] = [hotwords] if isinstance(hotwords, str) else hotwords
        given["redact"] = options.get("redact") or self._asked.getlist("redact")
        if type(given["correlation_id"]) is int:
            given["correlation_id"] = str(given["correlation_id"])
        return parse(Query, given)

    def _message(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "correlation_id": self._id, **fields}
