"""The replica that speaks the wire protocols."""

import asyncio
from collections.abc import AsyncGenerator

from fastapi import FastAPI
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from app.api import create_app
from app.settings import Settings
from deployments.link.client import LinkedBackend
from deployments.link.wire import Grant
from deployments.logs import log_to_stderr
from engines.types import Failure, Task, WorkerStatus

STATUS_SECONDS = 5


class ServeWorkers:
    def __init__(self, handle: DeploymentHandle, replicas: int) -> None:
        self._handle, self._leases = handle, handle.options(method_name="lease", stream=True)
        # Serve balances on a count that mixes requests with sequences, so its pick may be full while another is not.
        self._tries = 1 if replicas == 1 else 2 * replicas

    async def lease(self, job: str, model: str, task: Task) -> AsyncGenerator[Grant | Failure]:
        for tries_left in reversed(range(self._tries)):
            response = self._leases.remote(job, task)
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
        try:
            async with asyncio.timeout(STATUS_SECONDS):
                answers = await self._handle.broadcast("status").results_async(return_exceptions=True)
        except (TimeoutError, RayServeException):
            return []
        return [answer for answer in answers if isinstance(answer, WorkerStatus)]


@serve.ingress()
class Ingress:
    def __init__(self, settings: Settings, worker: DeploymentHandle) -> None:
        log_to_stderr()
        self._settings = settings
        self._backend = LinkedBackend(ServeWorkers(worker, settings.workers.replicas))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._settings, self._backend)

    async def __del__(self) -> None:
        await self._backend.close()
