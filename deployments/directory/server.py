"""The directory itself: it knows which ingresses are alive, and leads their calls to its four tables."""

import time
from dataclasses import dataclass

from parley.app.directory import Key, Rate, Slot
from parley.deployments.directory.ids import IdTable, Ownership
from parley.deployments.directory.rates import RateTable
from parley.deployments.directory.slots import SlotTable
from parley.deployments.directory.words import Words, WordStore
from parley.deployments.link.wire import Grant
from parley.engines.types import Failure

GATHERING_SECONDS = 2.0  # a new directory waits this long for every ingress to report
SILENT_SECONDS = 10.0  # after which an ingress is taken for dead, and its IDs and slots are free


@dataclass(frozen=True, slots=True)
class Holdings:
    """All that one ingress has from the directory."""

    ids: list[Key]
    slots: list[Slot]
    words: dict[str, Words]  # by table


class Directory:
    """One for the deployment. Every public method is a call that an ingress makes, and takes that ingress first.

    An ingress's calls arrive in the order that it made them. A method whose result may be None gives that while the
    directory cannot tell yet: it is still gathering reports, or has none from the caller.
    """

    def __init__(self) -> None:
        self._opens_at = time.monotonic() + GATHERING_SECONDS
        self._heartbeats: dict[Grant, float] = {}  # the last of each ingress that has reported
        self._ids = IdTable()
        self._slots = SlotTable()
        self._rates = RateTable()
        self._words = WordStore()

    def heartbeat(self, ingress: Grant) -> list[Grant]:
        """Returns all the ingresses. One that is not among them must `report`."""
        now = time.monotonic()
        latest = max(self._heartbeats.values(), default=now)
        if now - latest > SILENT_SECONDS / 2:  # all were silent, so it was this process that stalled
            self._heartbeats = dict.fromkeys(self._heartbeats, now)
        if ingress in self._heartbeats:
            self._heartbeats[ingress] = now
        silent = [each for each, last in self._heartbeats.items() if now - last > SILENT_SECONDS]
        for each in silent:
            del self._heartbeats[each]
            self._ids.suspend(each)
            self._slots.forget(each)
        return list(self._heartbeats)

    def report(self, ingress: Grant, holdings: Holdings) -> None:
        self._heartbeats[ingress] = time.monotonic()
        self._ids.restore(ingress, holdings.ids)
        self._slots.restore(ingress, holdings.slots)
        self._words.restore(holdings.words)

    def leave(self, ingress: Grant) -> None:
        self._heartbeats.pop(ingress, None)
        self._ids.forget(ingress)
        self._slots.forget(ingress)

    def claim_id(self, ingress: Grant, key: Key, by_force: bool) -> bool | None:
        return self._ids.claim(ingress, key, by_force) if self._can_tell(ingress) else None

    def release_id(self, ingress: Grant, key: Key, cause: Failure | None) -> None:
        self._ids.release(ingress, key, cause)

    def ownership(self, ingress: Grant, key: Key) -> Ownership | None:
        return self._ids.ownership(key) if self._can_tell(ingress) else None

    def displaced_ids(self, ingress: Grant) -> set[Key]:
        return self._ids.displaced(ingress)

    def claim_slot(self, ingress: Grant, slot: Slot, limit: int) -> bool | None:
        return self._slots.claim(ingress, slot, limit) if self._can_tell(ingress) else None

    def release_slot(self, ingress: Grant, slot: Slot) -> None:
        self._slots.release(ingress, slot)

    def spend(self, ingress: Grant, amounts: dict[Rate, float]) -> None:
        for rate, amount in amounts.items():
            self._rates.spend(rate, amount)

    def seconds_to_wait(self, ingress: Grant, rate: Rate) -> float:
        return self._rates.seconds_to_wait(rate)

    def enter_words(self, ingress: Grant, table: str, wishes: dict[str, int], max_words: int) -> Words | None:
        return self._words.enter(table, wishes, max_words) if self._can_tell(ingress) else None

    def read_words(self, ingress: Grant, table: str) -> Words | None:
        return self._words.read(table) if self._can_tell(ingress) else None

    def _can_tell(self, ingress: Grant) -> bool:
        return ingress in self._heartbeats and time.monotonic() >= self._opens_at
