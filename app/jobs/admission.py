"""Admission: the counts and limits that decide which jobs an ingress takes on."""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from typing import NamedTuple

from parley.app.backend import Attempt, Terms, Work, Workers
from parley.app.directory import Directory, Slot
from parley.app.jobs.accounts import Accounts, Bill
from parley.app.jobs.job import Job
from parley.app.metrics.ingress import Metrics
from parley.app.settings import Settings
from parley.app.shares import Shares, kept_from_background
from parley.app.tasks import TASKS
from parley.app.tasks.task import Task
from parley.engines.runtime.heap import Trimmer
from parley.engines.types import Code, Failure, ParleyError

# A refusal takes an ask to every worker, so it stands for this long, or until one of our own jobs ends.
REFUSAL_SECONDS = 0.1
CROWDED_SECONDS = 1.0  # after a refusal, for which more are expected
STOPPING = Failure(Code.UNAVAILABLE, "The server is stopping.")

PoolTask = tuple[str, Task]  # each pool has its own places for each task


class Asker(NamedTuple):
    """Workers that refuse a job may take one that differs in any of these."""

    tenant: str
    model: str
    live: bool
    background: bool = False

    @classmethod
    def of(cls, job: Job) -> "Asker":
        request = job.request
        return cls(request.tenant, request.model, job.task.asks_as_live(request), job.task.is_background(request))


class _Refusal(NamedTuple):
    failure: Failure
    until: float


class Jobs:
    """The jobs of one ingress."""

    def __init__(self, settings: Settings, workers: Workers, directory: Directory, metrics: Metrics) -> None:
        self._settings = settings
        self._workers = workers
        self._directory = directory
        self._metrics = metrics
        self.accounts = Accounts(settings, metrics.usage, directory.rates)
        self._keys = {key.tenant: key for key in settings.api_keys}
        models = {name: settings.model(name) for name in settings.names().values()}
        self._pool_tasks = {name: (model.pool, TASKS[model.task]) for name, model in models.items()}
        self._open: dict[Job, PoolTask] = {}
        self._shares = {
            (name, task): Shares(settings.limits.jobs(task) * pool.max_replicas, settings.tenants)
            for name, pool in settings.used_pools.items()
            for task in TASKS.values()
        }
        self._slots: dict[Job, Slot] = {}  # of keys that have a `max_concurrent`
        self._refusals: dict[PoolTask, dict[Asker, _Refusal]] = defaultdict(dict)
        self._refused_at = -math.inf
        self._at_rest = asyncio.Event()
        self._at_rest.set()
        self._trimmer = Trimmer()
        self.stopping = False

    @property
    def crowded(self) -> bool:
        """Whether work has been refused just now."""
        return time.monotonic() < self._refused_at + CROWDED_SECONDS

    def new(self, request: Work, bill: Bill | None = None) -> Job:
        """It must be closed. It counts from here on, before anything waits, so that the door soon knows of a burst."""
        bill = bill or self.accounts.bill(request)
        job = Job(request, self._place, self._metrics.meter(request), bill, self._ended)
        is_admitted = job.task.is_admitted(request) and not self.stopping
        refusal = self.accounts.refusal(request) or (None if is_admitted else self.refusal(Asker.of(job)))
        if refusal:
            job.fail(refusal)
        else:
            self._count(job)
        return job

    def refusal(self, asker: Asker, ahead: int = 0) -> Failure | None:
        """What a new job would get after `ahead` more of its kind, if that is known without asking a worker."""
        refusal = STOPPING if self.stopping else self._lack_of_room(asker, ahead)
        if refusal:
            self._refused_at = time.monotonic()
        return refusal

    def hand_over(self, job: Job, heir: Job) -> None:
        """The heir counts against the key's `max_concurrent` in the job's place."""
        if slot := self._slots.pop(job, None):
            self._slots[heir] = slot

    async def at_rest(self) -> None:
        await self._at_rest.wait()

    def fail_all(self, failure: Failure) -> None:
        for job in list(self._open):
            job.fail(failure)

    async def _place(self, job: Job, terms: Terms) -> Attempt:
        if job.bill.account and not job.bill.is_let_in and job.task.heeds_rates(job.request):
            await job.bill.account.check_rates()
        if terms is Terms.NEW:
            await self._take_slot(job)
        seconds = self._settings.limits.worker_wait_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._workers.place(job.label, job.request, terms, job.weights, job.max_group_size)
        except TimeoutError:
            raise ParleyError(Code.UNAVAILABLE, f"No worker was available for {seconds:g} s.") from None
        except ParleyError as error:
            if error.failure.code == Code.OVERLOADED:
                pool_task = self._forget(job)
                self._refused_at = time.monotonic()
                self._refusals[pool_task][Asker.of(job)] = _Refusal(error.failure, self._refused_at + REFUSAL_SECONDS)
            raise

    def _lack_of_room(self, asker: Asker, ahead: int) -> Failure | None:
        """What all workers together admit also bounds how much can wait for one."""
        pool_task = self._pool_tasks[asker.model]
        _, task = pool_task
        shares = self._shares[pool_task]
        recent = self._refusals[pool_task].get(asker)
        if recent and time.monotonic() < recent.until:
            return recent.failure
        if shares.used + ahead >= shares.capacity:
            return task.at_limit(self._settings.limits.jobs(task))
        if not shares.allows(asker.tenant, ahead + 1):
            return Failure(Code.OVERLOADED, shares.refusal(f"{shares.capacity} {task.jobs_name}"))
        return None

    def _count(self, job: Job) -> None:
        pool_task = self._pool_tasks[job.request.model]
        self._open[job] = pool_task
        self._shares[pool_task].take(job.request.tenant)
        self._trimmer.observe(len(self._open))
        self._at_rest.clear()

    async def _take_slot(self, job: Job) -> None:
        key = self._keys.get(job.request.tenant)
        if key and key.max_concurrent:
            slot = Slot(key.tenant, secrets.token_hex(8))
            self._slots[job] = slot
            kept = kept_from_background(key.max_concurrent) if job.task.is_background(job.request) else 0
            if not await self._directory.slots.claim(slot, key.max_concurrent - kept):
                raise key.at_its_limit()

    def _ended(self, job: Job) -> None:
        if slot := self._slots.pop(job, None):
            self._directory.slots.release(slot)
        if job in self._open:
            pool_task = self._forget(job)
            self._refusals.pop(pool_task, None)

    def _forget(self, job: Job) -> PoolTask:
        pool_task = self._open.pop(job)
        self._shares[pool_task].give_back(job.request.tenant)
        self._trimmer.observe(len(self._open))
        if not self._open:
            self._at_rest.set()
        return pool_task
