"""The worker's end: admits jobs, and passes their messages to and from the engines."""

import asyncio
import functools
import logging
import math
import time
from dataclasses import dataclass, field
from typing import cast

from websockets.asyncio.server import ServerConnection

from parley.app.backend import Leaving, Terms
from parley.app.settings import Settings
from parley.app.shares import Shares, kept_from_background
from parley.app.tasks import TASKS
from parley.app.tasks.task import Task
from parley.deployments.link.checkup import Checkup
from parley.deployments.link.listener import Listener
from parley.deployments.link.wire import (
    HEARTBEAT_SECONDS,
    IN_QUARANTINE,
    LINK_VERSION,
    NO_ROOM_FOR_BACKGROUND,
    NOT_HERE,
    NOT_NOW,
    OTHER_WEIGHTS,
    Admitted,
    Ask,
    Broken,
    Cancel,
    Evicted,
    Grant,
    Heartbeat,
    Order,
    QuarantineOver,
    Wire,
)
from parley.engines.host import Host
from parley.engines.interface import Engine, Event, KnowsLanguages, TakesInput
from parley.engines.runtime.heap import Trimmer
from parley.engines.runtime.quarantine import Quarantine
from parley.engines.types import Code, Failure, WorkerStatus, report

logger = logging.getLogger("parley")

QUARANTINE_SECONDS = 10  # that a suspect keeps other work out, if it shows no progress sooner
VERDICT_SECONDS = 10  # that an internal error is held back, to see whether the model is to blame
BEHIND_SECONDS = 10  # that a worker counts as too full, after it has refused a caller for lag
BEHIND_DEMAND = 1.5  # times the target

_INPUT_TYPES = frozenset(kind for task in TASKS.values() for kind in task.input_types)


@dataclass(slots=True, eq=False)
class _Ingress:
    """One open link. Its ingress's own admission bounds how many of its asks can wait."""

    wire: Wire
    jobs: set[str] = field(default_factory=set)
    waiting: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # asks, for the quarantine


@dataclass(slots=True)
class _Place:
    """Of an admitted job, whose request may be still to come."""

    job: str
    ask: Ask
    task: Task
    engine: Engine
    ingress: _Ingress
    error: Failure | None = None  # an internal one, held back


