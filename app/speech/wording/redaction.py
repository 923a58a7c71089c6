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
SSN_DIGITS = 9
CARD_DIGITS = 15, 16
MAX_BRIDGE = 2  # words between two parts of one number
NEAR_WORDS = 8  # within which a name, or a secret, makes the next number secret
# A model that finds the language itself may write digits in any of these.
OTHER_LANGUAGES = "es", "fr", "de", "pt", "it", "nl", "da"

_MONTHS = frozenset(MONTHS.split())
_PART_OF_DIGITS = {"oh": 1, "o": 1, "nought": 1, "double": 1, "triple": 2}  # and how many each adds
_MISHEARD_DIGITS = "to", "too", "for", "won", "ate"
_BETWEEN_DIGITS = "and then dash hyphen slash point dot space of the okay ok yeah yes no sorry like ah"
_BRIDGE = re.compile(
    "|".join([*_PART_OF_DIGITS, *_MISHEARD_DIGITS, *_BETWEEN_DIGITS.split(), "u[hm]+|erm?|[b-z]|[-–/]?"])
)
_PLURAL_DIGIT = re.compile(r"(zeroe?|two|three|four|five|sixe|seven|eight|nine)s")
_UNIT = re.compile(r"(dollar|euro|pound|cent|buck)s?|percent|[ap]\.?m|o'clock")
_COUNTED = re.compile(
    r"(?!thanks|years|ones)[a-z]{3,}s|more|other|different|business|people|second|moment|minute|thing"
)
_MEASURE = re.compile(r"[$€£][\d,.]+|[\d,.]+%|\d\d?:\d\d([ap]\.?m)?|\d\d?[ap]\.?m")
# What the words before a number may say of it.
_NAMES = {
    "pci": re.compile(r"\b(cv[vc]2?|expir\w+|valid|(?<!zip )(?<!postal )code('s)?|card number)\b"),
    "ssn": re.compile(r"\b(social|ssn)\b"),
}
_CARD = re.compile(r"\b(card|visa|mastercard|amex)\b")
_SOMETHING_ELSE = re.compile(
    r"\b((phone|telephone|mobile|cell|extension)( number)?|(zip|postal)( code)?|postcode|(order|ticket|flight) number"
    r"|born( in| on)?|date of birth)( is| was)?$"
)
_SHAPES = {"pci": re.compile(r"\d{4}[- ]\d{4}"), "ssn": re.compile(r"\d{3}[- ]\d\d[- ]\d{4}")}


@dataclass(frozen=True, slots=True)
class _Run:
    """Tokens that may be one number, and those around them."""

    before: list[Token]
    tokens: list[Token]
    after: list[Token]
    is_open: bool  # more of it may be in another segment, or after a few words

    @property
    def digits(self) -> int:
        return sum(map(_digit_count, self.tokens))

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
        counted = self.after[0].key
        return not _UNIT.fullmatch(counted) and bool(_COUNTED.fullmatch(counted) or not token.key.isdigit())

    @property
    def is_measure(self) -> bool:
        """An amount, a percentage or a time."""
        numbers = [token.key for token in self.tokens if token.is_number]
        following = [token.key for token in self.after[:2]]
        has_unit = any(_UNIT.fullmatch(unit) for unit in (*following[:1], "".join(following)))
        is_short = len(numbers) <= 2 and self.digits < 9 and not self.tokens[-1].tail
        return bool(numbers) and (all(map(_MEASURE.fullmatch, numbers)) or (has_unit and is_short))

    @property
    def lead(self) -> str:
        """The words just before it, with their commas."""
        return " ".join(token.key + token.tail for token in self.before[-NEAR_WORDS:])

    def is_secret(self, kinds: Collection[Secret]) -> bool:
        if self.is_harmless_count:
            return False
        if "numbers" in kinds:
            return True
        lead = self.lead
        keys = " ".join(token.key for token in self.tokens)
        if "pci" not in kinds and _CARD.search(lead) and self.digits in CARD_DIGITS:
            return False
        if any(_SHAPES[kind].search(keys) for kind in kinds):
            return True
        if _SOMETHING_ELSE.search(lead) and self.digits <= MAX_PHONE_DIGITS:
            return False
        if any(_NAMES[kind].search(lead) for kind in kinds):
            return True
        if self.is_measure or (_NAMES["ssn"].search(lead) and self.digits == SSN_DIGITS):
            return False
        if self.has_month:  # with a day, it is no card's expiry
            return "pci" in kinds and not any(token.key.endswith(("st", "nd", "rd", "th")) for token in self.tokens)
        return self.is_open or self.digits >= MIN_SECRET_DIGITS or ("pci" in kinds and bool(_CARD.search(lead)))


