"""The replica that speaks the wire protocols."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from app.front import Front
from app.settings import Settings
from deployments import directory
from deployments.link.client import LinkedBackend
from deployments.link.wire import Grant
from deployments.logs import log_to_stderr
from deployments.peers import Peers
from engines.types import Failure, Task, WorkerStatus

STATUS_SECONDS = 5


class ServeWorkers:
    def __init__(self, settings: Settings, handles: dict[str, DeploymentHandle]) -> None:
        self._settings, self._handles = settings, handles
        self._leases = {pool: handle.options(method_name="lease", stream=True) for pool, handle in handles.items()}

    async def lease(self, job: str, model: str, task: Task) -> AsyncGenerator[Grant | Failure]:
        pool = self._settings.model(model).pool
        # Serve balances on a count that mixes requests with sequences, so its pick may be full while another is not.
        for tries_left in reversed(range(2 * self._settings.used_pools[pool].replicas - 1)):
            response = self._leases[pool].remote(job, task)
            try:
                async for answer in response:
                    if isinstance(answer, Grant) or not tries_left:
                        yield answer
            except BaseException:
                response.cancel()
                raise
            if isinstance(answer, Grant):
                return

    async def status(self) -> list[WorkerStatus]:
        pools = await asyncio.gather(*map(_status_of_pool, self._handles.values()))
        return [answer for answers in pools for answer in answers if isinstance(answer, WorkerStatus)]


async def _status_of_pool(handle: DeploymentHandle) -> list[Any]:
    try:
        async with asyncio.timeout(STATUS_SECONDS):
            return await handle.broadcast("status").results_async(return_exceptions=True)
    except (TimeoutError, RayServeException):
        return []


class _DirectoryActor:
    """Serve replaces the actor if it dies, and it must then be looked up again."""

    def __init__(self) -> None:
        self._handle: Any = None

    def __call__(self, method: str, *arguments: Any) -> Awaitable[Any]:
        self._handle = self._handle or serve.get_deployment_actor(directory.NAME)
        answer = asyncio.ensure_future(getattr(self._handle, method).remote(*arguments))
        answer.add_done_callback(self._notice_death)
        return answer

    def _notice_death(self, answer: asyncio.Future[Any]) -> None:
        if not answer.cancelled() and isinstance(answer.exception(), RayActorError):
            self._handle = None


@serve.ingress()
class Ingress:
    async def __init__(self, settings: Settings, workers: dict[str, DeploymentHandle]) -> None:  # type: ignore[misc]
        log_to_stderr()
        self._backend = LinkedBackend(ServeWorkers(settings, workers))
        self._peers = Peers(ray.util.get_node_ip_address())
        await self._peers.start()
        self._directory = directory.DirectoryClient(_DirectoryActor(), self._peers)
        self._front = Front(settings, self._backend, self._directory)
        await self._front.start_grpc()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._front.http

    async def __del__(self) -> None:
        if hasattr(self, "_front"):
            await self._front.close()
        self._directory.close()
        await self._peers.close()
        await self._backend.close()
