"""All that the front knows about the workers."""

import asyncio
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from parley.engines.types import WorkerStatus

# Of the types that the job's task lists: see `parley.app.tasks`. An event may also be a `Failure`.
Input = Any
Event = Any


class Work(Protocol):
    """The request that starts a job, of any task."""

    @property
    def model(self) -> str: ...

    @property
    def tenant(self) -> str: ...


class Terms(Enum):
    """On which a job asks for a worker."""

    NEW = auto()
    MOVED = auto()  # it was admitted once, so no count keeps it out
    QUARANTINE = auto()  # it may be what kills workers, so it runs only beside other suspects


class Lost(Enum):
    """How an attempt ends when its job has not."""

    EVICTED = auto()
    DIED = auto()


@dataclass(frozen=True, slots=True)
class Leaving:
    """The worker is draining. The attempt goes on there for a while, unless its job finds another."""


Deliver = Callable[[Event | Lost | Leaving], None]


class Attempt(Protocol):
    """A job's place on one worker. It must be closed."""

    worker: str  # its name
    weights: str  # the identity of its model's weights there
    group_size: int | None  # while it is in quarantine: how many suspects its group began with

    def begin(self, request: Work | None, deliver: Deliver) -> None:
        """Without a request, the place is held until `send` brings one."""

    def send(self, message: Input) -> None: ...

    def close(self) -> None:
        """Cancel the work, unless it has ended."""


class Workers(Protocol):
    async def place(self, label: str, request: Work, terms: Terms, weights: str | None, max_group_size: int) -> Attempt:
        """Waits for as long as no worker can take it. Raises ParleyError if all are full, or none ever could.

        With `weights`, only a worker that has the same ones will do. `max_group_size` counts only in quarantine.
        """

    async def status(self, awaited: Collection[str] = ()) -> list[WorkerStatus]:
        """Of every worker that answers and is healthy.

        If all the workers of an `awaited` model have just gone, it waits a moment for their successors.
        """

    async def is_removed(self, model: str) -> bool:
        """By an update, which is about to replace this ingress too."""


async def answering(models: Set[str], workers: Workers) -> set[str]:
    """Those of the models that some worker can run now."""
    return {name for worker in await workers.status(models) for name in worker.models if name in models}


async def is_ready(models: Set[str], workers: Workers) -> bool:
    """Whether each of the models answers, but for those that an update has removed."""
    missing = models - await answering(models, workers)
    return all(await asyncio.gather(*map(workers.is_removed, missing)))
