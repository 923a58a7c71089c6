"""The stretches of a stream that go to the recogniser."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from parley.engines.speech.recogniser import Hints, Hypothesis
from parley.engines.speech.streaming.resampling import Excerpt
from parley.engines.speech.streaming.segmenter import Segment
from parley.engines.speech.types import RATE, Checkpoint, EndedBy, Span

if TYPE_CHECKING:
    from parley.engines.speech.streaming.stream import Stream


@dataclass(slots=True, eq=False)
class Clip:
    """A whole segment, or the last seconds of an open one."""

    stream: "Stream"
    segment: Segment
    audio: Excerpt  # the span, perhaps after some context
    heard_at: float  # when the audio arrived that completed it
    joined: bool = False  # it shares a window with the clip before it, so the two stay in one pass
    script: str | None = None  # that its words must be written in
    hints: Hints | None = None  # from when it goes to the recogniser
    hypothesis: Hypothesis | None = None  # from when it comes back
    abandoned: bool = False

    @property
    def span(self) -> Span:
        return self.segment.span

    @property
    def seconds(self) -> float:
        return (self.audio.end - self.audio.start) / RATE

    @property
    def wanted(self) -> bool:
        return not (self.abandoned or self.stream.dropped)

    @property
    def awaited(self) -> bool:
        return self.wanted and self.hypothesis is None

    def set_hypothesis(self, hypothesis: Hypothesis) -> None:
        """Keep the recogniser's result, with its times now counted from the stream's start."""
        offset = self.audio.start / RATE
        words = [word.timed(round(word.start + offset, 3), round(word.end + offset, 3)) for word in hypothesis.words]
        self.hypothesis = Hypothesis(words, hypothesis.language)

    def again_in(self, script: str) -> "Clip":
        return Clip(self.stream, self.segment, self.audio, self.heard_at, script=script)


@dataclass(slots=True)
class Closed:
    """A segment that has ended. A flush in silence ends one too, with no clip."""

    clip: Clip | None
    ended_by: EndedBy
    after: Checkpoint


def by_window(clips: list[Clip]) -> list[list[Clip]]:
    windows: list[list[Clip]] = []
    for clip in clips:
        if not (clip.joined and windows):
            windows.append([])
        windows[-1].append(clip)
    return windows
