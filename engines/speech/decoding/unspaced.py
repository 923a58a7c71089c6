"""Finds the words in scripts that have no spaces, by ICU's dictionaries."""

import itertools
import re

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def word_starts(pieces: list[bytes]) -> list[int]:
    """The numbers of the tokens that begin a word. Punctuation stays with the word before it."""
    text = b"".join(pieces).decode(errors="surrogateescape")
    if not UNSPACED.search(text):
        return [0]
    from icu4py.breakers import WordBreaker  # only here, so that the engines run without it

    readable = re.sub("[\udc80-\udcff]", "\ufffd", text)  # a model can write half a letter
    segments = WordBreaker(readable, "und").segments()
    letters = [start for start, _ in segments if readable[start].isalnum()]
    breaks = {len(text[:start].encode(errors="surrogateescape")) for start in letters[1:]}
    offsets = itertools.accumulate(map(len, pieces), initial=0)
    return [0, *(number for number, offset in enumerate(offsets) if offset in breaks)]