class LinkServer:
    def __init__(self, host: Host, settings: Settings, name: str) -> None:
        self._host = host
        self._limits = settings.limits
        self._name = name
        self._task_of_model = {model: TASKS[settings.model(model).task] for model in host.engines}
        self._places: dict[str, _Place] = {}  # by job
        self._shares = {task: Shares(settings.limits.jobs(task), ()) for task in TASKS.values()}
        self._checkups = {
            engine: Checkup(model, self._task_of_model[model], engine, self._conclude)
            for model, engine in host.engines.items()
            if model in settings.models  # and not an adapter
        }
        self._listener = Listener()
        self._ingresses: set[_Ingress] = set()
        self._quarantine = Quarantine()
        self._draining = False
        self._behind_at = -math.inf
        self._emptied = asyncio.Event()
        self._trimmer = Trimmer()
        host.sink = self._forward

    @property
    def grant(self) -> Grant:
        return self._listener.grant

    @property
    def open_jobs(self) -> int:
        return len(self._places)

    def demand(self, target: float) -> float:
        """Its jobs, for autoscaling. Refusals for lag could keep their count under the target for ever."""
        if time.monotonic() - self._behind_at < BEHIND_SECONDS:
            return max(self.open_jobs, BEHIND_DEMAND * target)
        return self.open_jobs

    async def listen(self, address: str) -> None:
        await self._listener.open(address, self._name, self._attend)
        self._heartbeats = asyncio.create_task(self._send_heartbeats())

    async def close(self) -> None:
        """Once its jobs have ended or moved, and their last messages are out."""
        while self._places:
            self._emptied.clear()
            await self._emptied.wait()
        self._draining = True
        await asyncio.gather(*(ingress.wire.flush() for ingress in self._ingresses))
        self._heartbeats.cancel()
        for checkup in self._checkups.values():
            checkup.close()
        await self._listener.close()

    def drain(self, seconds: float) -> None:
        """Take no more work, and send all elsewhere. What no other worker takes has `seconds` to finish here."""
        self._draining = True
        for job, place in self._places.items():
            place.ingress.wire.post(job, Leaving())
        asyncio.get_running_loop().call_later(seconds, self._evict_all)

    def check_health(self) -> None:
        """Raises if this worker must be replaced."""
        self._host.check_health()
        for checkup in self._checkups.values():
            if checkup.broken:
                raise RuntimeError(f"{checkup.model} fails every request; the log has the cause.")

    def status(self) -> WorkerStatus:
        engines = self._working()
        return WorkerStatus(
            link_version=LINK_VERSION,
            name=self._name,
            device=str(self._host.device),
            models={model: engine.path for model, engine in engines.items()},
            jobs={task.jobs_name: shares.used for task, shares in self._shares.items()},
            kv_blocks_in_use=self._host.blocks_in_use,
            loads={model: engine.load for model, engine in engines.items()},
            busy_seconds=self._host.compute.busy_seconds,
        )

    def _working(self) -> dict[str, Engine]:
        engines = self._host.check_health()
        return {model: engine for model, engine in engines.items() if not self._checkups[engine].failing}

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._host.compute.has_heartbeat():
                for ingress in self._ingresses:
                    ingress.wire.post("", Heartbeat(self._jobs_of_others(ingress)))

    def _jobs_of_others(self, ingress: _Ingress) -> int:
        return len(self._places) - len(ingress.jobs)

    async def _attend(self, socket: ServerConnection) -> None:
        ingress = _Ingress(Wire(socket))
        self._ingresses.add(ingress)
        ingress.wire.post("", Heartbeat(self._jobs_of_others(ingress)))
        try:
            await ingress.wire.run(functools.partial(self._obey, ingress), functools.partial(self._fail, ingress))
        finally:
            self._ingresses.remove(ingress)
            for job in [*ingress.waiting, *ingress.jobs]:
                self._withdraw(ingress, job)

    def _obey(self, ingress: _Ingress, job: str, order: Order) -> None:
        place = self._places.get(job)
        if type(order) in _INPUT_TYPES:  # first, since nearly all are audio
            if place:
                cast(TakesInput, place.engine).send(job, order)
        elif isinstance(order, Ask):
            self._consider(ingress, job, order)
        elif isinstance(order, Cancel):
            self._withdraw(ingress, job)
        elif place:
            place.engine.start(job, order)

    def _consider(self, ingress: _Ingress, job: str, ask: Ask) -> None:
        if mismatch := self._mismatch(ask):
            ingress.wire.post(job, mismatch)
        elif ask.terms is Terms.QUARANTINE or (self._quarantine.active and ask.patient):
            ingress.waiting[job] = asyncio.create_task(self._answer_in_turn(ingress, job, ask))
        elif self._quarantine.active:
            ingress.wire.post(job, IN_QUARANTINE)
        else:
            self._answer(ingress, job, ask)

    def _mismatch(self, ask: Ask) -> Failure | None:
        """Why this worker will never take it. During an update, the asker may have another configuration."""
        task = self._task_of_model.get(ask.model)
        if self._draining or task is None or task.name != ask.task:
            return NOT_HERE
        return None if ask.weights in (None, self._host.weights[ask.model]) else OTHER_WEIGHTS

    async def _answer_in_turn(self, ingress: _Ingress, job: str, ask: Ask) -> None:
        group_size = None
        if ask.terms is Terms.QUARANTINE:
            group_size = await self._quarantine.enter(job, ask.max_group_size)
        else:
            await self._quarantine.wait_until_empty()
        del ingress.waiting[job]
        try:
            self._answer(ingress, job, ask, group_size)
        except Exception as error:
            self._fail(ingress, job, error)
        if job not in self._places:
            self._quarantine.leave(job)

    def _answer(self, ingress: _Ingress, job: str, ask: Ask, group_size: int | None = None) -> None:
        place = _Place(job, ask, self._task_of_model[ask.model], self._host.engines[ask.model], ingress)
        if refusal := self._out_of_service(ask.model) or _unknown_language(place) or self._no_room(place):
            ingress.wire.post(job, refusal)
            return
        if ask.terms is Terms.QUARANTINE:
            self._evict_all_but_suspects()
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._end_quarantine, place)
        self._places[job] = place
        ingress.jobs.add(job)
        self._shares[place.task].take(ask.tenant)
        self._trimmer.observe(self.open_jobs)
        ingress.wire.post(job, Admitted(self._host.weights[ask.model], group_size, self._jobs_of_others(ingress)))

    def _out_of_service(self, model: str) -> Failure | None:
        try:
            working = self._working()
        except Exception:  # Serve's next health check gets the same error, and replaces this worker
            return NOT_NOW
        return NOT_NOW if self._draining or model not in working else None

    def _no_room(self, place: _Place) -> Failure | None:
        if place.ask.terms is not Terms.NEW:
            return None
        shares = self._shares[place.task]
        shares.divide_among(place.ask.key_count)
        limit = self._limits.jobs(place.task)
        if shares.used >= limit:
            return place.task.at_limit(limit)
        if not shares.allows(place.ask.tenant):
            return Failure(Code.OVERLOADED, shares.refusal(f"{limit} {place.task.jobs_name} per worker"))
        if place.ask.background and not shares.allows(place.ask.tenant, headroom=kept_from_background(limit)):
            return NO_ROOM_FOR_BACKGROUND
        if place.ask.live and place.engine.load.lagging:
            self._behind_at = time.monotonic()
            return place.task.behind(place.ask.model)
        return None

    def _end_quarantine(self, place: _Place) -> None:
        if place.job in self._quarantine:
            self._quarantine.leave(place.job)
            place.ingress.wire.post(place.job, QuarantineOver())

    def _forward(self, events: list[tuple[str, Event]]) -> None:
        for job, event in events:
            place = self._places.get(job)
            if place is None:
                for checkup in self._checkups.values():
                    checkup.receive(job, event)
            elif isinstance(event, Failure) and event.code == Code.INTERNAL:
                self._hold_back(place, event)
            elif not place.error:
                self._pass_on(job, event)

    def _pass_on(self, job: str, event: Event) -> None:
        place = self._places.get(job)
        if not place:
            return
        try:
            place.ingress.wire.post(job, event)
        except Exception as error:
            place.ingress.wire.post(job, report(job, error))
            self._cancel(place)
            return
        if place.task.is_ending(event):
            self._release(place)
        elif place.ask.terms is Terms.QUARANTINE and place.task.is_progress(event):
            self._end_quarantine(place)

    def _fail(self, ingress: _Ingress, job: str, error: Exception) -> None:
        if place := self._places.get(job):
            self._stop(place)
            self._hold_back(place, report(job, error))
        else:  # it may have been an ask, which must get an answer
            ingress.wire.post(job, report(job, error))

    def _hold_back(self, place: _Place, error: Failure) -> None:
        if not place.error:
            place.error = error
            self._checkups[place.engine].start()
            asyncio.get_running_loop().call_later(VERDICT_SECONDS, self._pass_on, place.job, error)

    def _conclude(self, checkup: Checkup) -> None:
        """If the model works, errors were their jobs' own. If not, all its jobs get another worker."""
        for place in [place for place in self._places.values() if place.engine is checkup.engine]:
            if checkup.failing:
                self._send_away(place, Broken() if place.error else Evicted())
            elif place.error:
                self._pass_on(place.job, place.error)

    def _evict_all(self) -> None:
        for place in list(self._places.values()):
            self._send_away(place, Evicted())

    def _evict_all_but_suspects(self) -> None:
        for job, place in list(self._places.items()):
            if job not in self._quarantine:
                self._send_away(place, Evicted())

    def _send_away(self, place: _Place, why: Evicted | Broken) -> None:
        place.ingress.wire.post(place.job, why)
        self._cancel(place)

    def _withdraw(self, ingress: _Ingress, job: str) -> None:
        """The ingress no longer wants it, whether or not it has had its answer."""
        if waiting := ingress.waiting.pop(job, None):
            waiting.cancel()
        elif place := self._places.get(job):
            self._cancel(place)

    def _cancel(self, place: _Place) -> None:
        self._stop(place)
        self._release(place)

    def _stop(self, place: _Place) -> None:
        try:
            place.engine.cancel(place.job)
        except Exception:
            logger.exception("%r could not be cancelled", place.job)

    def _release(self, place: _Place) -> None:
        if self._places.pop(place.job, None):
            place.ingress.jobs.remove(place.job)
            self._shares[place.task].give_back(place.ask.tenant)
            self._trimmer.observe(self.open_jobs)
            self._end_quarantine(place)
            if not self._places:
                self._emptied.set()


def _unknown_language(place: _Place) -> Failure | None:
    ask = place.ask
    if not ask.language:
        return None
    known = cast(KnowsLanguages, place.engine).languages
    if ask.language in known:
        return None
    problem = f"language: {ask.model} does not know {ask.language!r}. It knows {', '.join(sorted(known))}."
    return Failure(Code.UNSUPPORTED, problem)
