"""The options of Deepgram's `/v1/listen`, from the URL and from `Configure` messages."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field
from starlette.datastructures import QueryParams

from parley.app.options.speech import MAX_STRENGTH, Channel, Language, Phrases, Rate, SpeechOptions, one_language
from parley.app.options.speech_refusals import OFF, ONE_CHANNEL, refuse_ignored, unsupported
from parley.app.options.validation import parse
from parley.app.settings import Settings
from parley.engines.speech.types import Encoding, Wording

RAW: dict[str, Encoding] = {"linear16": "pcm_s16le", "linear32": "pcm_f32le", "mulaw": "mulaw", "alaw": "alaw"}
# They ask for what Parley does anyway, label a bill, or choose among Deepgram's own models.
_WITHOUT_EFFECT = {"no_delay", "mip_opt_out", "callback_method", "tag", "version", "tier"}
_FEATURES = {"punctuate", "smart_format", "numerals", "profanity_filter", "filler_words"}  # that `Configure` can switch
MAX_FEATURES = 64


class _Configure(BaseModel):
    type: str
    keyterms: Phrases | None = None
    features: Annotated[dict[str, Any], Field(max_length=MAX_FEATURES)] | None = None


class _Keywords(BaseModel):
    keywords: Phrases


class Query(SpeechOptions):
    model: str
    encoding: Literal["linear16", "linear32", "mulaw", "alaw", "flac", "opus", "ogg-opus"] | None = None
    sample_rate: Rate | None = None
    channels: Channel = 1
    multichannel: bool = False
    diarize: bool = False
    punctuate: bool = False
    profanity_filter: bool = False
    filler_words: bool = True
    language_hint: list[Language] = Field([])
    extra: list[str] = Field([])
    boosts: dict[str, float] = Field({})  # from `keywords`

    @classmethod
    def read(cls, asked: QueryParams, settings: Settings) -> Self:
        known = {*cls.model_fields, "keyterm", "keywords", "diarize_model", *_WITHOUT_EFFECT} - {"endpoints", "boosts"}
        refuse_ignored(asked.multi_items(), known)
        query = parse(cls, cls._given(asked, settings))
        query.language = one_language(query.language, query.language_hint, "language_hint")
        return query

    @classmethod
    def _given(cls, asked: QueryParams, settings: Settings) -> dict[str, Any]:
        given: dict[str, Any] = {key: value for key, value in asked.items() if value}
        given.setdefault("model", next(iter(settings.names("transcribe")), "nova-3"))
        if given.get("diarize_model", "").lower() not in OFF:  # any of Deepgram's own
            given.setdefault("diarize", True)
        given["boosts"] = _boosts(asked.getlist("keywords"))
        given["hotwords"] = [*asked.getlist("keyterm"), *given["boosts"], *asked.getlist("hotwords")]
        given["language_hint"] = [hint for hints in asked.getlist("language_hint") for hint in hints.split(",")]
        given["extra"] = list(filter(None, asked.getlist("extra")))
        given["redact"] = asked.getlist("redact")
        return given

    @property
    def is_punctuated(self) -> bool:
        return bool(self.punctuate or self.smart_format)

    def check_language(self, language: str | None) -> None:
        if self.profanity_filter and language not in (None, "en"):
            raise unsupported("profanity_filter", "this in any language but English")

    def wording(self, model: SpeechOptions, language: str | None) -> Wording:
        """As at Deepgram, `smart_format` only punctuates in other languages."""
        asked = self if language in (None, "en") else self.model_copy(update={"smart_format": False})
        return SpeechOptions.wording(asked, model, language)

    def strengths(self, strength: float) -> dict[str, float]:
        return {phrase: min(strength * self.boosts.get(phrase, 1), MAX_STRENGTH) for phrase in self.hotwords}


class RecordingQuery(Query):
    paragraphs: bool | None = None  # as `smart_format` is
    utterances: bool = False
    utt_split: Annotated[float, Field(gt=0, le=3600)] = 0.8

    @property
    def has_paragraphs(self) -> bool:
        return bool(self.smart_format if self.paragraphs is None else self.paragraphs)

    @property
    def is_punctuated(self) -> bool:
        return super().is_punctuated or self.has_paragraphs


class LiveQuery(Query):
    interim_results: bool = False
    vad_events: bool = False
    endpointing: Annotated[int, Field(ge=0)] = 500
    endpoints: bool = True  # from `endpointing`. Without them finals still come at pauses, and end no turn
    utterance_end_ms: Annotated[int, Field(ge=0, le=60000)] | None = None

    @classmethod
    def _given(cls, asked: QueryParams, settings: Settings) -> dict[str, Any]:
        given = super()._given(asked, settings)
        endpointing = given.get("endpointing", "").lower()
        given["endpoints"] = endpointing != "false"
        if endpointing in ("true", "false"):
            given["endpointing"] = 0 if given["endpoints"] else cls.model_fields["endpointing"].default
        return given

    def sequences(self) -> int:
        """How many channels are heard apart."""
        if self.diarize and self.channels == 1:
            raise unsupported("diarize", ONE_CHANNEL)
        return self.channels if self.multichannel or self.diarize else 1

    def configured(self, message: dict[str, Any]) -> "LiveQuery":
        """A copy with the message's changes."""
        for name, value in message.items():
            if value and name not in _Configure.model_fields:
                raise unsupported(name, "changing this during a call")
        asked = parse(_Configure, message)
        changes: dict[str, Any] = {} if asked.keyterms is None else {"hotwords": asked.keyterms, "boosts": {}}
        for name, on in (asked.features or {}).items():
            if name in _FEATURES:
                changes[name] = on
            elif on:
                raise unsupported(name, "this feature")
        return parse(LiveQuery, self.model_dump() | changes)


def _boosts(keywords: list[str]) -> dict[str, float]:
    """A weight after a keyword scales its strength. It is 1 by default and exponential, so 10 doubles it, at most."""
    boosts: dict[str, float] = {}
    for keyword in keywords:
        weighted = re.fullmatch(r"(.*):([-+]?(?:\d+\.?\d*|\.\d+))", keyword, re.DOTALL)
        phrase = weighted[1] if weighted else keyword
        weight = float(weighted[2]) if weighted else 1.0
        if weight < 0:
            raise unsupported("keywords", "suppressing a word, which a negative weight asks for")
        phrases = parse(_Keywords, {"keywords": [phrase]}).keywords
        boost = weight if weight <= 1 else 1 + math.log10(min(weight, 10))
        boosts |= dict.fromkeys(phrases, boost)
    return boosts
