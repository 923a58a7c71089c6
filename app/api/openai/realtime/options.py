"""A session's settings: how an update changes them, what they mean to a conversation, and how they are told back."""

import re
from dataclasses import dataclass, replace
from typing import Any

from parley.app.api.openai.realtime import requests
from parley.app.api.openai.realtime.requests import AudioFormat, ReplyOptions, SemanticVad, ServerVad, SessionOptions
from parley.app.api.openai.realtime.writer import chat_options
from parley.app.api.openai.speech import VoiceId
from parley.app.conversation.conversation import Manners
from parley.app.conversation.ear import Listening
from parley.app.conversation.endings import EAGERNESS, Patience
from parley.app.conversation.reply import KEPT_SHARE, Order
from parley.app.options.speech import SpeechOptions, one_language
from parley.app.options.speech_refusals import unsupported
from parley.app.options.validation import invalid, parse
from parley.app.settings import Settings
from parley.app.speech.encoding import Format
from parley.engines.speech.types import Encoding, Onset
from parley.engines.voice.types import VoiceRequest

ONSET_FRAMES = 4  # 128 ms of speech interrupt. A click has less, and so has most of a cough
MANUAL_PAUSE_MS = 500  # ends a segment, where the client ends the turns
_FORMATS: dict[str, tuple[Encoding, Format]] = {
    "audio/pcm": ("pcm_s16le", Format("s16le", "pcm_s16le", 24000, "audio/pcm")),
    "audio/pcmu": ("mulaw", Format("mulaw", "pcm_mulaw", 8000, "audio/pcmu")),
    "audio/pcma": ("alaw", Format("alaw", "pcm_alaw", 8000, "audio/pcma")),
}
_OPENAIS_MODELS = {
    "generate": re.compile(r"gpt-.*(realtime|audio).*"),
    "transcribe": re.compile(r".*(whisper|transcribe).*"),
}
_NESTED = {"audio", "input", "output"}  # an update changes only the keys that it names in these
_DEFAULTS = {"audio": {"input": {"turn_detection": {"type": "server_vad"}}}}


@dataclass(frozen=True, slots=True)
class Setup:
    """Settings that have been checked."""

    settings: Settings
    tenant: str
    given: dict[str, Any]  # all that the client has said so far
    options: SessionOptions
    manners: Manners

    @classmethod
    def of(cls, settings: Settings, tenant: str, given: dict[str, Any]) -> "Setup":
        """Raises ParleyError."""
        given = _merged(_DEFAULTS, given)
        if not settings.names("speak"):
            given = {"output_modalities": ["text"]} | given
        options = parse(SessionOptions, given, requests.TAGS)
        if options.include:
            raise unsupported("include", "log-probabilities on this route")
        detection = options.audio.input.turn_detection
        order = _order(settings, tenant, options, options) if options.type == "realtime" else None
        answers = bool(detection and detection.create_response)
        gives_way = bool(detection and detection.interrupt_response)
        return cls(
            settings, tenant, given, options, Manners(_listening(settings, tenant, options), order, answers, gives_way)
        )

    def updated(self, changes: dict[str, Any]) -> "Setup":
        return Setup.of(self.settings, self.tenant, _merged(self.given, changes))

    def order_with(self, changes: dict[str, Any]) -> Order:
        """For one response."""
        if not self.manners.order:
            raise invalid("A transcription session makes no responses.")
        own = {key: value for key, value in self.given.items() if key in ReplyOptions.model_fields}
        changes = {key: value for key, value in changes.items() if value is not None}
        reply = parse(ReplyOptions, _merged(own, changes), requests.TAGS)
        return _order(self.settings, self.tenant, self.options, reply, insists="tool_choice" in changes)

    def described(self, id: str, expires_at: int) -> dict[str, Any]:
        options = self.options
        heard = options.audio.input.model_dump(exclude={"format", "transcription"})
        transcription = options.audio.input.transcription
        heard |= {
            "format": described_format(options.audio.input.format.type),
            "noise_reduction": None,
            "transcription": transcription and transcription.model_dump(include={"model", "language", "prompt"}),
        }
        head = {"type": options.type, "object": "realtime.session", "id": id, "expires_at": expires_at}
        order = self.manners.order
        if not order:
            return head | {"object": "realtime.transcription_session", "audio": {"input": heard}}
        output = options.audio.output
        voice = _voice_name(options) or (order.voice.voice if order.voice else None)
        spoken = {"format": described_format(output.format.type), "voice": voice, "speed": output.speed}
        shown = {"instructions", "output_modalities", "max_output_tokens", "tools", "tool_choice", "truncation"}
        rest = options.model_dump(include=shown, exclude_none=True)
        return head | rest | {"model": options.model or order.model, "audio": {"input": heard, "output": spoken}}


