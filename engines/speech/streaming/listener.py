"""A stream's side of a streaming recogniser: which chunks are due, and which segments still need their slots."""

from collections.abc import Container

from parley.engines.speech.chunked.geometry import Chunking
from parley.engines.speech.chunked.slots import Hearing
from parley.engines.speech.types import Span, Word


class Listener:
    """In place of `Partials`. A segment is known by its start."""

    def __init__(self, chunking: Chunking) -> None:
        self.shown = False  # the client has a partial that no final has replaced
        self._chunking = chunking
        self._hearings: dict[int, Hearing] = {}
        self._asked: dict[int, int] = {}  # how many whole chunks the recogniser has been given
        self._words: list[Word] = []

    def is_due(self, segment_start: int, end: int, interval: int) -> bool:
        return self._chunking.whole(end - segment_start) > self._asked.get(segment_start, 0)

    def next_window(self, segment_start: int, end: int) -> Span:
        """From the first chunk that has not been heard."""
        hearing = self._hearings.get(segment_start)
        start, _ = self._chunking.span(hearing.chunks if hearing else 0)
        return segment_start + max(0, start), end

    def join(self, segment_start: int, window: Span, words: list[Word]) -> list[Word]:
        """The words are those of the whole segment. Empty if they are no news."""
        if not words or words == self._words:
            return []
        self._words = words
        self.shown = True
        return words

    def hearing(self, segment_start: int, end: int) -> Hearing:
        """For a clip that ends here. A segment that was cut for length may have been heard too far, and begins anew."""
        whole = self._chunking.whole(end - segment_start)
        if whole < self._asked.get(segment_start, 0):
            self._hearings.pop(segment_start).close()
        self._asked[segment_start] = whole
        return self._hearings.setdefault(segment_start, Hearing())

    def keep_only(self, segment_starts: Container[int | None]) -> None:
        for start in [start for start in self._hearings if start not in segment_starts]:
            self._hearings.pop(start).close()
            del self._asked[start]
