"""Words and metadata, as Deepgram's live results and its recordings both have them."""

import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from statistics import fmean
from typing import Any, NamedTuple

from parley.app.api.deepgram.profanity import masked
from parley.app.api.deepgram.query import Query
from parley.app.speech.wording.bare import bare
from parley.engines.speech.types import Word

VERSION = version("parley-serve")
_FILLERS = "uh", "um"


class Shown(NamedTuple):
    """A word that the options leave in."""

    word: Word
    text: str  # as it stands in a transcript
    fields: dict[str, Any]


def shown(words: list[Word], query: Query, language: str | None, speaker: int) -> list[Shown]:
    kept = []
    for word in words:
        text = bare(word.word)
        punctuated = word.word
        if not text or (text in _FILLERS and language == "en" and not query.filler_words):
            continue
        if query.profanity_filter:
            text = masked(text)
            punctuated = masked(punctuated)
        fields = {"word": text, "start": word.start, "end": word.end, "confidence": word.confidence}
        if query.diarize:
            fields |= {"speaker": speaker, "speaker_confidence": 1.0}  # a channel leaves no doubt
        if query.is_punctuated:
            fields["punctuated_word"] = punctuated
        kept.append(Shown(word, punctuated if query.is_punctuated else text, fields))
    return kept


def transcript(words: list[Shown]) -> str:
    return "".join(each.text if each.word.attached else f" {each.text}" for each in words).removeprefix(" ")


def alternative(words: list[Shown]) -> dict[str, Any]:
    return {
        "transcript": transcript(words),
        "confidence": round(fmean(each.word.confidence for each in words), 4) if words else 0.0,
        "words": [each.fields for each in words],
    }


def model_uuid(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def model_info(name: str) -> dict[str, str]:
    return {"name": name, "version": VERSION, "arch": "parley"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def extra(query: Query) -> dict[str, Any]:
    pairs = (each.partition(":") for each in query.extra)
    return {"extra": {key: value for key, _, value in pairs}} if query.extra else {}
