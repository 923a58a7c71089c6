"""Keeps a stream in the script that it has been speaking, from which a model can stray on a short turn."""

from collections import Counter

from parley.engines.speech.decoding.languages import scripts_of
from parley.engines.speech.recogniser import confidence
from parley.engines.speech.types import Word

# A turn sets the script if it is long, or if it is sure and more than one word.
LONG_WORDS = 5
SURE_FROM = 0.9


def strays(words: list[Word], script: str | None) -> bool:
    """Whether they are in another script, on too little evidence."""
    return script is not None and not _are_convincing(words) and _main_script(words) not in (None, script)


def script_after(words: list[Word], script: str | None) -> str | None:
    return (_are_convincing(words) and _main_script(words)) or script


def _are_convincing(words: list[Word]) -> bool:
    return len(words) >= LONG_WORDS or (len(words) > 1 and confidence(words) >= SURE_FROM)


def _main_script(words: list[Word]) -> str | None:
    counts = Counter(script for word in words for script in sorted(scripts_of(word.word)))
    return max(counts, key=counts.__getitem__, default=None)
