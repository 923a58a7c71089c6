"""Who owns each of a streaming model's slots."""

from collections.abc import Callable
from dataclasses import dataclass, field

from parley.engines.speech.decoding.paths import Emission


@dataclass(slots=True, eq=False)
class Hearing:
    """How far a segment has been heard. Without a slot, that is not at all."""

    slots: "Slots | None" = None
    slot: int = 0
    chunks: int = 0
    emissions: list[Emission] = field(default_factory=list)
    finals: int = 0  # that are being made of it, and meanwhile it keeps its slot
    closed: bool = False

    def close(self) -> None:
        self.closed = True
        self.forget()

    def forget(self) -> None:
        if self.slots:
            self.slots.release(self)
        self.chunks = 0
        self.emissions = []


class Slots:
    def __init__(self, count: int, wipe: Callable[[int], None]) -> None:
        self.count = count
        self._wipe = wipe
        self._free = list(reversed(range(count)))  # a stack, so that slots never needed take no memory on a CPU
        self._owners: dict[Hearing, None] = {}

    @property
    def in_use(self) -> int:
        return len(self._owners)

    def has_room_for_a_final(self) -> bool:
        return bool(self._free) or any(not owner.finals for owner in self._owners)

    def seat(self, hearing: Hearing) -> None:
        """If no slot is free, it takes that of the open segment that loses least, which is then heard afresh."""
        if hearing.slots:
            return
        if not self._free:
            open_segments = (owner for owner in self._owners if not owner.finals)
            min(open_segments, key=lambda owner: owner.chunks).forget()
        self._wipe(self._free[-1])
        hearing.slot = self._free.pop()
        hearing.slots = self
        self._owners[hearing] = None

    def release(self, hearing: Hearing) -> None:
        del self._owners[hearing]
        self._free.append(hearing.slot)
        hearing.slots = None
