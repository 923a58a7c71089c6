"""One open link as the ingress sees it, and the attempts that run over it."""

import asyncio
import secrets
from collections.abc import Callable

from parley.app.backend import Deliver, Event, Input, Leaving, Lost, Work
from parley.app.tasks import TASKS
from parley.app.tasks.task import Task
from parley.deployments.link.wire import (
    HEARTBEAT_SECONDS,
    NOT_NOW,
    Admitted,
    Ask,
    Broken,
    Cancel,
    Evicted,
    Heartbeat,
    QuarantineOver,
    Report,
    Wire,
)
from parley.engines.types import Code, Failure, report

MAX_MISSED_HEARTBEATS = 10  # counted, not timed, so that a stall of our own is not held against the worker


class LinkAttempt:
    """A job's place on the worker at the other end, from the ask on. It is over once the link no longer lists it."""

    def __init__(self, job: str, task: Task, link: "Link") -> None:
        self.worker = link.worker
        self.weights = ""
        self.group_size: int | None = None
        self.refusal: asyncio.Future[Failure | None] = asyncio.get_running_loop().create_future()  # None if admitted
        self._job = job
        self._task = task
        self._link = link
        self._deliver: Deliver | None = None
        self._leaving = False  # its worker began to drain before `begin`
        link.attempts[job] = self

    def begin(self, request: Work | None, deliver: Deliver) -> None:
        self._deliver = deliver
        if self._job not in self._link.attempts:
            deliver(Lost.EVICTED)
            return
        if request is not None:
            self.send(request)
        if self._leaving and self._job in self._link.attempts:
            deliver(Leaving())

    def send(self, message: Input) -> None:
        if self._job not in self._link.attempts:
            return
        try:
            self._link.wire.post(self._job, message)
        except OverflowError:
            self.fail(Failure(Code.INVALID_REQUEST, "The request holds an integer of more than 64 bits."))

    def close(self) -> None:
        if self._link.attempts.pop(self._job, None):
            self._link.wire.post(self._job, Cancel())

    def receive(self, message: Report) -> None:
        if isinstance(message, Admitted):
            self._admit(message)
        elif isinstance(message, QuarantineOver):
            self.group_size = None
        elif isinstance(message, Broken):
            self.lose()
        elif isinstance(message, Evicted):
            del self._link.attempts[self._job]
            self._tell(Lost.EVICTED)
        else:
            if not isinstance(message, Leaving) and self._task.is_ending(message):
                del self._link.attempts[self._job]
            self._tell(message)

    def lose(self) -> None:
        """The worker has died, or is as good as dead."""
        if self._job in self._link.attempts:
            self.close()
            self._tell(Lost.DIED)

    def fail(self, failure: Failure) -> None:
        self.close()
        self._tell(failure)

    def _admit(self, admitted: Admitted) -> None:
        self.weights = admitted.weights
        self.group_size = admitted.group_size
        self._link.jobs_of_others = admitted.jobs_of_others
        if not self.refusal.cancelled():
            self.refusal.set_result(None)

    def _tell(self, event: Event | Lost | Leaving) -> None:
        if self._deliver:
            self._deliver(event)
        elif not self.refusal.done():
            self.refusal.set_result(event if isinstance(event, Failure) else NOT_NOW)
        elif isinstance(event, Leaving):
            self._leaving = True


class Link:
    def __init__(self, worker: str, wire: Wire, opened: Callable[["Link"], None]) -> None:
        """`opened` is called at the first heartbeat, from which on its load is known."""
        self.worker = worker
        self.wire = wire
        self.attempts: dict[str, LinkAttempt] = {}
        self.jobs_of_others = 0
        self._opened = opened
        self._heard = False
        self._lost = False
        self._missed_heartbeats = 0

    @property
    def load(self) -> int:
        """The worker's jobs: ours as they are now, asks included, and other ingresses' as last heard."""
        return len(self.attempts) + self.jobs_of_others

    async def ask(self, label: str, ask: Ask) -> LinkAttempt | Failure:
        if self._lost:
            return NOT_NOW
        job = f"{label}#{secrets.token_hex(6)}"
        self.wire.post(job, ask)
        attempt = LinkAttempt(job, TASKS[ask.task], self)
        try:
            return await attempt.refusal or attempt
        except asyncio.CancelledError:
            attempt.close()
            raise

    async def falls_silent(self) -> bool:
        """Runs the link until the worker's heartbeat stops. False if it closes instead."""
        running = asyncio.create_task(self.wire.run(self._receive, self._fail))
        try:
            while self._missed_heartbeats < MAX_MISSED_HEARTBEATS:
                await asyncio.wait([running], timeout=HEARTBEAT_SECONDS)
                if running.done():
                    running.result()
                    return False
                self._missed_heartbeats += 1
            return True
        finally:
            running.cancel()

    def lose(self) -> None:
        self._lost = True
        for attempt in list(self.attempts.values()):
            attempt.lose()

    def _receive(self, job: str, message: Report) -> None:
        if isinstance(message, Heartbeat):
            self._hear(message)
        elif attempt := self.attempts.get(job):
            attempt.receive(message)

    def _hear(self, heartbeat: Heartbeat) -> None:
        self._missed_heartbeats = 0
        self.jobs_of_others = heartbeat.jobs_of_others
        if not self._heard and not self._lost:
            self._heard = True
            self._opened(self)

    def _fail(self, job: str, error: Exception) -> None:
        if attempt := self.attempts.get(job):
            attempt.fail(report(job, error))
