"""Words as Kaldi and Deepgram write them."""

import functools
import re
import unicodedata

from parley.app.speech.wording.redaction import REDACTED

_SPOKEN = "%‰‱٪％&@#§"  # Unicode calls these punctuation, but each stands for a word
_DASHES = "-–"


@functools.lru_cache(maxsize=1 << 16)
def bare(word: str) -> str:
    """Lower case and without punctuation, but for what is spoken or is part of a word or a number. It may be empty."""
    if REDACTED in word:
        return REDACTED
    word = word.lower().replace("’", "'")

    def keep(mark: re.Match[str]) -> str:
        return mark[0] if _is_meant(word[: mark.start()], mark[0], word[mark.end() :]) else ""

    return re.sub(r"[\W_]", keep, word)


def _is_meant(before: str, mark: str, after: str) -> bool:
    if mark.isspace():
        return False
    if unicodedata.category(mark)[0] in "MS" or mark in _SPOKEN:
        return True
    if before[-1:].isdigit() and after[:1].isdigit():
        return True
    if before[-1:].isalnum():
        return mark in "'-" and after[:1].isalnum()
    if mark in _DASHES:  # a minus, as in -5, -.5 and -$5, or a range, as in 5%-10%
        return not before.endswith(tuple(_DASHES)) and bool(re.match(r"[$€£¥₹₽]?[.,]?\d", after))
    return mark in ".," and not before.endswith(".") and after[:1].isdigit()  # .5, but not ...5
