"""What the ingresses share, and how they ask each other questions. `deployments/directory` implements it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from parley.engines.types import Failure

Q = TypeVar("Q")
A = TypeVar("A")

ANSWER_SECONDS = 5


class Key(NamedTuple):
    """A correlation ID with its scope. One ingress holds it at a time."""

    tenant: str
    model: str
    id: str


class Slot(NamedTuple):
    """One open job of a tenant whose API key has `max_concurrent`. Its `id` only has to be unique."""

    tenant: str
    id: str


class Rate(NamedTuple):
    """A limit on what a tenant spends, over all ingresses."""

    tenant: str
    name: str
    per_minute: float


@dataclass(frozen=True)
class Topic(Generic[Q, A]):
    """Something that ingresses ask each other, and the types of its question and its answer."""

    name: str
    question: Any
    answer: Any


class Peer(Protocol):
    """An ingress, perhaps this one."""

    async def ask(self, topic: Topic[Q, A], question: Q) -> A:
        """Raises the ParleyError that its handler raised, or one that says that it is gone."""


@dataclass(frozen=True, slots=True)
class Holder:
    """Who holds a correlation ID."""

    peer: Peer | None  # None if the ID is free
    last_failure: Failure | None  # if it is free because its last sequence failed


class CorrelationIds(Protocol):
    """Which ingress holds each correlation ID."""

    async def claim(self, key: Key, by_force: bool = False, displaced: Callable[[], None] | None = None) -> bool:
        """Whether this ingress holds the ID now. `displaced` is called if another one takes it by force later."""

    async def confirm_claims(self) -> None:
        """After a stall of this process, waits until `displaced` has been called for the IDs that it lost meanwhile."""

    def release(self, key: Key, cause: Failure | None = None) -> None:
        """Also for a claim that failed or was cancelled. `cause` becomes the ID's `last_failure`."""

    async def holder(self, key: Key) -> Holder: ...


class Slots(Protocol):
    """How many jobs each tenant has open, over all ingresses."""

    async def claim(self, slot: Slot, limit: int) -> bool:
        """False if the tenant has `limit` slots already."""

    def release(self, slot: Slot) -> None:
        """Also for a claim that failed or was cancelled."""


class Rates(Protocol):
    def spend(self, rate: Rate, amount: float) -> None:
        """It is cheap enough for every token. Other ingresses learn of it within a heartbeat."""

    async def seconds_to_wait(self, rate: Rate) -> float:
        """Until the tenant is within the rate again."""


class WordTables(Protocol):
    """The words behind the ids in Kaldi lattices, in tables that each have a name."""

    async def enter(self, table: str, wishes: dict[str, int], max_words: int) -> dict[int, str]:
        """Gives each word its wished id, if that is free and the table has fewer than `max_words`.

        Returns the words that have those ids afterwards.
        """

    async def read(self, table: str) -> dict[int, str]: ...


class Directory(Protocol):
    """One ingress's access to the shared state, and to the other ingresses."""

    @property
    def ids(self) -> CorrelationIds: ...

    @property
    def slots(self) -> Slots: ...

    @property
    def rates(self) -> Rates: ...

    @property
    def words(self) -> WordTables: ...

    async def ingresses(self) -> Sequence[Peer]:
        """All of them, this one included."""

    def answer(self, topic: Topic[Q, A], handler: Callable[[Q], Awaitable[A]]) -> None:
        """From now on, `handler` answers when this ingress is asked about `topic`."""


async def ask_all(directory: Directory, topic: Topic[Q, A], question: Q) -> list[A]:
    """The answers of those ingresses that give one."""
    asked = (asyncio.wait_for(peer.ask(topic, question), ANSWER_SECONDS) for peer in await directory.ingresses())
    answers = await asyncio.gather(*asked, return_exceptions=True)
    return [answer for answer in answers if not isinstance(answer, BaseException)]
