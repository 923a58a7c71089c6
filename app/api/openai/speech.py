"""`/v1/audio/speech`, and the list of voices."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from parley.app.api.openai.replies import OpenAIError, error_body
from parley.app.http import openapi
from parley.app.http.bodies import Bodies
from parley.app.http.gate import allow_slow_reading, tenant
from parley.app.http.relay import Relay, chunked
from parley.app.options.section import Section
from parley.app.options.speech_refusals import unsupported
from parley.app.options.validation import parse
from parley.app.options.voice import MAX_CHARACTERS, OutputRate, Speed
from parley.app.settings import Settings
from parley.app.speech.encoding import Format
from parley.app.speech.syntheses import Part, Syntheses
from parley.engines.voice.types import VoiceRequest

FORMATS = {
    "mp3": Format("mp3", "libmp3lame", 24000, "audio/mpeg", 64000),
    "opus": Format("ogg", "libopus", 24000, "audio/ogg", 32000),
    "aac": Format("adts", "aac", 24000, "audio/aac", 64000),
    "flac": Format("flac", "flac", 24000, "audio/flac"),
    "wav": Format("wav", "pcm_s16le", 24000, "audio/wav"),
    "pcm": Format("s16le", "pcm_s16le", 24000, "audio/pcm"),
}


class VoiceId(Section):
    id: str


class SpeechRequest(Section):
    model: str
    input: Annotated[str, Field(max_length=MAX_CHARACTERS)]
    voice: str | VoiceId | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: Speed = 1
    stream_format: Literal["audio", "sse"] = "audio"
    sample_rate: OutputRate | None = Field(None, description="Parley's own. The default is 24000.")
    instructions: str = Field("", description="Refused, unless it is empty.")
    user: str = ""


class SpeechEvent(BaseModel):
    """With `stream_format: sse`. Otherwise the body is the audio."""

    type: Literal["speech.audio.delta", "speech.audio.done"]


class VoiceCard(BaseModel):
    id: str
    name: str
    model: str
    aliases: list[str]


class VoiceList(BaseModel):
    voices: list[VoiceCard]


def routes(settings: Settings, bodies: Bodies, syntheses: Syntheses) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    example = {"model": next(iter(settings.names("speak")), "tts"), "input": "Hello.", "voice": "alloy"}
    described = openapi.operation(SpeechRequest, example, SpeechEvent, OpenAIError)
    described["responses"][200]["content"] |= {form.media_type: {} for form in FORMATS.values()}

    @router.post("/audio/speech", **described)
    async def speak(http: Request) -> Response:
        """Reads a text aloud. The audio is sent as it is made."""
        body = parse(SpeechRequest, await bodies.json(http), hidden={"str", "VoiceId"})
        if body.instructions:
            raise unsupported("instructions", "steering a voice with words")
        name, model = settings.voice_model(body.model)
        voice = model.voice(body.voice.id if isinstance(body.voice, VoiceId) else body.voice)
        form = FORMATS[body.response_format]
        form = form._replace(rate=body.sample_rate or form.rate)
        form.check_rate()
        request = VoiceRequest(name, voice, body.speed, tenant(http))
        allow_slow_reading(http, model.idle_seconds)
        if body.stream_format == "sse":
            return Relay(_events(syntheses.parts(request, body.input, form)), True, error_body, max_unsent=1)
        file = syntheses.file(request, body.input, form)
        return Relay(chunked(file, {"content-type": form.media_type}), False, error_body)

    @router.get("/audio/voices")
    async def list_voices(http: Request) -> VoiceList:
        """Each model's first is its default."""
        cards = []
        allowed = settings.models_of(tenant(http))
        for name, model in settings.voice_models.items():
            for voice in model.voices if name in allowed else ():
                aliases = [alias for alias, meant in model.voice_names.items() if meant == voice and alias != voice]
                cards.append(VoiceCard(id=voice, name=voice, model=name, aliases=aliases))
        return VoiceList(voices=cards)

    return router


async def _events(parts: AsyncGenerator[Part]) -> AsyncGenerator[dict[str, Any]]:
    """A voice has no tokens, so the usage counts characters."""
    said = 0
    async with aclosing(parts):
        async for part in parts:
            if not part.data and part.said == said:
                continue
            span = {"text_start": said, "text_end": part.said}
            said = part.said
            yield {"type": "speech.audio.delta", "audio": base64.b64encode(part.data).decode(), **span}
    yield {"type": "speech.audio.done", "usage": {"input_tokens": said, "output_tokens": 0, "total_tokens": said}}
