"""Takes secret numbers out of English words.

A live final cannot wait to see how a number goes on, and what a number is for may have been said on another channel.
So a number is secret unless the words beside it show that it is not.
"""

import functools
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import text_to_num

from parley.app.speech.wording import tokens as reading
from parley.app.speech.wording.tokens import MONTHS, SCALES, Token
from parley.engines.speech.types import Secret, Word

REDACTED = "[REDACTED]"
MIN_SECRET_DIGITS = 3  # a card's security code
MAX_PHONE_DIGITS = 11
MAX_BRIDGE = 2  # words between two parts of one number
CUE_WORDS = 5  # before a number, in which it may be named
# A model that finds the language itself may write digits in any of these.
OTHER_LANGUAGES = "es", "fr", "de", "pt", "it", "nl", "da"

_MONTHS = frozenset(MONTHS.split())
_DIGIT_LIKE = re.compile(r"oh?|double|triple|nought|to|too|for|won|ate")  # the last five are misheard digits
_BRIDGE = re.compile(rf"{_DIGIT_LIKE.pattern}|u[hm]+|erm?|ah|and|then|dash|hyphen|slash|point|dot|of|the|[b-z]|[-–/]?")
_UNIT = re.compile(r"(dollar|euro|pound|cent|buck)s?|percent|[ap]\.?m|o'clock")
_OF_A_NUMBER = re.compile(rf"{_UNIT.pattern}|[ap]|per|years?|in|at|number|is|was|it's|that's|apartment|unit|age|by")
_MEASURE = re.compile(r"[$€£][\d,.]+|[\d,.]+%|\d\d?:\d\d([ap]\.?m)?|\d\d?[ap]\.?m")
_CUES = {
    "pci": re.compile(r"card|visa|mastercard|amex|cv[vc]2?|expir\w+|valid|security"),
    "ssn": re.compile(r"social|ssn"),
    "other": re.compile(r"(tele)?phone|mobile|cell|zip|postal|postcode|extension|order|ticket|flight|room|born|birth"),
}


@dataclass(frozen=True, slots=True)
class _Run:
    """Tokens that may be one number, and those around them."""

    before: list[Token]
    tokens: list[Token]
    after: list[Token]
    is_open: bool  # more of it may be in another segment

    @property
    def digits(self) -> int:
        return sum(sum(map(str.isdigit, token.key)) or _is_digit_like(token) for token in self.tokens)

    @property
    def has_month(self) -> bool:
        return any(token.key in _MONTHS for token in self.tokens)

    @property
    def is_harmless_count(self) -> bool:
        """As in "two cards" and "just a second"."""
        if len(self.tokens) > 1:
            return False
        (token,) = self.tokens
        if token.key in ("1st", "2nd") and token.is_spelled:
            return not any(each.key in _MONTHS for each in self.before[-2:])
        if self.is_open or token.tail or not re.fullmatch(r"(\d|10)(rd|th)?", token.key):
            return False
        return not any(_OF_A_NUMBER.fullmatch(each.key) for each in (*self.before[-1:], *self.after[:1]))

    @property
    def is_measure(self) -> bool:
        """An amount, a percentage or a time."""
        numbers = [token.key for token in self.tokens if token.is_number]
        following = [token.key for token in self.after[:2]]
        has_unit = any(_UNIT.fullmatch(unit) for unit in (*following[:1], "".join(following)))
        is_short = len(numbers) <= 2 and self.digits < 9 and not self.tokens[-1].tail
        return bool(numbers) and (all(map(_MEASURE.fullmatch, numbers)) or (has_unit and is_short))

    @property
    def cues(self) -> set[str]:
        """The kinds of number that its own sentence names, just before it."""
        sentence = itertools.takewhile(lambda token: token.tail in ("", ",", ":"), reversed(self.before[-CUE_WORDS:]))
        keys = [token.key for token in sentence]
        if "social" in keys:
            keys = [key for key in keys if key != "security"]
        return {kind for kind, cue in _CUES.items() if any(map(cue.fullmatch, keys))}

    def is_secret(self, kinds: Collection[Secret]) -> bool:
        if self.is_harmless_count:
            return False
        if "numbers" in kinds:
            return True
        if self.is_measure:
            return False
        cues = self.cues
        if cues.intersection(kinds):
            return True
        if "pci" in cues and self.digits > MAX_PHONE_DIGITS:
            return False
        if cues - {"pci"} and self.digits <= MAX_PHONE_DIGITS:
            return False
        if self.has_month:  # with a day, it is no card's expiry
            return "pci" in kinds and not any(token.key.endswith(("st", "nd", "rd", "th")) for token in self.tokens)
        return self.is_open or self.digits >= MIN_SECRET_DIGITS


