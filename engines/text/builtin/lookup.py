"""Guessing that a reply goes on as its last tokens did the last time that they came."""

from collections.abc import Iterator

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
EVEN_ODDS_LENGTH = 3  # a match this long is taken to go on half of the time


class Lookup:
    """For one sequence, whose tokens only ever grow."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings have a fast search

    def guesses(self, tokens: list[int]) -> Iterator[tuple[int, float]]:
        """The tokens after the latest of the longest matches, without end, each with a confidence from 0 to 1."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        matched, source = self._find_match()
        if not matched:
            return
        period = len(tokens) - source  # a match that runs into the end is a loop
        position = 0
        while True:
            length = matched + position
            yield tokens[source + position % period], length / (length + EVEN_ODDS_LENGTH)
            position += 1

    def _find_match(self) -> tuple[int, int]:
        """How many of the last tokens came before, and where they ended then."""
        matched = 0
        end = len(self._text) - 1
        for length in MATCH_LENGTHS:
            start = self._text.rfind(self._text[-length:], 0, end)  # a longer match ends no later than a shorter one
            if start < 0:
                break
            matched = length
            end = start + length
        return matched, end
