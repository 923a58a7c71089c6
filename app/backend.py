"""All that the front knows about the rest of the deployment."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from engines.speech.types import SpeechEvent, SpeechInput, SpeechRequest
from engines.text.types import Output, TextRequest
from engines.types import Failure, WorkerStatus

Key = tuple[str, str]  # a model and a correlation ID
Q = TypeVar("Q")
A = TypeVar("A")

ANSWER_SECONDS = 5


class Call(Protocol):
    """One admitted request or sequence."""

    async def receive(self) -> Output | SpeechEvent | Failure:
        """The next event. Exactly one of them is an ending, and it is the last."""

    def send(self, message: SpeechInput) -> None: ...

    def close(self) -> None:
        """Cancel the work, unless it has ended. Every call must be closed."""


class Backend(Protocol):
    async def open(self, request: TextRequest | SpeechRequest) -> Call:
        """Raises ParleyError if no worker admits it."""

    async def status(self) -> list[WorkerStatus]:
        """Of every worker that answers and is healthy."""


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


class Directory(Protocol):
    """What the ingresses share. It keeps a correlation ID to one of them at a time."""

    async def claim(self, key: Key) -> bool: ...

    def release(self, key: Key, cause: Failure | None = None) -> None: ...

    async def holder(self, key: Key) -> Peer | Failure | None:
        """Or, if nobody holds it, why its last sequence failed."""

    async def ingresses(self) -> Sequence[Peer]: ...

    def answer(self, topic: Topic[Q, A], handler: Callable[[Q], Awaitable[A]]) -> None: ...

    async def enter_words(self, model: str, wishes: dict[str, int], most: int) -> dict[int, str]:
        """Which words have the wished ids now. A free one is given out while the model has fewer than `most`."""

    async def words(self, model: str) -> dict[int, str]: ...


async def ask_all(directory: Directory, topic: Topic[Q, A], question: Q) -> list[A]:
    """The answers of those ingresses that give one."""
    asked = (asyncio.wait_for(peer.ask(topic, question), ANSWER_SECONDS) for peer in await directory.ingresses())
    answers = await asyncio.gather(*asked, return_exceptions=True)
    return [answer for answer in answers if not isinstance(answer, BaseException)]
