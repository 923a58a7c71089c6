"""How many tokens a step may take, so that a long prompt holds running replies up only briefly."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STEP_SECONDS = 0.12
FIRST_STEP_TOKENS = 64
MIN_TOKENS = 16  # beyond the running sequences' own: with fewer, a step mostly reads the weights


class StepSizer:
    """Learns from each full step. Results do not depend on how a prompt is cut, so time may decide that."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._allowed = FIRST_STEP_TOKENS
        # Of the step under way.
        self._tokens = 0
        self._seconds = 0.0

    def next_step(self, running: int) -> int:
        """The token budget of the next step, beside `running` sequences."""
        if self._tokens >= MIN_TOKENS and self._seconds:
            fitting = int(self._tokens * STEP_SECONDS / self._seconds)
            # A short step has more overhead for each token, so it can only show that more would fit.
            if fitting > self._allowed or self._seconds > STEP_SECONDS:
                self._allowed = min(fitting, max(self._allowed, 2 * self._tokens))
        self._tokens = 0
        self._seconds = 0.0
        return max(self._allowed, running + MIN_TOKENS)

    def scheduled(self, tokens: int) -> None:
        self._tokens = tokens

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count a slice of the step. Other engines' work between the slices does not count."""
        began = self._clock()
        try:
            yield
        finally:
            self._seconds += self._clock() - began
