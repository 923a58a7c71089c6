"""Finals as SubRip and WebVTT."""

import html
from collections.abc import Iterable, Iterator

from engines.speech.types import Final, Word

CUE_SECONDS, CUE_CHARACTERS = 7, 84  # two lines, as broadcasters have them


def srt(finals: Iterable[Final]) -> str:
    return "".join(f"{number}\n{_cue(words, ',')}\n\n" for number, words in enumerate(_cues(finals), 1))


def vtt(finals: Iterable[Final]) -> str:
    return "WEBVTT\n\n" + "".join(f"{_cue(words, '.')}\n\n" for words in _cues(finals))


def _cues(finals: Iterable[Final]) -> Iterator[list[Word]]:
    for final in finals:
        cue: list[Word] = []
        for word in final.words:
            length = sum(len(each.word) + 1 for each in cue) + len(word.word)
            if cue and (length > CUE_CHARACTERS or word.end - cue[0].start > CUE_SECONDS):
                yield cue
                cue = []
            cue.append(word)
        yield cue


def _cue(words: list[Word], point: str) -> str:
    text = html.escape(" ".join(" ".join(word.word for word in words).split()), quote=False)
    start = words[0].start
    return f"{_time(start, point)} --> {_time(max(words[-1].end, start + 0.001), point)}\n{text}"


def _time(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
