"""Words as Kaldi and Deepgram write them."""

import functools
import re
import unicodedata


@functools.lru_cache(maxsize=1 << 16)
def bare(word: str) -> str:
    """Lower case and without punctuation, but for what joins the parts of a word or a number. It may be empty."""

    def keep(match: re.Match[str]) -> str:
        mark, before, after = match[0], word[: match.start()][-1:], word[match.end() :][:1]
        if unicodedata.category(mark)[0] in "MS" or (mark == "%" and before.isdigit()):
            return mark
        joins = (mark in "'-" and before.isalnum() and after.isalnum()) or (before.isdigit() and after.isdigit())
        return mark if joins and not mark.isspace() else ""

    word = word.lower().replace("’", "'")
    return re.sub(r"[\W_]", keep, word)
