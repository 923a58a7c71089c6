"""The ingress's end: takes a lease for each job, and keeps one link to each worker."""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, Protocol

from websockets.asyncio.client import connect

from deployments.link.wire import SOCKET_OPTIONS, Cancel, Grant, Wire
from engines.interface import Event, is_ending
from engines.speech.types import SpeechInput, SpeechRequest
from engines.text.types import TextRequest
from engines.types import Code, Failure, ParleyError, Task, WorkerStatus

logger = logging.getLogger("parley")

LEASE_SECONDS = 30
LOST = Failure(Code.UNAVAILABLE, "The worker was lost; try again.")


class Workers(Protocol):
    """The way to the workers that is not the link: Serve's handles."""

    def lease(self, job: str, model: str, task: Task) -> AsyncGenerator[Grant | Failure]: ...

    async def status(self) -> list[WorkerStatus]: ...


class _Call:
    def __init__(self, job: str) -> None:
        self.job = job
        self.admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.link: _Link | None = None
        self.over = False
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def receive(self) -> Event:
        return await self._events.get()

    def send(self, message: SpeechInput) -> None:
        if self.link:
            self.link.wire.post(self.job, message)

    def close(self) -> None:
        if self.link:
            self.link.wire.post(self.job, Cancel())
        self._detach()

    def deliver(self, event: Event) -> None:
        """Whichever ending comes first is the only one."""
        if self.over:
            return
        if isinstance(event, Failure) and not self.admitted.done():
            self.admitted.set_exception(ParleyError(event.code, event.message))
        self._events.put_nowait(event)
        if is_ending(event):
            self._detach()

    def _detach(self) -> None:
        if self.link:
            del self.link.calls[self.job]
        self.link, self.over = None, True


class _Link:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.calls: dict[str, _Call] = {}

    def deliver(self, job: str, event: Event) -> None:
        if call := self.calls.get(job):
            call.deliver(event)


class LinkedBackend:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._links: dict[Grant, asyncio.Future[_Link | None]] = {}  # None if it could not be opened
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, request: TextRequest | SpeechRequest) -> _Call:
        label = request.correlation_id if isinstance(request, SpeechRequest) else request.model
        call = _Call(f"{label}#{secrets.token_hex(6)}")
        self._spawn(self._hold_lease(call, request))
        try:
            await call.admitted
        except asyncio.CancelledError:
            call.close()
            raise
        return call

    async def status(self) -> list[WorkerStatus]:
        return await self._workers.status()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        # In a request's own context, Serve would cancel the lease when that request ends.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _hold_lease(self, call: _Call, request: TextRequest | SpeechRequest) -> None:
        task: Task = "generate" if isinstance(request, TextRequest) else "transcribe"
        try:
            async with aclosing(self._workers.lease(call.job, request.model, task)) as lease:
                async with asyncio.timeout(LEASE_SECONDS):
                    answer = await anext(lease)
                if isinstance(answer, Failure):
                    call.deliver(answer)
                else:
                    await self._start(call, request, answer)
                await anext(lease, None)  # it ends with the job, and raises if the worker dies
        except TimeoutError:
            call.deliver(Failure(Code.UNAVAILABLE, f"No worker answered within {LEASE_SECONDS} s."))
        except Exception as error:
            logger.warning("The lease of %r broke: %r", call.job, error)
            call.deliver(LOST)

    async def _start(self, call: _Call, request: TextRequest | SpeechRequest, grant: Grant) -> None:
        if grant not in self._links:
            self._links[grant] = asyncio.get_running_loop().create_future()
            self._spawn(self._keep_link(grant))
        link = await asyncio.shield(self._links[grant])
        if link is None or grant not in self._links:
            raise ConnectionError(f"no link to {grant.address}")
        if call.over or call.admitted.cancelled():  # its client left while we waited
            link.wire.post(call.job, Cancel())
            return
        link.calls[call.job], call.link = call, link
        try:
            link.wire.post(call.job, request)
        except OverflowError:
            link.wire.post(call.job, Cancel())
            call.deliver(Failure(Code.INVALID_REQUEST, "The request holds an integer of more than 64 bits."))
        else:
            call.admitted.set_result(None)

    async def _keep_link(self, grant: Grant) -> None:
        opened, link = self._links[grant], None
        try:
            headers = {"Authorization": grant.authorization}
            async with connect(grant.address, additional_headers=headers, proxy=None, **SOCKET_OPTIONS) as socket:
                opened.set_result(link := _Link(Wire(socket)))
                await link.wire.run(link.deliver)
        except Exception as error:
            logger.warning("The link to %s failed: %r", grant.address, error)
        finally:
            del self._links[grant]
            if link is None:
                opened.set_result(None)
            for call in list(link.calls.values() if link else ()):
                call.deliver(LOST)
