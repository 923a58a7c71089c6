"""How long listeners wait."""

from parley.app.backend import Event
from parley.app.tasks.metrics import Observer, Registry, TaskMetrics
from parley.engines.voice.types import Piece, Unreadable


class VoiceMetrics(TaskMetrics):
    def __init__(self, registry: Registry) -> None:
        self._first = registry.seconds(
            "time_to_first_audio", "From a first clause's arrival at its engine to its sound."
        )
        self._gaps = registry.counter("voice_gap_seconds", "Silence that listeners had while their text was waiting.")

    def declare(self, model: str) -> None:
        self._gaps.labels(model)

    def observer(self, model: str) -> Observer:
        has_begun = False

        def observe(event: Event) -> None:
            nonlocal has_begun
            if not isinstance(event, Piece):
                has_begun = has_begun and isinstance(event, Unreadable)
                return
            if not event.audio:
                return
            if has_begun:
                self._gaps.labels(model).inc(event.waited)
            else:
                self._first.labels(model).observe(event.waited)
            has_begun = True

        return observe
