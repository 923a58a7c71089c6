"""The ingress's end: takes a lease for each attempt at a job, keeps one link to each worker, and watches its pulse."""

import asyncio
import contextvars
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

from websockets.asyncio.client import connect

from app.backend import Event, Lost, Terms, Work
from deployments.link.wire import (
    BEAT_SECONDS,
    SOCKET_OPTIONS,
    Ask,
    Beat,
    Cancel,
    Evicted,
    Grant,
    Refusal,
    TrialOver,
    Wire,
)
from engines.interface import is_ending
from engines.speech.types import SpeechInput, SpeechRequest
from engines.types import Code, Failure, ParleyError, Task, WorkerStatus

logger = logging.getLogger("parley")

SILENT_BEATS = 10  # counted, not timed, so that a stall of our own is not held against the worker
SHORTEST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.05, 2.0


class Cluster(Protocol):
    """The way to the workers that is not the link: Serve's handles."""

    def lease(self, ask: Ask) -> AsyncGenerator[Grant | Refusal]: ...

    async def status(self) -> list[WorkerStatus]: ...

    async def kill(self, grant: Grant) -> None: ...


class _Attempt:
    def __init__(self, job: str, link: "_Link", alone: bool) -> None:
        self._job, self._link, self._alone = job, link, alone
        self._deliver: Callable[[Event | Lost], None] | None = None
        link.attempts[job] = self

    def begin(self, request: Work, deliver: Callable[[Event | Lost], None]) -> None:
        self._deliver = deliver
        if self._job not in self._link.attempts:
            deliver(Lost.EVICTED)
            return
        try:
            self._link.wire.post(self._job, request)
        except OverflowError:
            self.close()
            deliver(Failure(Code.INVALID_REQUEST, "The request holds an integer of more than 64 bits."))

    def send(self, message: SpeechInput) -> None:
        if self._job in self._link.attempts:
            self._link.wire.post(self._job, message)

    def close(self) -> None:
        if self._link.attempts.pop(self._job, None):
            self._link.wire.post(self._job, Cancel())

    def hear(self, message: Event | Evicted | TrialOver) -> None:
        if isinstance(message, TrialOver):
            self._alone = False
            return
        if isinstance(message, Evicted) or is_ending(message):
            del self._link.attempts[self._job]
        if self._deliver:
            self._deliver(Lost.EVICTED if isinstance(message, Evicted) else message)

    def lose(self) -> None:
        if self._job in self._link.attempts:
            self.close()
            if self._deliver:
                self._deliver(Lost.DIED_ALONE if self._alone else Lost.DIED)


class _Link:
    def __init__(self, wire: Wire) -> None:
        self.wire, self.open = wire, True
        self.attempts: dict[str, _Attempt] = {}
        self._missed = 0

    def hear(self, job: str, message: Event | Evicted | TrialOver | Beat) -> None:
        if isinstance(message, Beat):
            self._missed = 0
        elif attempt := self.attempts.get(job):
            attempt.hear(message)

    async def falls_silent(self) -> bool:
        """Runs the link. False if it closes instead."""
        running = asyncio.create_task(self.wire.run(self.hear))
        try:
            while self._missed < SILENT_BEATS:
                if (await asyncio.wait([running], timeout=BEAT_SECONDS))[0]:
                    running.result()
                    return False
                self._missed += 1
            return True
        finally:
            running.cancel()


class LinkedWorkers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._links: dict[Grant, asyncio.Future[_Link | None]] = {}  # None if it could not be opened
        self._given_up: deque[str] = deque(maxlen=64)
        self._tasks: set[asyncio.Task[None]] = set()

    async def place(self, label: str, request: Work, terms: Terms) -> _Attempt:
        task: Task = "transcribe" if isinstance(request, SpeechRequest) else "generate"
        wish = Ask(label, request.model, task, terms, request.language if isinstance(request, SpeechRequest) else None)
        refusals: dict[str, Failure] = {}
        pause = SHORTEST_RETRY_SECONDS
        while True:
            job = f"{label}#{secrets.token_hex(6)}"
            answer = await self._ask(replace(wish, job=job, refused_by=(*refusals,), given_up=(*self._given_up,)))
            if isinstance(answer, _Attempt):
                return answer
            if answer and answer.failure.code == Code.UNSUPPORTED:
                raise ParleyError(answer.failure.code, answer.failure.message)
            if answer and answer.worker not in refusals:
                refusals[answer.worker] = answer.failure
                continue
            # The lease broke, or it came round to a worker again because all have refused.
            if answer and (full := [each for each in refusals.values() if each.code == Code.OVERLOADED]):
                raise ParleyError(full[0].code, full[0].message)
            await asyncio.sleep(pause)
            refusals, pause = {}, min(1.5 * pause, LONGEST_RETRY_SECONDS)

    async def status(self) -> list[WorkerStatus]:
        return await self._cluster.status()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _ask(self, ask: Ask) -> _Attempt | Refusal | None:
        answer: asyncio.Future[_Attempt | Refusal | None] = asyncio.get_running_loop().create_future()
        holding = self._spawn(self._hold_lease(ask, answer))
        try:
            return await answer
        except asyncio.CancelledError:
            if answer.cancelled():
                holding.cancel()
            elif isinstance(attempt := answer.result(), _Attempt):
                attempt.close()
            raise

    async def _hold_lease(self, ask: Ask, answer: asyncio.Future[_Attempt | Refusal | None]) -> None:
        attempt = None
        try:
            async with aclosing(self._cluster.lease(ask)) as lease:
                if isinstance(reply := await anext(lease), Grant):
                    link = await self._link_to(reply)
                    if answer.cancelled():
                        return
                    attempt = _Attempt(ask.job, link, ask.terms is Terms.ALONE)
                answer.set_result(attempt or (reply if isinstance(reply, Refusal) else None))
                await anext(lease, None)  # it ends with the job, and raises if the worker dies
        except Exception as error:
            logger.debug("The lease of %r broke: %r", ask.job, error)
            if attempt:
                attempt.lose()
            elif not answer.done():
                answer.set_result(None)

    async def _link_to(self, grant: Grant) -> _Link:
        if grant.worker in self._given_up:
            raise ConnectionError(f"{grant.worker} was given up")
        if grant not in self._links:
            self._links[grant] = asyncio.get_running_loop().create_future()
            self._spawn(self._keep_link(grant))
        link = await asyncio.shield(self._links[grant])
        if link is None or not link.open:
            raise ConnectionError(f"no link to {grant.address}")
        return link

    async def _keep_link(self, grant: Grant) -> None:
        opened, link = self._links[grant], None
        try:
            headers = {"Authorization": grant.authorization}
            socket = await connect(grant.address, additional_headers=headers, proxy=None, **SOCKET_OPTIONS)
            try:
                opened.set_result(link := _Link(Wire(socket)))
                if await link.falls_silent():
                    logger.error("Worker %s has no pulse, and is given up", grant.worker)
                    self._given_up.append(grant.worker)
                    self._spawn(self._cluster.kill(grant))
            finally:
                socket.transport.abort()
        except Exception as error:
            logger.warning("The link to worker %s failed: %r", grant.worker, error)
        finally:
            del self._links[grant]
            if link is None:
                opened.set_result(None)
            else:
                link.open = False
                for attempt in list(link.attempts.values()):
                    attempt.lose()
