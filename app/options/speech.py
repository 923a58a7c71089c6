"""The options of speech recognition that every route has, and a model's defaults for them."""

import re
import unicodedata
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from parley.app.options.speech_refusals import OFF, unsupported
from parley.app.options.validation import invalid, shown
from parley.engines.speech.types import MAX_RATE, MIN_RATE, Secret, SpeechRequest, Wording

MAX_HOTWORDS = 1000
MAX_HOTWORD_LENGTH = 100
MAX_HOTWORD_CHARACTERS = 16384  # of all together
MAX_STRENGTH = 4
MAX_PAUSE_MS = 20000  # the longest segment ends first


def _language(tag: Any) -> Any:
    """`en-US` is `en`."""
    if not isinstance(tag, str):
        return tag
    if tag.lower() in ("", "auto", "multi"):
        return None
    match = re.fullmatch(r"([a-z]{2,3})([-_][-\w]{1,30})?", tag.strip().lower())
    if not match:
        raise ValueError(f"should be a code such as 'en' or 'pt-BR', not {shown(tag)}.")
    return match[1]


def _phrases(entries: list[str]) -> list[str]:
    """An entry may hold several, with commas or line breaks between them. They are spelt as models spell."""
    if sum(map(len, entries)) > MAX_HOTWORD_CHARACTERS:
        raise ValueError(f"they may have {MAX_HOTWORD_CHARACTERS} characters in all.")
    text = unicodedata.normalize("NFC", ",".join(entries)).replace("’", "'").replace("\ufeff", "")
    phrases = [" ".join(phrase.split()) for phrase in re.split(r"[,\r\n]", text) if phrase.strip()]
    if len(phrases) > MAX_HOTWORDS or max(map(len, phrases), default=0) > MAX_HOTWORD_LENGTH:
        raise ValueError(f"there may be {MAX_HOTWORDS}, of {MAX_HOTWORD_LENGTH} characters each.")
    return phrases


def _secrets(given: Any) -> Any:
    """One kind or several, in a list or with commas between them. As at Deepgram, `true` is `numbers`."""
    entries = given if isinstance(given, list) else [given]
    kinds = {kind.strip().lower() for entry in entries for kind in str(entry).split(",")} - set(OFF)
    kinds = {"numbers" if kind == "true" else kind for kind in kinds}
    unknown = sorted(kinds.difference(get_args(Secret)))
    if unknown:
        raise ValueError(f"Parley cannot redact {shown(unknown[0])}, but only {', '.join(get_args(Secret))}.")
    return sorted(kinds)


Language = Annotated[str | None, BeforeValidator(_language)]
Rate = Annotated[int, Field(ge=MIN_RATE, le=MAX_RATE)]
Phrases = Annotated[list[str], Field(fail_fast=True), AfterValidator(_phrases)]
Secrets = Annotated[list[Secret], BeforeValidator(_secrets)]
Channel = Annotated[int, Field(ge=1, le=8)]
Pause = Annotated[int, Field(ge=0, le=MAX_PAUSE_MS)]


def usual_rate(encoding: str | None) -> int:
    """The sample rate of raw audio that comes without one. G.711 is telephone audio."""
    return 8000 if encoding in ("mulaw", "alaw") else 16000


def one_language(language: str | None, hints: list[str | None], key: str) -> str | None:
    """The language that `language` and the `hints` under `key` agree on. A model takes one, or else detects it."""
    hinted = set(filter(None, hints))
    if language and hinted and language not in hinted:
        raise invalid(f"{key}: it contradicts `language`, which is {language!r}.")
    if not language and len(hinted) > 1:
        raise unsupported(key, "a choice of languages: give one, or none for the model to find it")
    return language or next(iter(hinted), None)


class SpeechOptions(BaseModel):
    language: Language = None
    hotwords: Phrases = []
    hotword_strength: Annotated[float, Field(ge=0, le=MAX_STRENGTH)] | None = None
    prompt: Annotated[str, Field(max_length=8192)] = ""
    numerals: bool | None = None
    smart_format: bool | None = None
    redact: Secrets = []

    def request(self, name: str, model: "SpeechOptions", **fields: Any) -> SpeechRequest:
        """These options over the model's defaults. The model's hotwords are added, at the model's strength."""
        usual = 1.0 if model.hotword_strength is None else model.hotword_strength
        own = usual if self.hotword_strength is None else self.hotword_strength
        strengths = dict.fromkeys(model.hotwords, usual) | self.strengths(own)
        language = self.language or model.language
        wording = self.wording(model, language)
        return SpeechRequest(
            model=name,
            language=language or ("en" if wording.redact else None),  # no other script can be searched for secrets
            wording=wording,
            hotwords=tuple((phrase, strength) for phrase, strength in strengths.items() if strength),
            prompt=self.prompt or model.prompt,
            **fields,
        )

    def wording(self, model: "SpeechOptions", language: str | None) -> Wording:
        """A request can add to what the model redacts, and take nothing away."""
        redact = tuple(sorted({*model.redact, *self.redact}))
        if language not in (None, "en"):
            for key, value in (("redact", redact), ("numerals", self.numerals), ("smart_format", self.smart_format)):
                if value:
                    raise unsupported(key, "this in any language but English")
            return Wording()
        numerals = model.numerals if self.numerals is None else self.numerals
        smart_format = model.smart_format if self.smart_format is None else self.smart_format
        return Wording(bool(numerals), bool(smart_format), redact)

    def strengths(self, strength: float) -> dict[str, float]:
        return dict.fromkeys(self.hotwords, strength)
