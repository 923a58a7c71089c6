"""Words as the rules see them: in lower case, apart from their punctuation, and with a spoken number as one token."""

import itertools
import re
from dataclasses import dataclass, replace
from statistics import fmean

import text_to_num

from parley.engines.speech.types import Word

MONTHS = "january february march april may june july august september october november december"
SCALES = frozenset(["hundred", "thousand", "million", "billion", "trillion"])
_LARGE = SCALES - {"hundred", "thousand"}
_CARDINALS = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"""
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth twentieth thirtieth fortieth fiftieth sixtieth seventieth
    eightieth ninetieth"""
_NUMBER_WORDS = frozenset(f"{_CARDINALS} {_ORDINALS}".split()) | SCALES
_DIGITS = dict(zip(["zero", *_CARDINALS.split()], "0123456789", strict=False)) | {"oh": "0"}
_DETERMINERS = """a an the this that which each every any no some another other new old same right wrong last next only
    good better best different little big first second"""
_BEFORE_A_PRONOUN = frozenset(_DETERMINERS.split())
_AFTER_ONE = re.compile(r"(hundred|thousand|\w+illion (dollars|euros))\b")  # but not "thanks a million"
_PUNCTUATED = re.compile(r"""([“"'(\[¿¡]*)(.*?)([.,;:!?…”"')\]]*)""", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Token:
    words: tuple[Word, ...]
    key: str  # what rules match. A spoken number's is its digits, as in 132 and 21st
    head: str  # punctuation
    tail: str
    written: str | None = None  # in place of its words
    is_spelled: bool = False  # a number that the model wrote in words

    @classmethod
    def of(cls, word: Word) -> "Token":
        parts = _PUNCTUATED.fullmatch(word.word)
        assert parts
        head, core, tail = parts.groups()
        return cls((word,), core.lower().replace("’", "'"), head, tail)

    @property
    def is_number(self) -> bool:
        return any(map(str.isdigit, self.key))

    @property
    def core(self) -> str:
        """As the model wrote it."""
        return " ".join(word.word for word in self.words).removeprefix(self.head).removesuffix(self.tail)


def merged(tokens: list[Token], key: str, written: str | None) -> Token:
    words = tuple(word for token in tokens for word in token.words)
    return Token(words, key, tokens[0].head, tokens[-1].tail, written)


def read(words: list[Word]) -> list[Token]:
    tokens = list(map(Token.of, words))
    candidates = [_Candidate(tokens, index) for index in range(len(tokens))]
    for found in reversed(text_to_num.find_numbers(candidates, "en", 0)):
        end = found.end
        digits = found.text
        keys = [token.key for token in tokens[found.start : end]]
        if keys[0] in SCALES:  # a few hundred
            continue
        if keys[-1] in _LARGE and not any(key.endswith(("illion", "thousand")) for key in keys[:-1]):
            end -= 1  # 5 million is easier to read
            digits = str(int(digits) // text_to_num.text2num(keys[-1], "en"))
        tokens[found.start : end] = [replace(merged(tokens[found.start : end], digits, None), is_spelled=True)]
    tokens = [_as_digits(token) for token in tokens]
    return [Token.of(token.words[0]) if _is_pronoun(tokens, index) else token for index, token in enumerate(tokens)]


def write(tokens: list[Token]) -> list[Word]:
    """A written token spans the times of its words. No alternative reaches into one."""
    words: list[Word] = []
    unchanged = 0  # how many words follow before the next written token
    for token in reversed(tokens):
        if token.written is not None:
            first = token.words[0]
            confidence = round(fmean(word.confidence for word in token.words), 4)
            text = f"{token.head}{token.written}{token.tail}"
            words.append(replace(first, word=text, end=token.words[-1].end, confidence=confidence, alternatives=()))
            unchanged = 0
            continue
        for word in reversed(token.words):
            unchanged += 1
            if word.alternatives:
                word = replace(word, alternatives=tuple(a for a in word.alternatives if a.replaces <= unchanged))
            words.append(word)
    return words[::-1]


def has_numeral(text: str) -> bool:
    return any(
        part.isdigit() or part in _NUMBER_WORDS or part in _DIGITS for part in re.findall(r"\d|[a-z]+", text.lower())
    )


class _Candidate(text_to_num.Token):
    """Shows the library only what it reads rightly. It would make 100 of "hundreds", and 07 of "zero seven"."""

    def __init__(self, tokens: list[Token], index: int) -> None:
        self.token = tokens[index]
        self._before = tokens[index - 1].key if index else ""
        self._after = [token.key for token in tokens[index + 1 : index + 4]]

    def text(self) -> str:
        is_one = self.token.key == "a" and _AFTER_ONE.match(" ".join(self._after))
        return "one" if is_one else self.token.key

    def nt_separated(self, previous: "_Candidate") -> bool:
        if previous.token.key == "hundred" and self.token.key in _DIGITS and self._after and self._after[0] in _DIGITS:
            return True  # one eight hundred, five five five
        goes_on = previous.token.tail == "," and previous.token.key in SCALES and not SCALES.isdisjoint(self._after[:2])
        return bool(previous.token.tail) and not goes_on

    def not_a_number_part(self) -> bool:
        if self.token.key == "and":  # but not in "between one hundred and two hundred"
            next_scale = next((key for key in self._after if key in SCALES), None)
            return self._before not in SCALES or next_scale == self._before
        if self.token.key == "second" and self._before in ("thirty", "sixty", "ninety") and not self.token.tail:
            return True
        return not all(part in _NUMBER_WORDS for part in self.text().split("-"))


def _as_digits(token: Token) -> Token:
    """For zero, and for digits with hyphens between, as in four-one-nine."""
    parts = token.key.split("-")
    if token.key != "oh" and all(part in _DIGITS for part in parts):
        return replace(token, key="".join(_DIGITS[part] for part in parts), is_spelled=True)
    return token


def _is_pronoun(tokens: list[Token], index: int) -> bool:
    """As in "one of them" and "a new one"."""
    token = tokens[index]
    if token.key != "1" or not token.is_spelled:
        return False
    before = tokens[index - 1] if index else None
    after = tokens[index + 1 : index + 3]
    if [each.key for each in after] == ["am", "i"]:
        return True
    if before and before.core.lower() in _BEFORE_A_PRONOUN and not before.tail:
        digits_after = list(itertools.takewhile(lambda each: each.is_number or each.key == "oh", after))
        return len(digits_after) < 2 and not (after and re.match(r"dollar|euro|cent|percent|[ap]\.?m$", after[0].key))
    return not (before and before.is_number) and not token.tail and bool(after) and after[0].key in ("of", "another")