def redacted(words: list[Word], kinds: Collection[Secret], follows_number: bool, is_final: bool) -> list[Word]:
    """`follows_number` says that the segment before may have ended within one."""
    tokens = reading.read(list(map(_without_numeral_alternatives, words)))
    settled = len(tokens) if is_final else len(tokens) - 1  # a partial's last word may be half of one
    secrets: list[tuple[int, int]] = []
    for start, end in _runs(tokens, follows_number):
        may_go_on = _only_bridges(tokens[end:settled])
        goes_on = start - secrets[-1][1] <= NEAR_WORDS if secrets else follows_number and _only_bridges(tokens[:start])
        if _Run(tokens[:start], tokens[start:end], tokens[end:], may_go_on or goes_on).is_secret(kinds):
            secrets.append((start, end))
    for start, end in reversed(secrets):
        tokens[start:end] = [reading.merged(tokens[start:end], "", REDACTED)]
    return reading.write(tokens)


def ends_within_number(words: list[Word]) -> bool:
    last = reading.read(words[-2 * MAX_BRIDGE :])[-MAX_BRIDGE:]
    return any(_digit_count(token) or token.key in _MONTHS for token in last)


def _runs(tokens: list[Token], follows_number: bool) -> list[tuple[int, int]]:
    numerals = _numerals(tokens, follows_number)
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


def _numerals(tokens: list[Token], follows_number: bool) -> list[bool]:
    """Some words are digits only in a row with others, as "oh" is, and Danish "to"."""
    numerals = [_is_numeral(token) for token in tokens]
    english = [token.is_number or token.key in _PART_OF_DIGITS for token in tokens]
    foreign = [_is_foreign_digit(token.key) for token in tokens]
    for candidates in (english, foreign):
        for is_row, group in itertools.groupby(range(len(tokens)), candidates.__getitem__):
            row = list(group)
            continues = follows_number and row[0] == 0 and len(row) >= min(2, len(tokens))
            if is_row and (continues or len(row) >= MIN_SECRET_DIGITS or any(numerals[index] for index in row)):
                numerals[row[0] : row[-1] + 1] = [True] * len(row)
    return numerals


def _widened(tokens: list[Token], start: int, end: int) -> tuple[int, int]:
    """Digits that are read out take in a word before them that may be one too."""
    is_read_out = sum(len(token.key) == 1 for token in tokens[start:end]) >= 2
    return (start - 1 if start and is_read_out and tokens[start - 1].key in _MISHEARD_DIGITS else start), end


def _only_bridges(tokens: list[Token]) -> bool:
    return all(_BRIDGE.fullmatch(token.key) for token in tokens)


def _is_numeral(token: Token) -> bool:
    is_compound = "-" in token.key and reading.has_numeral(token.key)  # a five-dollar fee
    return token.is_number or token.key in SCALES or is_compound or bool(_PLURAL_DIGIT.fullmatch(token.key))


def _digit_count(token: Token) -> int:
    if token.is_number:
        return sum(map(str.isdigit, token.key))
    return _PART_OF_DIGITS.get(token.key, int(token.key in _MISHEARD_DIGITS or _is_foreign_digit(token.key)))


@functools.lru_cache(maxsize=1 << 14)
def _is_foreign_digit(key: str) -> bool:
    return key.isalpha() and any(text_to_num.alpha2digit(key, language, 0).isdigit() for language in OTHER_LANGUAGES)


def _without_numeral_alternatives(word: Word) -> Word:
    """A word that was misheard may have the secret as its second guess."""
    if not word.alternatives:
        return word
    harmless = (each for each in word.alternatives if not reading.has_numeral(" ".join(each.words)))
    return replace(word, alternatives=tuple(harmless))
