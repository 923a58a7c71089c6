"""English numbers, amounts, times, dates and addresses, as they are written.

Each rule is a pattern over the tokens' keys, with a comma or a full stop where the model put punctuation.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import replace

import regex

from parley.app.speech.wording.tokens import MONTHS, Token, merged

DONE = "#"  # the key of a token that no later rule may take
SYMBOLS = {"dollar": "$", "euro": "€"}  # a pound may be a weight
# Groups of three digits or more are one number only if they add up to a social security, phone or card number.
WHOLE_LENGTHS = 9, 10, 11, 15, 16
_MONTH = f"(?:{MONTHS.replace(' ', '|')})"
_DAY = r"(?:[1-9]|[12]\d|3[01])(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20) (?:[1-9]\d|(?:oh|o|0) [1-9])"
_HOUR = r"(?:1[0-2]|[1-9])"
_MINUTES = r"(?:[1-5]\d|(?:oh|o|0) [1-9])"
_MERIDIEM = r"(?:[ap]\.?m|[ap]\.? m|in the (?:morning|afternoon|evening)|at night)\b"
_AMOUNT = r"\d+(?:,\d{3})*(?:\.\d+)?"
_DIGITS = r"(?:(?:double|triple) (?:\d|oh|o)|\d+|oh|o)"
_ANOTHER_NUMBER = "|".join(
    [
        r" \d+ (?:dollar|euro|minute|hour|day|year) ",  # two twenty dollar bills
        r" \d\d (?:minutes|hours|days|weeks|months|years|business)\b| (?:10|15|20) dollars",  # five ten minutes
        r"[,.] \d\d+ (?:dollar|euro|percent)|[,.] \d+ (?!thanks)(?:[a-z]{3,}s|people)\b",  # two, three, four accounts
    ]
)
_NO_TIME = r"(?![,.]? (?:\d|oh\b|dollar|euro|percent|business|minutes|days|(?:\w+ )?(?:street|avenue|road|lane|drive)))"
_NAME = r"[a-z\d]+(?:[._-][a-z\d]+)*"
_DOMAIN = rf"{_NAME}(?: dot {_NAME})*?(?: dot |\.)(?:com|org|net|edu|gov|io|ai|info|co(?:(?: dot |\.)uk)?)"
_MARKS = {"dot": ".", "underscore": "_", "dash": "-", "hyphen": "-", "at": "@"}
_NO_MAILBOX = regex.compile(r"us|me|it|him|her|them|you|is|are|or|and|online|here|there|website|site|look|available")
_PROVIDER = regex.compile(r"@(?:\w*mail|yahoo|outlook|icloud|aol)\.")

# From the tokens that a pattern matched and the line before them, to the tokens that take their place.
Writer = Callable[[list[Token], str], list[Token]]


def written(tokens: list[Token], small_numbers: bool) -> list[Token]:
    """With `small_numbers`, a number under ten is a digit even where it stands alone."""
    if not any(token.is_number or "." in token.key or token.key == "dot" for token in tokens):
        return tokens
    for pattern, writer in _RULES:
        tokens = _apply(pattern, writer, tokens)
    return [_plain_number(tokens, index, small_numbers) for index in range(len(tokens))]


def _apply(pattern: regex.Pattern[str], writer: Writer, tokens: list[Token]) -> list[Token]:
    texts = [token.key + ("," if token.tail == "," else "." * bool(token.tail)) for token in tokens]
    line = " ".join(texts)
    starts = list(itertools.accumulate((len(text) + 1 for text in texts), initial=0))
    result = list(tokens)
    for match in reversed(list(pattern.finditer(line))):
        first = bisect.bisect_left(starts, match.start())
        end = bisect.bisect_left(starts, match.end())
        result[first:end] = writer(tokens[first:end], line[: match.start()])
    return result


def _done(tokens: list[Token], text: str) -> list[Token]:
    return [merged(tokens, DONE, text)]


def _digits(tokens: list[Token]) -> str:
    digits = ""
    repeats = 1
    for token in tokens:
        if token.key in ("double", "triple"):
            repeats = 2 if token.key == "double" else 3
        elif token.key != "dash":
            digits += repeats * ("0" if token.key in ("oh", "o") else token.key)
            repeats = 1
    return digits


def _grouped(token: Token) -> str:
    """With commas between the thousands, but for what may be a year or a code."""
    return f"{int(token.key):,}" if token.is_spelled and len(token.key) > 4 and token.key[0] != "0" else token.key


def _address(tokens: list[Token], before: str) -> list[Token]:
    text = "".join(_MARKS.get(token.key, token.key) for token in tokens)
    mailbox, at, _ = text.partition("@")
    is_named = not before or before.endswith(("is ", "'s ", "to ", ", ", ". ", "mail ", "use "))
    is_mail = not mailbox.isalpha() or _PROVIDER.search(text) or is_named
    if at and (_NO_MAILBOX.fullmatch(mailbox) or not is_mail):  # visit us at example dot com
        return tokens
    return _done(tokens, text) if len(tokens) > 1 else tokens


def _decimal(tokens: list[Token], _before: str) -> list[Token]:
    whole, fraction = ("0", tokens[1:]) if tokens[0].key == "point" else (_grouped(tokens[0]), tokens[2:])
    text = f"{whole}.{_digits(fraction)}"
    return [merged(tokens, text, text)]


def _price(tokens: list[Token], _before: str) -> list[Token]:
    return _done(tokens, ".".join(token.key for token in tokens))


def _time(tokens: list[Token], _before: str) -> list[Token]:
    hour, *minutes = tokens
    return _done(tokens, f"{hour.key}:{_digits(minutes)}" if minutes else hour.key)


def _meridiem(tokens: list[Token], _before: str) -> list[Token]:
    return _done(tokens, f"{tokens[0].key.upper()}M")


def _year(tokens: list[Token], _before: str) -> list[Token]:
    return _done(tokens, _digits(tokens))


def _month_and_day(tokens: list[Token], before: str) -> list[Token]:
    month, *between, day = tokens
    is_a_verb = month.key in ("may", "march") and not (month.core.istitle() or before.endswith(("on ", "is ")))
    return tokens if is_a_verb else [month, *between, *_done([day], day.key)]


def _day(tokens: list[Token], _before: str) -> list[Token]:
    return _done(tokens, tokens[0].key)


def _digit_string(tokens: list[Token], before: str) -> list[Token]:
    """Digits that are read out. Models put commas and full stops between them, as they do in a list of numbers."""
    if tokens[0].key == "oh" and tokens[0].tail:
        return [tokens[0], *_digit_string(tokens[1:], before)] if tokens[1:] else tokens
    if len(tokens) > 1 and tokens[-1].key == "oh" and tokens[-2].tail:
        return [*_digit_string(tokens[:-1], before), tokens[-1]]
    if _is_one_number(tokens):
        digits = _digits(tokens)
        is_phone = regex.fullmatch(r"(1)?([2-9]\d\d)(\d{3})(\d{4})", digits)
        if is_phone and not regex.search(r"account|order|policy|member|reference", before[-40:]):
            return _done(tokens, "-".join(filter(None, is_phone.groups())))
        return [merged(tokens, digits, digits)]
    cuts = [index for index, token in enumerate(tokens[:-1], 1) if token.tail]
    if not cuts:
        return tokens
    parts = (tokens[start:end] for start, end in itertools.pairwise([0, *cuts, len(tokens)]))
    return [token for part in parts for token in _digit_string(part, before)]


def _is_one_number(tokens: list[Token]) -> bool:
    lengths = [len(_digits([token])) for token in tokens if token.key not in ("double", "triple", "dash")]
    total = len(_digits(tokens))
    if len(tokens) < 2 or total < 3 or not any(token.is_number for token in tokens):
        return False
    if 2 * lengths.count(1) > len(lengths):
        return True
    if max(lengths) > 2:
        return total in WHOLE_LENGTHS and not all(token.key.endswith("0") for token in tokens)
    is_list = any(token.tail for token in tokens[:-1]) and total < min(WHOLE_LENGTHS)
    return not is_list and (len(lengths) > 2 or lengths == [1, 2])


def _money(tokens: list[Token], _before: str) -> list[Token]:
    amount, *rest = tokens
    unit = next(token for token in rest if token.key.removesuffix("s") in SYMBOLS)
    text = f"{int(amount.key):,}" if amount.key.isdecimal() and len(amount.key) < 16 else amount.key
    if rest[0] is not unit:
        text += f" {rest[0].key}"
    text += "".join(f".{cents.key:0>2}" for cents in rest if cents.is_number)
    return _done(tokens, SYMBOLS[unit.key.removesuffix("s")] + text)


def _percentage(tokens: list[Token], _before: str) -> list[Token]:
    return _done(tokens, f"{tokens[0].key}%")


def _plain_number(tokens: list[Token], index: int, small_numbers: bool) -> Token:
    token = tokens[index]
    if not token.is_spelled or token.written is not None:
        return token
    if not token.key.isdecimal():  # an ordinal
        return replace(token, written=token.key) if len(token.key) > len("9th") else token
    before = tokens[index - 1].key if index else ""
    after = tokens[index + 1].key if index + 1 < len(tokens) else ""
    is_a_figure = before in ("number", "press", "option") or after.endswith("illion") or len(tokens) == 1
    if len(token.key) > 1 or is_a_figure or (small_numbers and token.key != "1"):
        return replace(token, written=_grouped(token))
    return token


def _rule(pattern: str, writer: Writer) -> tuple[regex.Pattern[str], Writer]:
    """It matches whole tokens."""
    return regex.compile(rf"(?<![^ ])(?:{pattern})(?=[,.]?(?: |$))", regex.ASCII), writer


_RULES = [
    _rule(rf"(?:[a-z] )*{_NAME}(?: (?:dot|underscore|dash|hyphen) {_NAME}| \d+)* at {_DOMAIN}", _address),
    _rule(rf"(?!(?:the|a|at)\b){_DOMAIN}", _address),
    _rule(r"\d+ point \d+(?: (?:\d|oh|o))*|\d+ point (?:oh|o)(?: (?:\d|oh|o))+", _decimal),
    _rule(r"point \d(?: \d)*(?= percent)", _decimal),
    _rule(rf"{_HOUR}(?: {_MINUTES})?(?= (?:to {_HOUR}(?: {_MINUTES})? )?{_MERIDIEM}| o'clock)", _time),
    _rule(r"(?<!\d )\d\d? \d\d(?= (?:a|per) (?:month|week|year)\b)", _price),
    _rule(rf"(?<=\b(?:at|by|until|till) ){_HOUR} [1-5][05]{_NO_TIME}", _time),
    _rule(rf"(?<!(?:\d|\boh|number|room|code|extension)(?: is)?[,.]? ){_HOUR} (?:15|30|45){_NO_TIME}", _time),
    _rule(r"(?<=# )[ap]\.? m", _meridiem),
    _rule(rf"(?<=\b{_MONTH}(?: the)?(?: {_DAY})?,? ){_YEAR}(?! \d)", _year),
    _rule(rf"{_MONTH}(?: the)? {_DAY}(?! (?:\d\d?\b|oh\b|dollar|euro|percent))", _month_and_day),
    _rule(rf"{_DAY}(?= of {_MONTH}\b)", _day),
    _rule(rf"(?<!(?:\d|\boh)[,.]? ){_YEAR}(?![,.]? (?:\d|oh\b|dollar|euro))", _year),
    _rule(rf"{_DIGITS}(?:(?!{_ANOTHER_NUMBER})[,.]? (?:dash )?{_DIGITS})+", _digit_string),
    _rule(rf"{_AMOUNT}(?: \w+illion)? (?:dollar|euro)s?(?:,? (?:and )?\d\d? cents?| \d\d(?=[,.]|$))?", _money),
    _rule(rf"{_AMOUNT} (?:percent|per cent)", _percentage),
]
