"""The `results` of a recording: its channels, utterances and paragraphs."""

import uuid
from typing import Any, NamedTuple

from parley.app.api.deepgram import words
from parley.app.api.deepgram.query import RecordingQuery
from parley.app.api.deepgram.words import Shown
from parley.app.speech.files import Turn

# A paragraph ends with its speaker's turn, or else after a sentence, at one of these.
PARAGRAPH_PAUSE_SECONDS = 2
PARAGRAPH_SENTENCES = 6
_SENTENCE_ENDS = tuple(".?!。？！")


class _Passage(NamedTuple):
    """Words of one speaker, and at least one."""

    speaker: int
    words: list[Shown]

    @property
    def start(self) -> float:
        return self.words[0].word.start

    @property
    def end(self) -> float:
        return self.words[-1].word.end


def results(turns: list[Turn], speakers: int, query: RecordingQuery, language: str | None) -> dict[str, Any]:
    """`turns` are in the order that they began."""
    passages = []
    for turn in turns:
        speaker = turn.channel or 0
        if shown := words.shown(turn.words, query, language, speaker):
            passages.append(_Passage(speaker, shown))

    by_channel = [passages]
    if query.multichannel:
        by_channel = [[each for each in passages if each.speaker == speaker] for speaker in range(speakers)]
    reply: dict[str, Any] = {"channels": [{"alternatives": [_alternative(own, query)]} for own in by_channel]}
    if query.utterances:
        reply["utterances"] = [_utterance(each, query) for each in _utterances(passages, query.utt_split)]
    if query.multichannel and query.has_paragraphs:
        reply["paragraphs"] = _paragraphs(passages, query)
    return reply


def _alternative(passages: list[_Passage], query: RecordingQuery) -> dict[str, Any]:
    best = words.alternative([word for passage in passages for word in passage.words])
    return best | {"paragraphs": _paragraphs(passages, query)} if query.has_paragraphs else best


def _utterances(passages: list[_Passage], pause: float) -> list[_Passage]:
    utterances = []
    latest: dict[int, _Passage] = {}  # by speaker
    for speaker, shown in passages:
        for word in shown:
            if speaker not in latest or word.word.start - latest[speaker].end >= pause:
                latest[speaker] = _Passage(speaker, [])
                utterances.append(latest[speaker])
            latest[speaker].words.append(word)
    return sorted(utterances, key=lambda utterance: utterance.start)


def _utterance(utterance: _Passage, query: RecordingQuery) -> dict[str, Any]:
    times = {"start": utterance.start, "end": utterance.end}
    source = {"channel": 0} | _source(utterance.speaker, query)
    return times | source | words.alternative(utterance.words) | {"id": str(uuid.uuid4())}


def _source(speaker: int, query: RecordingQuery) -> dict[str, int]:
    asked = {"channel": query.multichannel, "speaker": query.diarize}
    return {key: speaker for key, is_asked in asked.items() if is_asked}


def _paragraphs(passages: list[_Passage], query: RecordingQuery) -> dict[str, Any]:
    paragraphs: list[list[_Passage]] = []
    for sentence in _sentences(passages):
        if not paragraphs or _ends_before(paragraphs[-1], sentence):
            paragraphs.append([])
        paragraphs[-1].append(sentence)

    described = []
    texts = []
    for sentences in paragraphs:
        speaker = sentences[0].speaker
        lines = [{"text": words.transcript(each.words), "start": each.start, "end": each.end} for each in sentences]
        shown = [word for sentence in sentences for word in sentence.words]
        size = {"num_words": len(shown), "start": sentences[0].start, "end": sentences[-1].end}
        described.append({"sentences": lines} | _source(speaker, query) | size)
        heading = f"Speaker {speaker}: " if query.diarize else f"Channel {speaker}: " * query.multichannel
        texts.append(heading + words.transcript(shown))
    return {"transcript": "\n" + "\n\n".join(texts), "paragraphs": described}


def _sentences(passages: list[_Passage]) -> list[_Passage]:
    """A long pause ends one too, since some models write no punctuation."""
    sentences: list[_Passage] = []
    for speaker, shown in passages:
        for word in shown:
            last = sentences[-1] if sentences else None
            goes_on = last and last.speaker == speaker and word.word.start - last.end < PARAGRAPH_PAUSE_SECONDS
            if not (last and goes_on) or last.words[-1].text.endswith(_SENTENCE_ENDS):
                sentences.append(_Passage(speaker, []))
            sentences[-1].words.append(word)
    return sentences


def _ends_before(paragraph: list[_Passage], sentence: _Passage) -> bool:
    last = paragraph[-1]
    is_long = len(paragraph) >= PARAGRAPH_SENTENCES
    return is_long or sentence.speaker != last.speaker or sentence.start - last.end >= PARAGRAPH_PAUSE_SECONDS
