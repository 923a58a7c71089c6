"""Admission: the counts and limits that decide which jobs an ingress takes on."""

import asyncio
import secrets
import time
from collections import Counter

from app.backend import Attempt, Directory, Key, Terms, Work, Workers
from app.job import Job
from app.metrics import Metrics
from app.settings import Settings
from engines.types import Code, Failure, ParleyError, Task, full

# Asking the workers costs milliseconds, so their refusal stands for this long, or until one of our own jobs ends.
REFUSAL_SECONDS = 0.1
STOPPING = Failure(Code.UNAVAILABLE, "The server is stopping.")

Kind = tuple[str, Task]  # of a pool


class Jobs:
    def __init__(self, settings: Settings, workers: Workers, directory: Directory, metrics: Metrics) -> None:
        self._settings, self._workers, self._directory, self._metrics = settings, workers, directory, metrics
        self._keys = {key.tenant: key for key in settings.api_keys}
        self._open: dict[Job, Kind] = {}
        self._counts = Counter[Kind]()
        self._slots: dict[Job, Key] = {}
        self._full_until: dict[Kind, float] = {}
        self._at_rest = asyncio.Event()
        self._at_rest.set()
        self.stopping = False

    def new(self, request: Work) -> Job:
        """It must be closed."""
        return Job(request, self._place, self._metrics.meter(request), self._ended)

    async def at_rest(self) -> None:
        await self._at_rest.wait()

    def fail_all(self, failure: Failure) -> None:
        for job in list(self._open):
            job.fail(failure)

    async def _place(self, job: Job, terms: Terms) -> Attempt:
        if terms is Terms.NEW:
            self._count(job)
            await self._take_slot(job)
        seconds = self._settings.limits.worker_wait_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._workers.place(job.label, job.request, terms)
        except TimeoutError:
            raise ParleyError(Code.UNAVAILABLE, f"No worker was available for {seconds:g} s.") from None
        except ParleyError as error:
            if error.failure.code == Code.OVERLOADED:
                self._full_until[self._forget(job)] = time.monotonic() + REFUSAL_SECONDS
            raise

    def _count(self, job: Job) -> None:
        """What all workers together admit also bounds how much can wait for one."""
        if self.stopping:
            raise ParleyError(STOPPING.code, STOPPING.message)
        pool, each = self._settings.model(job.request.model).pool, self._settings.limits.jobs(job.task)
        kind, most = (pool, job.task), each * self._settings.used_pools[pool].most_replicas
        if self._counts[kind] >= most or time.monotonic() < self._full_until.get(kind, 0):
            raise full(job.task, each)
        self._open[job] = kind
        self._counts[kind] += 1
        self._at_rest.clear()

    async def _take_slot(self, job: Job) -> None:
        key = self._keys.get(job.request.tenant)
        if key and key.max_concurrent:
            self._slots[job] = slot = Key(key.tenant, "", secrets.token_hex(8))
            if not await self._directory.claim_slot(slot, key.max_concurrent):
                raise key.at_its_limit()

    def _ended(self, job: Job) -> None:
        if slot := self._slots.pop(job, None):
            self._directory.release(slot)
        if job in self._open:
            self._full_until.pop(self._forget(job), None)

    def _forget(self, job: Job) -> Kind:
        self._counts[kind := self._open.pop(job)] -= 1
        if not self._open:
            self._at_rest.set()
        return kind
