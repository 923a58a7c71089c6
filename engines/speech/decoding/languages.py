"""Which languages a model knows, and which of its tokens are in a language's script."""

import functools
import unicodedata
from collections.abc import Iterable

import numpy as np

PARAKEET_V3 = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
PARAKEET_V3_TOKENS = 8193  # its config names no languages, so it is known by its vocabulary
_BY_SCRIPT = {  # as Unicode's names begin
    "LATIN": "af az br bs ca cs cy da de en es et eu fi fo fr ga gl ha haw hr ht hu id is it jw la lb ln lt lv mg mi "
    "ms mt nb nl nn no oc pl pt ro sk sl sn so sq su sv sw tk tl tr uz vi yo",
    "CYRILLIC": "ba be bg kk ky mk mn ru tg tt uk",
    "LATIN CYRILLIC": "sr",
    "GREEK": "el",
    "ARABIC": "ar fa ps sd ur",
    "HEBREW": "he yi",
    "DEVANAGARI": "hi mr ne sa",
    "BENGALI": "as bn",
    "CJK IDEOGRAPHIC": "zh yue",
    "CJK IDEOGRAPHIC HIRAGANA KATAKANA KATAKANA-HIRAGANA": "ja",
    "HANGUL": "ko",
    "THAI": "th",
    "LAO": "lo",
    "KHMER": "km",
    "MYANMAR": "my",
    "TIBETAN": "bo",
    "ETHIOPIC": "am",
    "ARMENIAN": "hy",
    "GEORGIAN": "ka",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "KANNADA": "kn",
    "MALAYALAM": "ml",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
}
SCRIPTS = {code: frozenset(scripts.split()) for scripts, codes in _BY_SCRIPT.items() for code in codes.split()}
_KNOWN_SCRIPTS = frozenset().union(*SCRIPTS.values())


def scripts_of(text: str) -> frozenset[str]:
    names = (unicodedata.name(character, "?") for character in text if character.isalpha())
    return frozenset(name.split()[0] for name in names) & _KNOWN_SCRIPTS


class Alphabet:
    """The scripts that a vocabulary's tokens are written in."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        texts = [piece.decode(errors="ignore") for piece in pieces]
        self._is_ascii = "".join(texts).isascii()
        self._scripts = [scripts_of(text) for text in texts]
        self._cached_bias = functools.cache(self._bias_for)

    @property
    def languages(self) -> frozenset[str]:
        """For a model that does not say: English if it can spell nothing else, or all that use its scripts."""
        written = frozenset().union(*self._scripts)
        if len(self._scripts) == PARAKEET_V3_TOKENS and written == {"LATIN", "CYRILLIC", "GREEK"}:
            return frozenset(PARAKEET_V3.split())
        if self._is_ascii:
            return frozenset(["en"])
        return frozenset(code for code, scripts in SCRIPTS.items() if scripts & written)

    def bias(self, language: str | None, script: str | None = None) -> np.ndarray:
        """Added to logits, it rules out the tokens of other scripts."""
        if script in _KNOWN_SCRIPTS:
            return self._cached_bias(frozenset([script]))
        return self._cached_bias(SCRIPTS.get(language or "", _KNOWN_SCRIPTS))

    def _bias_for(self, allowed: frozenset[str]) -> np.ndarray:
        return np.array([0 if scripts <= allowed else -np.inf for scripts in self._scripts], np.float32)
