"""What a task tells the rest of the server about itself."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from parley.app.backend import Event, Input, Work
from parley.app.tasks.metrics import TaskMetrics
from parley.app.tasks.settings import Model
from parley.app.tasks.usage import Amounts, Unit
from parley.engines.types import Code, Failure, ModelSpec


class Prefixes(NamedTuple):
    """What a worker may have cached for a job, as hashes."""

    chain: list[int]  # of ever longer starts of its prompt
    name: int | None  # that its client gave to a series of jobs


class Journal(Protocol):
    """What the ingress remembers of a job, so that another worker can carry on and the client cannot tell."""

    @property
    def outstanding(self) -> bool:
        """A worker that took it over would have something to compute."""

    def sent(self, message: Input) -> None:
        """Record an input on its way to the worker."""

    def heard(self, event: Event) -> Event | None:
        """Record a worker's event, and return what the client's side should see of it."""

    def used(self, ended: bool) -> Amounts:
        """The work that has been done for it, in its task's `units`. What a worker has done again counts once."""

    def restart(self) -> tuple[Work | None, Sequence[Input], Sequence[Event]]:
        """The request and the inputs for the next worker, and the events that the last one still owed.

        The request is None if it is not settled yet. It is then the job's first input.
        """


class Task(ABC):
    """One kind of work, such as generating text. A *job* is one piece of it: a request, or a sequence."""

    name: ClassVar[str]  # a model's `task` in the configuration

    settings_type: ClassVar[type[Model]]  # of an entry under `models`
    spec_type: ClassVar[type[ModelSpec]]  # what a worker needs of those settings. It names the engine's loader

    # What travels on the link: dataclasses of plain data. Any job may also end with a `Failure`.
    request_type: ClassVar[type]
    input_types: ClassVar[tuple[type, ...]] = ()  # that may follow the request
    event_types: ClassVar[tuple[type, ...]]

    journal_type: Callable[[Any], Journal]  # made from the request
    metrics_type: ClassVar[type[TaskMetrics]] = TaskMetrics
    units: ClassVar[tuple[Unit, ...]] = ()  # in which its work is counted for a key, besides requests

    # What its jobs are called: the key under `limits`, the count in `/v2/status`, and the gauge `parley_<jobs_name>`.
    jobs_name: ClassVar[str]
    jobs_help: ClassVar[str]  # that gauge's description
    default_limit: ClassVar[int]  # of jobs on one worker

    @abstractmethod
    def is_result(self, event: Event) -> bool:
        """Whether the event is the last one of a job that has succeeded."""

    @abstractmethod
    def is_progress(self, event: Event) -> bool:
        """Whether the job has got through something that will not be computed again, or all that it was given."""

    @abstractmethod
    def probe(self) -> tuple[Work, Sequence[Input]]:
        """A small job that any working model completes. A worker runs it after an internal error."""

    def label(self, request: Any) -> str:
        """What the log calls the job."""
        return secrets.token_hex(8)

    def deadline_seconds(self, request: Any) -> float | None:
        return None

    def language(self, request: Any) -> str | None:
        """If the request names one, a worker admits it only if its engine's `languages` have it."""
        return None

    def asks_as_live(self, request: Any) -> bool:
        """If so, a worker whose engine is lagging refuses it as new work."""
        return False

    def is_background(self, request: Any) -> bool:
        """If so, it gets no place in the last quarter of any limit."""
        return False

    def is_admitted(self, request: Any) -> bool:
        """If so, it is part of a conversation that has got in already, and no count keeps it out."""
        return False

    def heeds_rates(self, request: Any) -> bool:
        """If so, it is refused while its key is over a rate. A conversation that has got in keeps its ear and voice."""
        return not self.is_admitted(request)

    def prefixes(self, request: Any) -> Prefixes:
        """A job goes to a worker that has had these, unless that is much busier than the others."""
        return Prefixes([], None)

    def is_ending(self, event: Event) -> bool:
        return isinstance(event, Failure) or self.is_result(event)

    def at_limit(self, limit: int) -> Failure:
        return Failure(Code.OVERLOADED, f"The server is at its limit of {limit} {self.jobs_name} per worker.")

    def behind(self, model: str) -> Failure:
        return Failure(Code.OVERLOADED, f"{model} is not keeping pace with its live callers, and takes no more now.")
