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

from app.settings import Limits, host_and_port
from deployments.link.wire import SOCKET_OPTIONS, Cancel, Grant, Order, Wire
from engines.host import Host
from engines.interface import Event, is_ending
from engines.speech.types import SpeechRequest
from engines.text.types import TextRequest
from engines.types import Code, Failure, Task, WorkerStatus

UNUSED_LEASE_SECONDS = 30  # Serve does not end the leases of an ingress that died


@dataclass(slots=True)
class _Lease:
    task: Task
    started: tuple[Wire, str] | None = None  # where its events go, and its model
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class LinkServer:
    def __init__(self, host: Host, limits: Limits) -> None:
        self._host = host
        self._capacity: dict[Task, int] = {"generate": limits.requests, "transcribe": limits.sequences}
        self._leases: dict[str, _Lease] = {}
        self._counts = Counter[Task]()
        host.sink = self._forward

    async def listen(self, address: str) -> None:
        self._server = await serve(self._attend, address, 0, process_request=self._authenticate, **SOCKET_OPTIONS)
        port = next(iter(self._server.sockets)).getsockname()[1]
        self._grant = Grant(f"ws://{host_and_port(address, port)}", secrets.token_hex(32))

    async def close(self) -> None:
        self._server.close()
        await self._server.wait_closed()

    async def lease(self, job: str, task: Task) -> AsyncGenerator[Grant | Failure]:
        if self._counts[task] >= self._capacity[task]:
            kind = "requests" if task == "generate" else "sequences"
            yield Failure(Code.OVERLOADED, f"The server is at its limit of {self._capacity[task]} {kind} per worker.")
            return
        self._leases[job] = lease = _Lease(task)
        self._counts[task] += 1
        expiry = asyncio.get_running_loop().call_later(UNUSED_LEASE_SECONDS, self._expire, job)
        try:
            yield self._grant
            await lease.ended.wait()
        finally:
            expiry.cancel()
            self._cancel(job)

    def status(self, name: str) -> WorkerStatus:
        engines = self._host.check_health()
        return WorkerStatus(
            name=name,
            device=str(self._host.device),
            models={model: engine.path for model, engine in engines.items()},
            requests=self._counts["generate"],
            sequences=self._counts["transcribe"],
            kv_blocks_in_use=self._host.blocks_in_use,
        )

    def _authenticate(self, socket: ServerConnection, request: Request) -> Response | None:
        if self._grant.admits("".join(request.headers.get_all("Authorization"))):
            return None
        return socket.respond(HTTPStatus.UNAUTHORIZED, "This port is for Parley's own ingress.\n")

    async def _attend(self, socket: ServerConnection) -> None:
        wire = Wire(socket)
        try:
            await wire.run(functools.partial(self._obey, wire))
        finally:
            for job in [job for job, lease in self._leases.items() if lease.started and lease.started[0] is wire]:
                self._cancel(job)

    def _obey(self, wire: Wire, job: str, order: Order) -> None:
        lease = self._leases.get(job)
        if isinstance(order, Cancel):
            self._cancel(job)
        elif isinstance(order, TextRequest | SpeechRequest):
            if lease is None or order.model not in self._host.engines:
                wire.post(job, Failure(Code.UNAVAILABLE, "The worker could not start this work; try again."))
                self._cancel(job)
                return
            lease.started = wire, order.model
            self._host.engines[order.model].start(job, order)
        elif lease and lease.started:
            self._host.speech(lease.started[1]).send(job, order)

    def _forward(self, events: list[tuple[str, Event]]) -> None:
        for job, event in events:
            if (lease := self._leases.get(job)) and lease.started:
                lease.started[0].post(job, event)
                if is_ending(event):
                    self._release(job)

    def _expire(self, job: str) -> None:
        if job in self._leases and not self._leases[job].started:
            self._release(job)

    def _cancel(self, job: str) -> None:
        if lease := self._leases.get(job):
            if lease.started:
                self._host.engines[lease.started[1]].cancel(job)
            self._release(job)

    def _release(self, job: str) -> None:
        lease = self._leases.pop(job)
        self._counts[lease.task] -= 1
        lease.ended.set()
