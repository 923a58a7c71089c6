"""The directory's count of what each tenant has spent, for its rates of tokens and of audio."""

import time
from typing import NamedTuple

from parley.app.directory import Rate


class _Level(NamedTuple):
    amount: float
    at: float


class RateTable:
    """Leaky buckets that hold a minute's worth. Work is spent as it is done, so a bucket can be more than full."""

    def __init__(self) -> None:
        self._levels: dict[tuple[str, str], _Level] = {}  # a changed limit keeps its level

    def spend(self, rate: Rate, amount: float) -> None:
        self._levels[rate.tenant, rate.name] = _Level(self._level(rate) + amount, time.monotonic())

    def seconds_to_wait(self, rate: Rate) -> float:
        return max(0.0, self._level(rate) - rate.per_minute) / rate.per_minute * 60

    def _level(self, rate: Rate) -> float:
        amount, at = self._levels.get((rate.tenant, rate.name), _Level(0, 0))
        return max(0.0, amount - (time.monotonic() - at) / 60 * rate.per_minute)
