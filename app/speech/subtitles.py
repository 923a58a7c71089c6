"""Turns as SubRip and WebVTT, for the server and for `parley transcribe`."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

CUE_SECONDS = 7
CUE_CHARACTERS = 84  # two lines, as broadcasters have them
_NO_TAGS = str.maketrans("<>", "‹›")  # SubRip has tags, and no way to escape them


class Word(Protocol):
    @property
    def word(self) -> str: ...
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


class Turn(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def words(self) -> Sequence[Word]: ...
    @property
    def speaker(self) -> str | None: ...


class _Cue(NamedTuple):
    start: float
    end: float
    text: str
    speaker: str | None


def srt(turns: Iterable[Turn]) -> str:
    return "".join(srt_pieces(turns))


def vtt(turns: Iterable[Turn]) -> str:
    return "".join(vtt_pieces(turns))


def srt_pieces(turns: Iterable[Turn]) -> Iterator[str]:
    for number, cue in enumerate(_cues(turns), 1):
        voice = f"Speaker {cue.speaker}: " if cue.speaker else ""
        yield f"{number}\n{_times(cue, ',')}\n{voice}{cue.text.translate(_NO_TAGS)}\n\n"


def vtt_pieces(turns: Iterable[Turn]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in _cues(turns):
        voice = f"<v Speaker {cue.speaker}>" if cue.speaker else ""
        yield f"{_times(cue, '.')}\n{voice}{html.escape(cue.text, quote=False)}\n\n"


def _cues(turns: Iterable[Turn]) -> Iterator[_Cue]:
    """In the order of their starts. A speaker's later cues wait, since another may speak before them."""
    waiting: list[_Cue] = []
    for turn in turns:
        cues = list(_cut(turn))
        if not turn.speaker:
            yield from cues
            continue
        waiting = sorted(waiting + cues, key=lambda cue: cue.start)
        while waiting and waiting[0].start <= cues[0].start:
            yield waiting.pop(0)
    yield from waiting


def _cut(turn: Turn) -> Iterator[_Cue]:
    """The text has the spacing, which some scripts do without, so the words are found in it."""
    cue: _Cue | None = None
    position = 0
    for word in turn.words:
        end = turn.text.find(word.word, position) + len(word.word)
        spaced = turn.text[position:end]
        position = end
        if cue and len(cue.text + spaced) <= CUE_CHARACTERS and word.end - cue.start <= CUE_SECONDS:
            cue = cue._replace(end=word.end, text=cue.text + spaced)
            continue
        if cue:
            yield _on_one_line(cue)
        cue = _Cue(word.start, word.end, word.word, turn.speaker)
    if cue:
        yield _on_one_line(cue)


def _on_one_line(cue: _Cue) -> _Cue:
    return cue._replace(text=" ".join(cue.text.split()))


def _times(cue: _Cue, point: str) -> str:
    end = max(cue.end, cue.start + 0.001)
    return f"{_time(cue.start, point)} --> {_time(end, point)}"


def _time(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
