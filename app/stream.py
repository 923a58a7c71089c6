"""Parley's speech websocket."""

import asyncio
import contextlib
import uuid
from typing import Annotated, Any

import msgspec
import pydantic_core
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field

from app import checkpoints
from app.gate import tenant
from app.sequences import Sequence, Sequences
from app.settings import Limits, Settings
from app.validation import parse, refuse_near_misses, shown
from engines.speech.types import Done, Encoding, Final, SpeechRequest
from engines.types import Code, Failure, ParleyError

LONGEST_ID = 256
LONGEST_CONTROL = 4096
WORD_FIELDS = "word", "start", "end", "confidence"


class Query(BaseModel):
    correlation_id: Annotated[str, Field(max_length=LONGEST_ID)]
    sample_rate: Annotated[int, Field(ge=8000, le=48000)] = 16000
    encoding: Encoding = "pcm_s16le"
    channels: Annotated[int, Field(ge=1, le=8)] = 1
    partials: bool = True
    endpointing_ms: Annotated[int, Field(ge=0, le=20000)] = 500
    language: str | None = None
    resume: str | None = None


def routes(settings: Settings, sequences: Sequences) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v2/models/{model:path}/stream")
    async def stream(websocket: WebSocket, model: str) -> None:
        given = {key: value for key, value in websocket.query_params.items() if value}
        given.setdefault("correlation_id", uuid.uuid4().hex)
        connection = _Connection(websocket, given["correlation_id"][:LONGEST_ID], settings.limits)
        with contextlib.suppress(WebSocketDisconnect):
            await websocket.accept()
            try:
                request = _request(settings.find(model, "transcribe"), given, tenant(websocket))
                with contextlib.closing(await sequences.open(request)) as sequence:
                    await connection.converse(sequence)
            except ParleyError as error:
                await connection.send("error", error.failure)
            await websocket.close()

    return router


def _request(model: str, given: dict[str, str], tenant: str) -> SpeechRequest:
    refuse_near_misses(given, Query.model_fields)
    query = parse(Query, given)
    resume = checkpoints.read(query.resume) if query.resume else None
    return SpeechRequest(model=model, tenant=tenant, resume=resume, **query.model_dump(exclude={"language", "resume"}))


class _Connection:
    def __init__(self, websocket: WebSocket, correlation_id: str, limits: Limits) -> None:
        self._websocket, self._correlation_id, self._limits = websocket, correlation_id, limits

    async def send(self, kind: str, fields: Any) -> None:
        message = {"type": kind, "correlation_id": self._correlation_id, **msgspec.to_builtins(fields)}
        await self._websocket.send_text(msgspec.json.encode(message).decode())

    async def converse(self, sequence: Sequence) -> None:
        """Returns after the ending; raises WebSocketDisconnect if the client leaves first."""
        await self.send("ready", {"offset": sequence.request.offset})
        tasks = [asyncio.create_task(self._listen(sequence)), asyncio.create_task(self._speak(sequence))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()

    async def _speak(self, sequence: Sequence) -> None:
        finals = []
        while not isinstance(event := await sequence.receive(), Done | Failure):
            if isinstance(event, Final):
                finals.append(event.text)
                await self.send("final", _describe(event, sequence.request.sample_rate))
            else:
                await self.send("partial", event)
        if isinstance(event, Failure):
            await self.send("error", event)
        else:
            await self.send("done", {"text": " ".join(finals), "duration": event.duration})

    async def _listen(self, sequence: Sequence) -> None:
        idle, most, lagged = self._limits.idle_seconds, self._limits.frame_mb, False
        while True:
            try:
                async with asyncio.timeout(idle):
                    message = await self._websocket.receive()
            except TimeoutError:
                # After a lag the client gets one whole period again, from when we caught up at the earliest.
                if not sequence.lagging and not lagged:
                    sequence.end(Failure(Code.IDLE_TIMEOUT, f"Nothing arrived for {idle:g} s."))
                lagged = sequence.lagging
                continue
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if (audio := message.get("bytes")) is None:
                _obey(message["text"], sequence)
            elif len(audio) > most * 2**20:
                sequence.end(
                    Failure(Code.TOO_LARGE, f"A frame of {len(audio)} bytes is over the limit of {most:g} MiB.")
                )
            else:
                sequence.feed(audio)


def _describe(final: Final, sample_rate: int) -> dict[str, Any]:
    return {name: getattr(final, name) for name in ("segment", "text", "start", "end")} | {
        "words": [{name: getattr(word, name) for name in WORD_FIELDS} for word in final.words],
        "checkpoint": checkpoints.write(final.checkpoint),
        "offset": final.checkpoint.offset(sample_rate),
    }


def _obey(text: str, sequence: Sequence) -> None:
    kind = None
    if len(text) <= LONGEST_CONTROL:
        with contextlib.suppress(ValueError):
            control = pydantic_core.from_json(text)
            kind = control.get("type") if isinstance(control, dict) else None
    if kind == "flush":
        sequence.flush()
    elif kind == "end":
        sequence.end()
    else:
        expected = 'Text frames are {"type": "flush"} or {"type": "end"}, and audio goes in binary frames.'
        sequence.end(Failure(Code.INVALID_REQUEST, f"Unknown control message {shown(text)}. {expected}"))