def redacted(words: list[Word], kinds: Collection[Secret], follows_number: bool, is_final: bool) -> list[Word]:
    """`follows_number` says that the segment before may have ended within one."""
    tokens = reading.read(list(map(_without_numeral_alternatives, words)))
    settled = len(tokens) if is_final else len(tokens) - 1  # a partial's last word may be half of one
    result = list(tokens)
    for start, end in reversed(_runs(tokens, follows_number)):
        is_open = _only_bridges(tokens[end:settled]) or (follows_number and _only_bridges(tokens[:start]))
        run = _Run(tokens[:start], tokens[start:end], tokens[end:], is_open)
        if run.is_secret(kinds):
            result[start:end] = [reading.merged(run.tokens, "", REDACTED)]
    return reading.write(result)


def ends_within_number(words: list[Word]) -> bool:
    last = reading.read(words[-2 * MAX_BRIDGE :])
    return any(token.is_number or token.key in _MONTHS or _is_foreign_digit(token.key) for token in last[-MAX_BRIDGE:])


def _runs(tokens: list[Token], follows_number: bool) -> list[tuple[int, int]]:
    numerals = [_is_numeral(token) for token in tokens]
    for is_foreign, group in itertools.groupby(range(len(tokens)), lambda index: _is_foreign_digit(tokens[index].key)):
        indices = list(group)
        if is_foreign and (len(indices) >= MIN_SECRET_DIGITS or (follows_number and len(indices) == len(tokens))):
            numerals[indices[0] : indices[-1] + 1] = [True] * len(indices)

    runs: list[tuple[int, int]] = []
    for index, token in enumerate(tokens):
        if not (numerals[index] or token.key in _MONTHS):
            continue
        start = index
        if runs and index - runs[-1][1] <= MAX_BRIDGE and _only_bridges(tokens[runs[-1][1] : index]):
            start, _ = runs.pop()
        runs.append((start, index + 1))
    runs = [(start, end) for start, end in runs if any(numerals[start:end])]
    return [_widened(tokens, start, end) for start, end in runs]


def _widened(tokens: list[Token], start: int, end: int) -> tuple[int, int]:
    """Digits that are read out take in a word at each end that may be one too."""
    if sum(len(token.key) == 1 for token in tokens[start:end]) < 2:
        return start, end
    if start and _DIGIT_LIKE.fullmatch(tokens[start - 1].key):
        start -= 1
    if end < len(tokens) and tokens[end].key in ("oh", "o"):
        end += 1
    return start, end


def _only_bridges(tokens: list[Token]) -> bool:
    return all(_BRIDGE.fullmatch(token.key) for token in tokens)


def _is_numeral(token: Token) -> bool:
    is_compound = "-" in token.key and reading.has_numeral(token.key)  # a five-dollar fee
    return token.is_number or token.key in SCALES or is_compound


def _is_digit_like(token: Token) -> bool:
    return bool(_DIGIT_LIKE.fullmatch(token.key)) or _is_foreign_digit(token.key)


@functools.lru_cache(maxsize=1 << 14)
def _is_foreign_digit(key: str) -> bool:
    return key.isalpha() and any(text_to_num.alpha2digit(key, language, 0).isdigit() for language in OTHER_LANGUAGES)


def _without_numeral_alternatives(word: Word) -> Word:
    """A word that was misheard may have the secret as its second guess."""
    if not word.alternatives:
        return word
    harmless = (each for each in word.alternatives if not reading.has_numeral(" ".join(each.words)))
    return replace(word, alternatives=tuple(harmless))
