"""Deepgram's `/v1/speak`: a whole text by POST, or a stream of it on a websocket."""

import contextlib
import uuid
from typing import Annotated, Any, NoReturn
from urllib.parse import quote

from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import Field

from parley.app import idle
from parley.app.api.deepgram import errors
from parley.app.api.deepgram.speak_query import SpeakQuery
from parley.app.api.deepgram.words import VERSION
from parley.app.http import openapi
from parley.app.http.bodies import Bodies, parse_json
from parley.app.http.frames import close_with_reason, read_json, receive_frame, send_json
from parley.app.http.gate import allow_slow_reading, tenant
from parley.app.http.relay import Relay, chunked
from parley.app.options.section import Section
from parley.app.options.validation import invalid, parse, shown
from parley.app.options.voice import MAX_CHARACTERS
from parley.app.settings import Settings
from parley.app.speech.encoding import Encoder, Format
from parley.app.speech.syntheses import Syntheses, Synthesis
from parley.app.tracing.record import note_outcome
from parley.engines.runtime.concurrency import first_of
from parley.engines.types import Code, Failure, ParleyError
from parley.engines.voice.types import Cleared, Done, Flushed, Piece, Unreadable, VoiceRequest

MAX_FRAME_BYTES = 192_000  # websocket clients take 1 MiB by default, and some less


class SpeakBody(Section):
    text: Annotated[str, Field(max_length=MAX_CHARACTERS)]


def routes(settings: Settings, bodies: Bodies, syntheses: Syntheses) -> APIRouter:
    router = APIRouter(tags=["Deepgram"])
    described = openapi.operation(SpeakBody, {"text": "Hello."}, None, errors.DeepgramError)
    described["responses"][200] = {"content": {"audio/*": {}}}

    @router.post("/v1/speak", response_class=Response, **described)
    async def speak(http: Request) -> Response:
        """Reads a text aloud. The options are Deepgram's, in the query."""
        query = SpeakQuery.read(http.query_params)
        model, voice = query.model_and_voice(settings)
        form = query.file_format()
        text = _read_text(await bodies.read(http), http.headers.get("content-type", ""))
        headers = {
            "content-type": form.media_type,
            "dg-request-id": str(uuid.uuid4()),
            "dg-model-name": quote(voice),
            "dg-char-count": str(len(text)),
        }
        allow_slow_reading(http, settings.voice_models[model].idle_seconds)
        parts = syntheses.file(VoiceRequest(model, voice, query.speed, tenant(http)), text, form)
        return Relay(chunked(parts, headers), False, errors.error_body)

    @router.websocket("/v1/speak")
    async def speak_live(websocket: WebSocket) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await websocket.accept()
            try:
                ending = await _converse(websocket, settings, syntheses)
            except ParleyError as error:
                ending = error.failure
            if isinstance(ending, Done):
                await websocket.close()
                return
            note_outcome(ending.code)
            await send_json(websocket, errors.error_message(ending))
            await close_with_reason(websocket, ending)

    return router


def _read_text(body: bytes, content_type: str) -> str:
    if not content_type.lower().startswith("text/plain"):
        return parse(SpeakBody, parse_json(body)).text
    try:
        return parse(SpeakBody, {"text": body.decode("utf-8-sig")}).text
    except UnicodeDecodeError:
        raise invalid("The body is not UTF-8.") from None


async def _converse(websocket: WebSocket, settings: Settings, syntheses: Syntheses) -> Done | Failure:
    query = SpeakQuery.read(websocket.query_params)
    model, voice = query.model_and_voice(settings)
    form = query.socket_format()
    request = VoiceRequest(model, voice, query.speed, tenant(websocket), live=True)
    idle_seconds = settings.voice_models[model].idle_seconds
    allow_slow_reading(websocket, idle_seconds)
    with contextlib.closing(syntheses.new(request)) as synthesis:
        socket = _Socket(websocket, synthesis, form, idle_seconds)
        return await socket.run(_metadata(voice))


def _metadata(voice: str) -> dict[str, Any]:
    model = {"model_name": voice, "model_version": VERSION, "model_uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, voice))}
    return {"type": "Metadata", "request_id": str(uuid.uuid4()), **model}


class _Socket:
    def __init__(self, websocket: WebSocket, synthesis: Synthesis, form: Format, idle_seconds: float) -> None:
        self._websocket = websocket
        self._synthesis = synthesis
        self._form = form
        self._encoder = Encoder(form)
        self._next_flush_id = 0
        self._next_clear_id = 0
        self._warned: set[str] = set()
        silence = Failure(Code.IDLE_TIMEOUT, f"Nothing came or went for {idle_seconds:g} s.")
        self._idle = idle.Timer(idle_seconds, lambda: synthesis.end(silence))

    async def run(self, metadata: dict[str, Any]) -> Done | Failure:
        try:
            return await first_of(self._send_events(metadata), self._listen())
        finally:
            self._idle.cancel()

    async def _listen(self) -> NoReturn:
        while True:
            frame = await receive_frame(self._websocket)
            self._idle.restart()
            try:
                self._obey(frame)
            except ParleyError as error:
                self._synthesis.end(error.failure)
                await self._warn(error.failure.code, str(error))  # the error itself follows the text so far

    def _obey(self, frame: str | bytes) -> None:
        message = read_json(frame) if isinstance(frame, str) else {}
        match message.pop("type", None):
            case "Speak":
                self._synthesis.say(parse(SpeakBody, message).text)
            case "Flush":
                self._synthesis.flush()
            case "Clear":
                self._synthesis.clear()
            case "Close":
                self._synthesis.end()
            case "KeepAlive":
                pass
            case _:
                expected = 'Frames are the text {"type": ...} with one of Speak, Flush, Clear, Close and KeepAlive'
                raise invalid(f"Unknown message {shown(frame)}. {expected}.")

    async def _send_events(self, metadata: dict[str, Any]) -> Done | Failure:
        """All but the ending, which is returned."""
        await self._synthesis.admit()
        await send_json(self._websocket, metadata)
        while True:
            event = await self._synthesis.receive()
            self._idle.restart()
            match event:
                case Piece():
                    await self._send_audio(await self._encoder.write(event))
                case Flushed():
                    await self._drain_encoder()
                    await send_json(self._websocket, {"type": "Flushed", "sequence_id": self._next_flush_id})
                    self._next_flush_id += 1
                    self._warned.clear()
                case Cleared():
                    self._encoder = Encoder(self._form)
                    await send_json(self._websocket, {"type": "Cleared", "sequence_id": self._next_clear_id})
                    self._next_clear_id += 1
                case Unreadable(_, problem):
                    await self._warn("unreadable_text", problem)
                case _:
                    await self._drain_encoder()
                    return event

    async def _warn(self, code: str, problem: str) -> None:
        """Once for each code until the next flush, since some clients send every word apart."""
        if code not in self._warned:
            self._warned.add(code)
            warning = {"type": "Warning", "code": code, "description": problem, "warn_msg": problem}
            await send_json(self._websocket, warning)

    async def _drain_encoder(self) -> None:
        await self._send_audio(await self._encoder.finish())
        self._encoder = Encoder(self._form)

    async def _send_audio(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_FRAME_BYTES):
            await self._websocket.send_bytes(data[start : start + MAX_FRAME_BYTES])
