"""The replica that speaks the wire protocols."""

import asyncio
import gc
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from parley.app.front import Front
from parley.app.settings import Settings
from parley.deployments import draining, ray_compat
from parley.deployments.directory.actor import ActorTransport
from parley.deployments.directory.client import DirectoryClient
from parley.deployments.directory.peers import Peers
from parley.deployments.handle import HandleMethods
from parley.deployments.http_server import configure_uvicorn, use_websocket_protocol
from parley.deployments.link.client import LinkedWorkers
from parley.deployments.link.roster import OtherVersionError
from parley.deployments.link.wire import Grant
from parley.deployments.logs import log_to_stderr, logging_failure
from parley.deployments.ports import Ports
from parley.deployments.target import Target
from parley.deployments.websocket_server import ShortcutProtocol
from parley.engines.types import WorkerStatus

STATUS_SECONDS = 3


class ServeCluster:
    def __init__(self, settings: Settings, handles: dict[str, DeploymentHandle]) -> None:
        self._settings = settings
        self._handles = handles
        self._grants = {pool: handle.options(method_name="grant") for pool, handle in handles.items()}
        self._target = Target(settings)

    def workers(self, model: str) -> list[str]:
        return ray_compat.running_replicas(self._grants[self._settings.model(model).pool])

    async def grant(self, model: str, worker: str) -> Grant:
        response = self._grants[self._settings.model(model).pool].remote(worker)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except Exception as error:
            if ray_compat.NO_SUCH_METHOD in str(error):  # Ray wraps it in several ways, all of which keep its text
                raise OtherVersionError from None
            raise

    async def status(self) -> list[WorkerStatus]:
        pools = await asyncio.gather(*map(_status_of_pool, self._handles.values()))
        return [answer for answers in pools for answer in answers if isinstance(answer, WorkerStatus)]

    def serves(self, model: str) -> bool:
        return self._target.serves(model)

    async def kill(self, grant: Grant) -> None:
        """Serve itself takes far longer to give up on a frozen replica, which holds its GPU meanwhile."""
        with suppress(ValueError):  # another ingress was quicker
            await asyncio.to_thread(lambda: ray.kill(ray.get_actor(grant.actor)))


async def _status_of_pool(handle: DeploymentHandle) -> list[Any]:
    """Each with its own timeout, which the public way has not: a frozen worker must not hide the others."""
    try:
        results = await asyncio.wait_for(ray_compat.broadcast(handle, "status"), STATUS_SECONDS)
    except (TimeoutError, RayServeException):
        return []
    answers = (asyncio.wait_for(result.get_async(), STATUS_SECONDS) for result in results)
    return await asyncio.gather(*answers, return_exceptions=True)


@serve.ingress()
class Ingress(HandleMethods):
    async def __init__(self, settings: Settings, workers: dict[str, DeploymentHandle]) -> None:  # type: ignore[misc]
        log_to_stderr()
        configure_uvicorn()
        use_websocket_protocol(ShortcutProtocol)
        application = serve.get_replica_context().app_name
        self._workers = LinkedWorkers(ServeCluster(settings, workers))
        self._peers = Peers(ray.util.get_node_ip_address())
        await self._peers.start()
        self._directory = DirectoryClient(ActorTransport(application), self._peers)
        front = Front(settings, self._workers, self._directory)
        context = ray.get_runtime_context()
        self._ports = Ports(Path(context.get_temp_dir(), context.get_session_name(), "parley-ports"), application)
        with logging_failure("An ingress cannot start"):
            async with self._ports.claim(settings):
                await front.listen()
        self._front = front
        self.answer_handles_with(front.http)
        ray_compat.before_direct_requests(front.door.turns_away)
        draining.when_draining(self._drain)
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._front.http

    async def _drain(self) -> None:
        self._front.drain()
        self._ports.release()
        while not await draining.application_is_ending():  # noqa: ASYNC110
            await asyncio.sleep(1)
        await self._front.stop()

    async def __del__(self) -> None:
        if hasattr(self, "_front"):
            await self._front.leave()  # Serve counts neither gRPC's calls, nor a sequence between two of its chunks
        await self._directory.leave()
        await self._peers.close()
        await self._workers.close()
