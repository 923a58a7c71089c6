"""Which samples a chunk is made of. All count from its segment's start."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from parley.engines.speech.models.mel import FFT, HOP
from parley.engines.speech.types import MAX_CLIP, RATE, Span

HALVINGS = 3
FRAME = HOP << HALVINGS  # samples, for each frame of the encoder
FRAME_MS = 1000 * FRAME // RATE
# A frame is made of the 15 rows of features that end at its own time, and each row of the 512 samples around it.
ROWS_BEFORE = 14
AFTER = FFT // 2
BEFORE = ROWS_BEFORE * HOP + AFTER + 1  # one more for the pre-emphasis


@dataclass(frozen=True, slots=True)
class Chunking:
    frames: int  # in a chunk: one, and the model's look-ahead

    @property
    def samples(self) -> int:
        return self.frames * FRAME

    @property
    def max_frames(self) -> int:
        """Of the longest segment."""
        return (self.whole(MAX_CLIP) + 1) * self.frames

    def span(self, chunk: int) -> Span:
        first = chunk * self.samples
        return first - BEFORE, first + self.samples - FRAME + AFTER

    def whole(self, samples: int) -> int:
        """How many chunks these complete. One more holds the rest."""
        return (samples + FRAME - AFTER) // self.samples

    def window(self, chunk: int, clip: np.ndarray, skipped: int) -> np.ndarray:
        """The chunk's samples, from a clip that lacks its segment's first `skipped`. Silence lies around the clip."""
        start, end = (position - skipped for position in self.span(chunk))
        window = np.zeros(end - start, np.float32)
        present = clip[max(0, start) : end]
        window[max(0, -start) :][: len(present)] = present
        return window


def first_row(frame: Any, halvings: int) -> Any:
    """The number of the first row that a chunk from this frame on needs, after so many halvings. Below 0 is padding."""
    rows_in_a_frame = 1 << (HALVINGS - halvings)
    return (frame - 2) * rows_in_a_frame + 2