def described_format(kind: str) -> dict[str, Any]:
    return {"type": kind, "rate": 24000} if kind == "audio/pcm" else {"type": kind}


def _merged(present: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = present | changes
    for key in _NESTED & present.keys() & changes.keys():
        if changes[key] is None:
            merged[key] = present[key]
        elif isinstance(changes[key], dict):
            merged[key] = _merged(present[key] or {}, changes[key])
    return merged


def _model(settings: Settings, task: str, asked: str) -> str:
    """OpenAI's names stand for the one that `realtime` has."""
    if not asked or (asked not in settings.names(task) and _OPENAIS_MODELS[task].fullmatch(asked[:200])):
        return settings.realtime_model(task)
    return settings.find(asked, task)


def _format(asked: AudioFormat) -> tuple[Encoding, Format]:
    encoding, form = _FORMATS[asked.type]
    if asked.rate not in (None, form.rate):
        raise invalid(f"format.rate: {asked.type} is at {form.rate} Hz.")
    return encoding, form


def _listening(settings: Settings, tenant: str, options: SessionOptions) -> Listening:
    audio = options.audio.input
    asked = audio.transcription or requests.Transcription()
    # A transcription session's URL may name its recogniser.
    named = options.model if options.type == "transcription" and options.model in settings.names("transcribe") else ""
    name, model = settings.speech_model(_model(settings, "transcribe", asked.model or named))
    language = one_language(asked.language, asked.languages, "languages")
    patience, threshold = _patience(audio.turn_detection)
    encoding, form = _format(audio.format)
    wording = asked.model_dump(include={"numerals", "smart_format", "redact"})
    request = SpeechOptions(language=language, hotwords=asked.keywords, prompt=asked.prompt, **wording).request(
        name,
        model,
        correlation_id="",
        tenant=tenant,
        encoding=encoding,
        sample_rate=form.rate,
        partials=False,
        endpointing_ms=round(1000 * patience.finished) if patience else MANUAL_PAUSE_MS,
        speech_events=True,
        onset=Onset(ONSET_FRAMES, threshold),
        tentative=options.type == "realtime",
        acknowledge=isinstance(audio.turn_detection, SemanticVad),
    )
    return Listening(request, patience)


def _patience(detection: ServerVad | SemanticVad | None) -> tuple[Patience | None, float]:
    """And the detector's score from which a sound may interrupt."""
    usual = Onset().above
    if detection is None:
        return None, usual
    if isinstance(detection, SemanticVad):
        return EAGERNESS.get(detection.eagerness, EAGERNESS["medium"]), usual
    if detection.idle_timeout_ms is not None:
        raise unsupported("idle_timeout_ms", "answering a caller who says nothing")
    return Patience.fixed(detection.silence_duration_ms / 1000), detection.threshold


def _voice_name(reply: ReplyOptions) -> str | None:
    voice = reply.audio.output.voice
    return voice.id if isinstance(voice, VoiceId) else voice


def _order(
    settings: Settings, tenant: str, session: SessionOptions, reply: ReplyOptions, insists: bool = False
) -> Order:
    if reply.prompt is not None:
        raise unsupported("prompt", "stored prompts: send `instructions`")
    model = _model(settings, "generate", session.model)
    truncation = session.truncation
    if isinstance(truncation, requests.RetentionRatio):
        kept_share: float | None = truncation.retention_ratio
    else:
        kept_share = KEPT_SHARE if truncation == "auto" else None
    order = Order(model, reply.instructions, writing=chat_options(reply, insists), kept_share=kept_share)
    if "audio" not in reply.output_modalities:
        return order
    name, voices = settings.voice_model(settings.realtime_model("speak"))
    output = reply.audio.output
    voice = VoiceRequest(name, voices.voice(_voice_name(reply)), output.speed, tenant, live=True, in_conversation=True)
    return replace(order, voice=voice, form=_format(output.format)[1])
