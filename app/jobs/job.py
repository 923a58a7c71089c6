"""One request or sequence, from worker to worker, to its one ending."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from parley.app.backend import Attempt, Event, Input, Leaving, Lost, Terms, Work
from parley.app.jobs.accounts import Bill
from parley.app.metrics.ingress import Meter
from parley.app.tasks import task_of
from parley.app.tracing.record import current
from parley.engines.runtime.quarantine import Suspicion
from parley.engines.types import Code, Failure, ParleyError, report

logger = logging.getLogger("parley")

# Both count deaths of its worker outside quarantine, with no progress between them.
DEATHS_BEFORE_QUARANTINE = 2
MAX_DEATHS = 5
CULPRIT = Failure(Code.INTERNAL, "Workers kept dying on this work, even when it ran alone.")


class Job:
    def __init__(
        self,
        request: Work,
        place: Callable[["Job", Terms], Awaitable[Attempt]],
        meter: Meter,
        bill: Bill,
        ended: Callable[["Job"], None],
    ) -> None:
        """`place` finds it a worker, or raises ParleyError. `ended` is called once, however it ends."""
        self.request = request
        self.task = task_of(request)
        self.label = self.task.label(request)
        self.journal = self.task.journal_type(request)
        self.weights: str | None = None  # that it began on, and must end on
        self.bill = bill
        self.admitted = False
        record = current.get()
        self._record = record.follow(self.task.name, request.model, self.label) if record else None
        self._place = place
        self._meter = meter
        self._ended = ended
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._attempt: Attempt | None = None
        self._placing: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._failure: Failure | None = None
        self._deaths = 0
        self._suspicion = Suspicion()
        self._over = False

    @property
    def max_group_size(self) -> int:
        """Of the suspects that it may run with, if it goes into quarantine."""
        return self._suspicion.max_group_size

    async def admit(self) -> None:
        """Raises ParleyError if it is refused."""
        if not self._over:
            if seconds := self.task.deadline_seconds(self.request):
                late = Failure(Code.DEADLINE_EXCEEDED, f"The request did not end within its {seconds:g} s.")
                self._deadline = asyncio.get_running_loop().call_later(seconds, self.fail, late)
            await asyncio.wait([self._find_worker(Terms.MOVED if self.task.is_admitted(self.request) else Terms.NEW)])
        if not self.admitted:
            refusal = self._failure or Failure(Code.UNAVAILABLE, "The work was cancelled.")
            raise ParleyError(refusal.code, refusal.message, refusal.retry_seconds)

    async def receive(self) -> Event:
        """The next event. Exactly one of them is an ending, and it is the last."""
        return await self._events.get()

    def send(self, message: Input) -> None:
        if not self._over:
            self.journal.sent(message)
            if self._attempt:
                self._attempt.send(message)

    def answer(self, event: Event) -> None:
        """Give the receiver an event that needs no worker."""
        if not self._over:
            self._events.put_nowait(event)

    def fail(self, failure: Failure) -> None:
        if not self._over:
            self._failure = failure
            self._events.put_nowait(failure)
            self._end(failure.code)

    def close(self) -> None:
        """Cancel the work, unless it has ended."""
        if not self._over:
            self._end("cancelled")

    @property
    def _terms(self) -> Terms:
        return Terms.QUARANTINE if self._deaths >= DEATHS_BEFORE_QUARANTINE else Terms.MOVED

    def _end(self, kind: str) -> None:
        self._over = True
        if self._placing:
            self._placing.cancel()
        if self._deadline:
            self._deadline.cancel()
        if self._attempt:
            self._attempt.close()
        self._placing = None
        self._deadline = None
        self._attempt = None
        if self.admitted:
            self.bill.update(self.journal.used(ended=True))
        self._meter.ended(kind, self.admitted)
        if self._record:
            self._record.ended(kind, self.bill.of_latest_job if self.admitted else {})
        self._ended(self)

    def _find_worker(self, terms: Terms) -> asyncio.Task[None]:
        if self._placing:
            self._placing.cancel()
        self._placing = asyncio.create_task(self._begin(terms))
        return self._placing

    async def _begin(self, terms: Terms) -> None:
        try:
            attempt = await self._next_attempt(terms)
            if attempt:
                self._carry_on(attempt)
        except Exception as error:
            self.fail(report(self.label, error))

    async def _next_attempt(self, terms: Terms) -> Attempt | None:
        """None if there is no other place, and it still has one on a draining worker."""
        try:
            return await self._place(self, terms)
        except ParleyError as error:
            if not self._attempt:
                raise
            logger.info("%r stays on its draining worker: %s", self.label, error)
            return None

    def _carry_on(self, attempt: Attempt) -> None:
        if self._attempt:
            self._attempt.close()
            self._count_move(Lost.EVICTED)
        if self._record:
            self._record.placed(attempt.worker)
        self._attempt = attempt
        if not self.admitted:
            self.bill.add_job()
        self.admitted = True
        self.weights = attempt.weights
        request, inputs, owed = self.journal.restart()
        for event in owed:
            self._events.put_nowait(event)
        attempt.begin(request, self._deliver)
        for message in inputs:
            attempt.send(message)

    def _deliver(self, event: Event | Lost | Leaving) -> None:
        try:
            if isinstance(event, Lost):
                self._move(event)
            elif isinstance(event, Leaving):
                self._find_worker(self._terms)
            else:
                self._take_event(event)
        except Exception as error:  # the caller is a link, which other jobs share
            self.fail(report(self.label, error))

    def _take_event(self, event: Event) -> None:
        if self.task.is_progress(event):
            self._note_progress()
        self._meter.observe(event)
        for_client = self.journal.heard(event)
        self.bill.update(self.journal.used(ended=False))
        if for_client is not None:
            self._events.put_nowait(for_client)
        if isinstance(event, Failure):
            self._end(event.code)
        elif self.task.is_result(event):
            self._end("done")

    def _note_progress(self) -> None:
        if self._deaths:
            self._deaths = 0
            self._suspicion = Suspicion()
        if self._record:
            self._record.gave_result()

    def _move(self, cause: Lost) -> None:
        group_size = self._attempt.group_size if self._attempt else None
        self._attempt = None
        if cause is Lost.DIED:
            self._count_death(group_size)
        if self._suspicion.is_culprit or self._deaths >= MAX_DEATHS:
            logger.error("%r is ended: %s", self.label, CULPRIT.message)
            self.fail(CULPRIT)
            return
        terms = self._terms
        destination = ", into quarantine" if terms is Terms.QUARANTINE else ""
        logger.info("%r moves on (%s)%s", self.label, cause.name.lower(), destination)
        self._count_move(cause)
        self._find_worker(terms)

    def _count_move(self, cause: Lost) -> None:
        self._meter.moved(cause)
        if self._record:
            self._record.moved(cause.name.lower())

    def _count_death(self, group_size: int | None) -> None:
        """A death in quarantine only halves the job's group, so an innocent member is never ended for it."""
        if group_size:
            self._suspicion.record_death(group_size)
        elif self.journal.outstanding:
            self._deaths += 1
