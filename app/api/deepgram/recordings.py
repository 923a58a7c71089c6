"""`POST /v1/listen`, with a recording as its body."""

import asyncio
import hashlib
import re
import struct
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import IO, Any

import msgspec
from fastapi import APIRouter, Request, Response

from parley.app.api.deepgram import errors, words
from parley.app.api.deepgram.query import RAW, RecordingQuery
from parley.app.api.deepgram.results import results
from parley.app.http.gate import tenant
from parley.app.http.relay import ClosingRelay
from parley.app.http.statuses import STATUS
from parley.app.options.speech import usual_rate
from parley.app.options.speech_refusals import unsupported
from parley.app.settings import Settings
from parley.app.speech import files, uploads
from parley.app.speech.decoders import Decoders
from parley.app.speech.files import Apart, Ending, Turn
from parley.app.speech.sequences import Sequences
from parley.engines.speech.types import SAMPLE_BYTES, SpeechRequest

_URL = re.compile(rb'(\xef\xbb\xbf)?\s*(\{.*"url"\s*:|"?[a-z]{2,5}://)', re.DOTALL)
URL_BYTES = 4096  # in which one is looked for
_WAV_TAGS = {"pcm_s16le": 1, "pcm_f32le": 3, "alaw": 6, "mulaw": 7}
UNKNOWN_LENGTH = 0xFFFFFFFF


def routes(settings: Settings, sequences: Sequences, decoders: Decoders) -> APIRouter:
    router = APIRouter(tags=["Deepgram"])
    body = {"required": True, "content": {"audio/*": {"schema": {"type": "string", "format": "binary"}}}}
    responses: dict[int | str, Any] = {status: {"model": errors.DeepgramError} for status in (400, *STATUS.values())}

    @router.post("/v1/listen", openapi_extra={"requestBody": body}, responses=responses)
    async def listen(http: Request) -> Response:
        """A recording in any common format. The options are Deepgram's, in the query."""
        query = RecordingQuery.read(http.query_params, settings)
        name, model = settings.speech_model(query.model)
        request = query.request(name, model, correlation_id=str(uuid.uuid4()), tenant=tenant(http))
        query.check_language(request.language)
        header = _wav_header(query)
        async with AsyncExitStack() as held:
            file = await held.enter_async_context(uploads.body(http, sequences, settings.limits, header))
            file.seek(len(header))
            if _URL.match(file.read(URL_BYTES)):
                raise unsupported("url", "fetching a recording: send the audio itself as the body")
            file.seek(len(header))
            sha256 = await asyncio.to_thread(_sha256, file)
            decoder = held.enter_context(decoders.one(tenant(http)))
            events = files.transcribe(file, decoder, sequences, request, settings.limits, _apart(query))
            return ClosingRelay(_reply(events, query, request, sha256), False, errors.error_body, held.pop_all())

    return router


def _apart(query: RecordingQuery) -> Apart | None:
    if query.diarize:
        return Apart("diarize")
    return Apart("multichannel", needs_several=False) if query.multichannel else None


def _wav_header(query: RecordingQuery) -> bytes:
    """It makes a file of raw samples."""
    if query.encoding not in RAW:
        return b""
    encoding = RAW[query.encoding]
    rate = query.sample_rate or usual_rate(encoding)
    width = SAMPLE_BYTES[encoding]
    frame = width * query.channels
    form = struct.pack("<IHHIIHH", 16, _WAV_TAGS[encoding], query.channels, rate, rate * frame, frame, 8 * width)
    unknown = struct.pack("<I", UNKNOWN_LENGTH)
    return b"RIFF" + unknown + b"WAVEfmt " + form + b"data" + unknown


def _sha256(file: IO[bytes]) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


async def _reply(
    events: AsyncGenerator[Turn | Ending], query: RecordingQuery, request: SpeechRequest, sha256: str
) -> AsyncGenerator[Response]:
    created = words.now()
    turns, ending = await files.whole(events)
    model = words.model_uuid(request.model)
    metadata = {
        "transaction_key": "deprecated",
        "request_id": request.correlation_id,
        "sha256": sha256,
        "created": created,
        "duration": ending.duration,
        "channels": ending.speakers if query.multichannel else 1,
        "models": [model],
        "model_info": {model: words.model_info(request.model)},
        **words.extra(query),
    }
    heard = await asyncio.to_thread(results, turns, ending.speakers, query, request.language)  # hours take a while
    reply = msgspec.json.encode({"metadata": metadata, "results": heard})
    yield Response(reply, media_type="application/json", headers={"dg-request-id": request.correlation_id})
