"""Refuses by name each speech option that would otherwise be ignored."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from parley.app.options.validation import refuse_near_misses, shown
from parley.engines.types import Code, ParleyError

ONE_CHANNEL = "telling speakers apart within one channel: give each speaker a channel"
# As Deepgram, OpenAI and the servers that imitate them spell these.
_FEATURES = {
    r".*redact.*": "this option: `redact` takes numbers, pci and ssn",
    r".*diari[sz].*|known_speaker_.*|speaker_labels|(min|max|num)_speakers": ONE_CHANNEL,
    r"measurements|dictation|replace": "this formatting",
    r"search|detect_entities|summarize|sentiment|(detect_|custom_)?topics?|(custom_)?intents?": "analysing transcripts",
    r"detect_language": "this option: without `language`, the model finds the language itself",
    r"task|translate|to_language": "translation",
    r"(max_)?alternatives": "more than one transcript",
    r"callback": "callbacks",
}
_OF_SOME_ROUTES = {
    *("multichannel", "channels", "sample_rate", "encoding", "resume", "endpointing", "endpointing_ms"),
    *("partials", "interim_results", "speech_events", "vad_events", "utterance_end_ms"),
    *("hotwords", "keyterm", "keyterms", "keywords", "language", "language_hint", "languages"),
    *("punctuate", "profanity_filter", "paragraphs", "utterances", "utt_split", "recording"),
}
OFF = "", "false", "0", "no", "off", "none", "null"
_USUAL = {"task": "transcribe", "alternatives": "1", "max_alternatives": "1", "channels": "1"}


def refuse_ignored(given: Iterable[tuple[str, Any]], known: Collection[str]) -> None:
    """`known` are the route's own. Clients also send options switched off, and keys of their own, and those pass."""
    for key, value in given:
        if key in known:
            continue
        name = key[:100].lower()
        feature = _feature_of(name)
        if feature:
            if _is_switched_on(name, value):
                raise unsupported(key, feature)
            continue
        refuse_near_misses([key], known)
        if name in _OF_SOME_ROUTES and _is_switched_on(name, value):
            raise unsupported(key, "this option on this route")


def unsupported(key: str, feature: str) -> ParleyError:
    return ParleyError(Code.UNSUPPORTED, f"{shown(key)}: Parley does not support {feature}.")


def _feature_of(name: str) -> str | None:
    for pattern, feature in _FEATURES.items():
        if re.fullmatch(pattern, name):
            return feature
    return None


def _is_switched_on(name: str, value: Any) -> bool:
    if isinstance(value, str | int):
        return str(value).lower() not in (*OFF, _USUAL.get(name))
    return bool(value)
