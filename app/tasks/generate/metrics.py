"""The latencies of text requests, and how well their tokens are guessed."""

import time

from prometheus_client import Histogram

from parley.app.backend import Event
from parley.app.tasks.metrics import Observer, Registry, TaskMetrics
from parley.engines.text.types import Delta, Output, Usage


class TextMetrics(TaskMetrics):
    def __init__(self, registry: Registry) -> None:
        self.first_token = registry.seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.between_tokens = registry.seconds("time_between_tokens", "From one token of a reply to its next, as made.")
        self.queue = registry.seconds("queue", "From a request's arrival at its engine to its first step.")
        self.guessed_tokens = registry.counter("guessed_tokens", "Tokens that the built-in engine's speculation tried.")
        self.accepted_guesses = registry.counter("accepted_guesses", "Guessed tokens that were right.")

    def observer(self, model: str) -> Observer:
        return _RequestObserver(self, model).observe


class _RequestObserver:
    def __init__(self, metrics: TextMetrics, model: str) -> None:
        self._metrics = metrics
        self._model = model
        self._arrival = time.monotonic()
        self._between_tokens: Histogram | None = None  # looked up once, since every token needs it
        self._made_ns: dict[int, int] = {}  # when each choice's last token was made

    def observe(self, event: Event) -> None:
        if not isinstance(event, Output) or event.prompt:
            return
        if not self._between_tokens:
            self._metrics.first_token.labels(self._model).observe(self._time_to_first_token(event))
            self._between_tokens = self._metrics.between_tokens.labels(self._model)
        for delta in event.deltas:
            if delta.tokens:
                self._time_tokens(self._between_tokens, delta, event.made_ns)
        if event.usage:
            self._count_usage(event.usage)

    def _time_to_first_token(self, first: Output) -> float:
        """A guided reply or a beam search may come whole, long after its first token."""
        generating = (first.usage.last_token_ns - first.usage.first_token_ns) / 1e9 if first.usage else 0
        return max(0, time.monotonic() - self._arrival - generating)

    def _time_tokens(self, histogram: Histogram, delta: Delta, made_ns: int) -> None:
        """By the worker's clock, since tokens travel here in bunches."""
        if before_ns := self._made_ns.get(delta.index):
            histogram.observe(max(0, made_ns - before_ns) / 1e9 / len(delta.tokens))
        self._made_ns[delta.index] = made_ns

    def _count_usage(self, usage: Usage) -> None:
        queued_ns = max(0, usage.first_scheduled_ns - usage.arrival_ns)
        self._metrics.queue.labels(self._model).observe(queued_ns / 1e9)
        self._metrics.guessed_tokens.labels(self._model).inc(usage.guessed_tokens)
        self._metrics.accepted_guesses.labels(self._model).inc(usage.accepted_guesses)
