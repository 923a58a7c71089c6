"""Which workers an ingress can reach: it keeps and watches one link to each that Serve lists."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Protocol

from websockets import InvalidStatus
from websockets.asyncio.client import ClientConnection, connect

from parley.deployments.link.attempts import Link
from parley.deployments.link.wire import (
    LINK_VERSION,
    NOT_HERE,
    NOT_NOW,
    OTHER_VERSION,
    SOCKET_OPTIONS,
    VERSION_HEADER,
    Grant,
    Wire,
)
from parley.engines.types import Failure, WorkerStatus

logger = logging.getLogger("parley")

MEETING_SECONDS = 1.0  # that jobs wait for the link to a new worker, which is likely to be the least loaded
GRANT_SECONDS = 10  # Serve keeps a call waiting for ever if its worker has gone
WATCH_SECONDS = 0.05  # between looks at Serve's list, only while a job waits for a worker
MIN_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 2.0


class Cluster(Protocol):
    """The way to the workers that is not the link: Serve's handles."""

    def workers(self, model: str) -> Collection[str]:
        """Those of its pool that run and are not draining, as last heard. It is cheap enough for every job."""

    async def grant(self, model: str, worker: str) -> Grant:
        """Raises OtherVersionError if the worker does not know the question."""

    async def status(self, awaited: Collection[str] = ()) -> list[WorkerStatus]:
        """As `Workers.status`."""

    async def kill(self, grant: Grant) -> None: ...

    def serves(self, model: str) -> bool:
        """False once an update has taken it away."""

    async def is_removed(self, model: str) -> bool:
        """The opposite, by a fresh look."""

    def loading(self, model: str) -> list[str]:
        """If the model has not had a worker since the server started: all those that have not."""


class OtherVersionError(Exception):
    """The worker's end of the link is not of this version."""


@dataclass(slots=True)
class Contact:
    """With one worker."""

    worker: str
    model: str  # any of its pool's
    link: Link | None = None
    absence: Failure = NOT_NOW  # what stands for its answer while there is no link. Any other is for good
    busy: bool = False  # its link is opening, is open, or has just failed
    retry_seconds: float = MIN_RETRY_SECONDS
    met: asyncio.Event = field(default_factory=asyncio.Event)  # jobs need not wait for its link any longer


class Roster:
    """It looks at Serve's list only for a job, so at rest it does nothing but hear heartbeats."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._contacts: dict[str, Contact] = {}  # by worker
        self._opened = asyncio.Event()  # pulses whenever a link opens
        self._awaited = Counter[str]()  # the jobs that wait for a worker, by model
        self._watching: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def contacts(self, model: str) -> list[Contact]:
        contacts = self._look(model)
        for contact in contacts:
            await contact.met.wait()
        return contacts

    async def wait(self, model: str, seconds: float) -> None:
        """Until a link opens, at most."""
        self._awaited[model] += 1
        if self._watching is None or self._watching.done():
            self._watching = self._spawn(self._watch())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._opened.wait()
        finally:
            self._awaited[model] -= 1

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # In a request's own context, Serve would cancel our calls when that request ends.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _watch(self) -> None:
        while models := +self._awaited:
            for model in models:
                self._look(model)
            await asyncio.sleep(WATCH_SECONDS)

    def _look(self, model: str) -> list[Contact]:
        """Starts to open the links that are missing."""
        contacts = [self._contacts.get(worker) or self._add(worker, model) for worker in self._cluster.workers(model)]
        for contact in contacts:
            if not contact.busy and contact.absence is NOT_NOW:
                contact.busy = True
                self._spawn(self._keep_link(contact))
        return contacts

    def _add(self, worker: str, model: str) -> Contact:
        for old in list(self._contacts.values()):
            if not old.busy and old.worker not in self._cluster.workers(old.model):
                del self._contacts[old.worker]
        contact = Contact(worker, model)
        self._contacts[worker] = contact
        asyncio.get_running_loop().call_later(MEETING_SECONDS, contact.met.set)
        return contact

    async def _keep_link(self, contact: Contact) -> None:
        try:
            await self._run_link(contact)
        except OtherVersionError:
            logger.warning("Worker %s is refused: its link version is not %d", contact.worker, LINK_VERSION)
            contact.absence = OTHER_VERSION
        except Exception as error:
            logger.warning("The link to worker %s failed: %r", contact.worker, error)
        finally:
            contact.met.set()
        await asyncio.sleep(contact.retry_seconds)
        contact.retry_seconds = min(2 * contact.retry_seconds, MAX_RETRY_SECONDS)
        contact.busy = False

    async def _run_link(self, contact: Contact) -> None:
        async with asyncio.timeout(GRANT_SECONDS):
            grant = await self._cluster.grant(contact.model, contact.worker)
        socket = await _connect(grant)
        link = Link(contact.worker, Wire(socket), lambda opened: self._enter(contact, opened))
        try:
            if await link.falls_silent():
                logger.error("Worker %s has no heartbeat, and is given up", contact.worker)
                contact.absence = NOT_HERE
                self._spawn(self._cluster.kill(grant))
        finally:
            socket.transport.abort()
            contact.link = None
            link.lose()

    def _enter(self, contact: Contact, link: Link) -> None:
        contact.link = link
        contact.retry_seconds = MIN_RETRY_SECONDS
        contact.met.set()
        self._opened.set()
        self._opened.clear()


async def _connect(grant: Grant) -> ClientConnection:
    headers = {"Authorization": grant.authorization, VERSION_HEADER: str(LINK_VERSION)}
    try:
        socket = await connect(grant.address, additional_headers=headers, proxy=None, **SOCKET_OPTIONS)
    except InvalidStatus as error:
        if error.response.status_code == HTTPStatus.UPGRADE_REQUIRED:
            raise OtherVersionError from None
        raise
    assert socket.response
    if socket.response.headers.get(VERSION_HEADER) != str(LINK_VERSION):
        socket.transport.abort()
        raise OtherVersionError
    return socket
