"""The worker's end: admits jobs by lease, and passes their messages to and from the engines."""

import asyncio
import functools
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from http import HTTPStatus

from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from app.backend import Terms
from app.settings import Limits, host_and_port
from deployments.link.wire import (
    BEAT_SECONDS,
    SOCKET_OPTIONS,
    Ask,
    Beat,
    Cancel,
    Evicted,
    Grant,
    Order,
    Refusal,
    TrialOver,
    Wire,
)
from engines.host import Host
from engines.interface import Event, is_ending, is_progress
from engines.speech.types import SpeechRequest
from engines.text.types import TextRequest
from engines.types import Code, Failure, Task, WorkerStatus, full

UNUSED_LEASE_SECONDS = 30  # Serve does not end the leases of an ingress that died
TRIAL_SECONDS = 10  # that a suspect has the worker to itself, if it shows no progress sooner
NOT_NOW = Failure(Code.UNAVAILABLE, "This worker cannot take the work now.")


@dataclass(slots=True)
class _Lease:
    ask: Ask
    wire: Wire | None = None  # where its events go, once it has started
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LinkServer:
    def __init__(self, host: Host, limits: Limits, name: str) -> None:
        self._host, self._limits, self._name = host, limits, name
        self._leases: dict[str, _Lease] = {}
        self._counts = Counter[Task]()
        self._wires: set[Wire] = set()
        self._turn = asyncio.Lock()  # held for the length of a trial
        self._trial: tuple[_Lease, asyncio.TimerHandle] | None = None
        self._draining = False
        host.sink = self._forward

    async def listen(self, address: str) -> None:
        self._server = await serve(self._attend, address, 0, process_request=self._authenticate, **SOCKET_OPTIONS)
        port = next(iter(self._server.sockets)).getsockname()[1]
        self._grant = Grant(f"ws://{host_and_port(address, port)}", secrets.token_hex(32), self._name)
        self._beating = asyncio.create_task(self._beat())

    async def close(self) -> None:
        self._beating.cancel()
        self._server.close()
        await self._server.wait_closed()

    def drain(self) -> None:
        """Send all work elsewhere, and take no more."""
        self._draining = True
        self._evict_all()

    async def lease(self, ask: Ask) -> AsyncGenerator[Grant | Refusal]:
        # Behind a trial, work waits only if it needs one too, or if no other worker has taken it.
        if self._turn.locked() and ask.terms is not Terms.ALONE and self._name not in ask.refused_by:
            yield Refusal(self._name, NOT_NOW)
            return
        await self._turn.acquire()
        try:
            answer = self._admit(ask)
        finally:
            if not self._trial:
                self._turn.release()
        if isinstance(answer, Failure):
            yield Refusal(self._name, answer)
            return
        expiry = asyncio.get_running_loop().call_later(UNUSED_LEASE_SECONDS, self._expire, ask.job)
        try:
            yield self._grant
            await answer.ended.wait()
        finally:
            expiry.cancel()
            self._cancel(ask.job)

    def status(self) -> WorkerStatus:
        engines = self._host.check_health()
        return WorkerStatus(
            name=self._name,
            device=str(self._host.device),
            models={model: engine.path for model, engine in engines.items()},
            requests=self._counts["generate"],
            sequences=self._counts["transcribe"],
            kv_blocks_in_use=self._host.blocks_in_use,
            loads={model: engine.load for model, engine in engines.items()},
            busy_seconds=self._host.compute.busy_seconds,
        )

    def _admit(self, ask: Ask) -> _Lease | Failure:
        if self._draining or ask.model not in self._host.check_health():
            return NOT_NOW
        if ask.language and ask.language not in (known := self._host.speech(ask.model).languages):
            problem = f"language: {ask.model} does not know {ask.language!r}. It knows {', '.join(sorted(known))}."
            return Failure(Code.UNSUPPORTED, problem)
        if ask.terms is Terms.NEW and self._counts[ask.task] >= self._limits.jobs(ask.task):
            return full(ask.task, self._limits.jobs(ask.task)).failure
        lease = _Lease(ask)
        if ask.terms is Terms.ALONE:
            self._evict_all()
            self._trial = lease, asyncio.get_running_loop().call_later(TRIAL_SECONDS, self._end_trial, lease)
        self._leases[ask.job] = lease
        self._counts[ask.task] += 1
        return lease

    def _end_trial(self, lease: _Lease) -> None:
        if self._trial and self._trial[0] is lease:
            self._trial[1].cancel()
            self._trial = None
            self._turn.release()
            if lease.wire:
                lease.wire.post(lease.ask.job, TrialOver())
            else:  # it never ran alone, so it must not be judged as if it had
                self._release(lease.ask.job)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if self._host.compute.has_pulse():
                for wire in self._wires:
                    wire.post("", Beat())

    def _authenticate(self, socket: ServerConnection, request: Request) -> Response | None:
        if self._grant.admits("".join(request.headers.get_all("Authorization"))):
            return None
        return socket.respond(HTTPStatus.UNAUTHORIZED, "This port is for Parley's own ingress.\n")

    async def _attend(self, socket: ServerConnection) -> None:
        self._wires.add(wire := Wire(socket))
        try:
            await wire.run(functools.partial(self._obey, wire))
        finally:
            self._wires.remove(wire)
            for job in [job for job, lease in self._leases.items() if lease.wire is wire]:
                self._cancel(job)

    def _obey(self, wire: Wire, job: str, order: Order) -> None:
        lease = self._leases.get(job)
        if isinstance(order, Cancel):
            self._cancel(job)
        elif isinstance(order, TextRequest | SpeechRequest):
            if lease is None:
                wire.post(job, Evicted())
                return
            lease.wire = wire
            self._host.engines[lease.ask.model].start(job, order)
        elif lease and lease.wire:
            self._host.speech(lease.ask.model).send(job, order)

    def _forward(self, events: list[tuple[str, Event]]) -> None:
        for job, event in events:
            if (lease := self._leases.get(job)) and lease.wire:
                lease.wire.post(job, event)
                if is_ending(event):
                    self._release(job)
                elif self._trial and is_progress(event):
                    self._end_trial(lease)

    def _evict_all(self) -> None:
        for job, lease in list(self._leases.items()):
            if lease.wire:
                lease.wire.post(job, Evicted())
            self._cancel(job)

    def _expire(self, job: str) -> None:
        if job in self._leases and not self._leases[job].wire:
            self._release(job)

    def _cancel(self, job: str) -> None:
        if lease := self._leases.get(job):
            if lease.wire:
                self._host.engines[lease.ask.model].cancel(job)
            self._release(job)

    def _release(self, job: str) -> None:
        if lease := self._leases.pop(job, None):
            self._counts[lease.ask.task] -= 1
            lease.ended.set()
            self._end_trial(lease)
