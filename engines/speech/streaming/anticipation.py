"""What a conversation is told of a segment before it has ended, so that its answer can be begun."""

from parley.engines.speech.streaming.clips import Clip
from parley.engines.speech.streaming.detector import FRAME
from parley.engines.speech.streaming.segmenter import Segmenter
from parley.engines.speech.types import Tentative, text_of

# Of quiet. The early final can begin only after the whole margin, which is four times that.
FIRST_GUESS_AFTER = 2 * FRAME


class Anticipation:
    """Of one stream. In each pause it has a first guess recognised, and then reports the early final too."""

    def __init__(self) -> None:
        self.guess: Clip | None = None
        self._pause: int | None = None  # where the pause of the last guess began
        self._told = ""

    def wants_guess(self, segmenter: Segmenter) -> bool:
        quiet_since = segmenter.quiet_since
        if quiet_since in (None, self._pause) or segmenter.expected_span:
            return False
        return segmenter.position - (quiet_since or 0) >= FIRST_GUESS_AFTER and segmenter.is_speech

    def begin(self, guess: Clip, segmenter: Segmenter) -> None:
        self.guess = guess
        self._pause = segmenter.quiet_since

    def news(self, early: Clip | None, segmenter: Segmenter) -> Tentative | None:
        if self.guess and segmenter.quiet_since != self._pause:
            self.guess.abandoned = True
            self.guess = None
        heard = [clip.hypothesis for clip in (early, self.guess) if clip and clip.hypothesis]
        text = text_of(heard[0].words) if heard else ""
        is_news = text != self._told and segmenter.start is not None  # a segment that has ended gets its final
        self._told = text
        return Tentative(text) if is_news else None
