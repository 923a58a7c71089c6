"""The counters of work done: for each API key, and for all of them together."""

from prometheus_client import Counter

from parley.app.tasks.metrics import Registry
from parley.app.tasks.usage import Unit

KEY_LABEL = "key"

_DESCRIPTIONS = {
    Unit.REQUESTS: "Text requests, sequences and syntheses that were admitted.",
    Unit.PROMPT_TOKENS: "Tokens of prompts that were read, cached ones included.",
    Unit.CACHED_TOKENS: "Prompt tokens that were hits in the prefix cache.",
    Unit.GENERATED_TOKENS: "Tokens generated.",
    Unit.HEARD_SECONDS: "Audio transcribed.",
    Unit.SPOKEN_SECONDS: "Audio synthesised.",
    Unit.SPOKEN_CHARACTERS: "Text synthesised.",
}
_WITHOUT_TOTALS = Unit.REQUESTS, Unit.HEARD_SECONDS  # `endings` and `audio_seconds` tell the operator those


class UsageMetrics:
    def __init__(self, registry: Registry) -> None:
        self._by_key = {unit: registry.counter(f"usage_{unit}", _DESCRIPTIONS[unit], KEY_LABEL) for unit in Unit}
        self._totals = {
            unit: registry.counter(unit, _DESCRIPTIONS[unit]) for unit in Unit if unit not in _WITHOUT_TOTALS
        }

    def series(self, unit: Unit, model: str, key: str) -> list[Counter]:
        """Those that count the unit. They are exported from now on, at 0."""
        total = [self._totals[unit].labels(model)] if unit in self._totals else []
        return [self._by_key[unit].labels(model, key), *total]
