"""The replica that speaks the wire protocols."""

import asyncio
import gc
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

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
from parley.deployments.succession import Fingerprints, Succession
from parley.deployments.target import Target
from parley.deployments.websocket_server import ShortcutProtocol
from parley.engines.types import WorkerStatus

STATUS_SECONDS = 3
STATUS_RETRY_SECONDS = 0.1
SUCCESSOR_SECONDS = 3
LOADING_POLL_SECONDS = 0.25


class ServeCluster:
    def __init__(self, settings: Settings, handles: dict[str, DeploymentHandle]) -> None:
        self._settings = settings
        self._handles = handles
        self._grants = {pool: handle.options(method_name="grant") for pool, handle in handles.items()}
        self._target = Target(settings)
        self._loaded_pools: set[str] = set()

    def workers(self, model: str) -> list[str]:
        return ray_compat.running_replicas(self._grants[self._settings.model(model).pool])

    def loaded_pools(self) -> set[str]:
        """Those that have had a worker, as far as this ingress knows. It may be added to."""
        self._loaded_pools |= {pool for pool, handle in self._grants.items() if ray_compat.running_replicas(handle)}
        return self._loaded_pools

    async def watch_loading(self) -> None:
        """Or a pool whose first worker came and went between two requests would seem to be loading still."""
        while self.loaded_pools() != self._handles.keys():  # noqa: ASYNC110
            await asyncio.sleep(LOADING_POLL_SECONDS)

    def loading(self, model: str) -> list[str]:
        pool = self._settings.model(model).pool
        if pool in self._loaded_pools or pool in self.loaded_pools():
            return []
        return [name for name, each in self._settings.models.items() if each.pool not in self._loaded_pools]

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

    async def status(self, awaited: Collection[str] = ()) -> list[WorkerStatus]:
        patience = {self._settings.model(model).pool: SUCCESSOR_SECONDS for model in awaited}
        asks = (_status_of_pool(self._handles[pool], patience.get(pool, 0)) for pool in self.loaded_pools())
        return [status for statuses in await asyncio.gather(*asks) for status in statuses]

    def serves(self, model: str) -> bool:
        return self._target.serves(model)

    async def is_removed(self, model: str) -> bool:
        await self._target.refresh()
        return not self._target.serves(model)

    async def kill(self, grant: Grant) -> None:
        """Serve itself takes far longer to give up on a frozen replica, which holds its GPU meanwhile."""
        with suppress(ValueError):  # another ingress was quicker
            await asyncio.to_thread(lambda: ray.kill(ray.get_actor(grant.actor)))


async def _status_of_pool(handle: DeploymentHandle, patience: float) -> list[WorkerStatus]:
    """Serve stops an old worker before it tells us of the new one, so if none answers, it may be worth asking again."""
    deadline = time.monotonic() + patience
    try:
        while not (statuses := await _ask_each_worker(handle)) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(STATUS_RETRY_SECONDS)
    except (TimeoutError, RayServeException):  # Serve lists no worker
        return []
    return statuses


async def _ask_each_worker(handle: DeploymentHandle) -> list[WorkerStatus]:
    """Each with its own timeout, which the public way has not: a frozen worker must not hide the others."""
    results = await asyncio.wait_for(ray_compat.broadcast(handle, "status"), STATUS_SECONDS)
    calls = (asyncio.wait_for(result.get_async(), STATUS_SECONDS) for result in results)
    answers = await asyncio.gather(*calls, return_exceptions=True)
    return [answer for answer in answers if isinstance(answer, WorkerStatus)]


@serve.ingress()
class Ingress(HandleMethods):
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, workers: dict[str, DeploymentHandle], fingerprints: Fingerprints
    ) -> None:
        log_to_stderr()
        configure_uvicorn()
        use_websocket_protocol(ShortcutProtocol)
        application = serve.get_replica_context().app_name
        cluster = ServeCluster(settings, workers)
        self._workers = LinkedWorkers(cluster, len(settings.api_keys))
        self._peers = Peers(ray.util.get_node_ip_address())
        await self._peers.start()
        self._directory = DirectoryClient(ActorTransport(application), self._peers)
        self._succession = Succession(self._directory, fingerprints, cluster.loaded_pools)
        cluster.loaded_pools().update(await self._succession.wait_for_turn(self._workers))
        context = ray.get_runtime_context()
        self._ports = Ports(Path(context.get_temp_dir(), context.get_session_name(), "parley-ports"), application)
        with logging_failure("An ingress cannot start"):
            front = Front(settings, self._workers, self._directory, behind_serve=True)
            async with self._ports.claim(settings):
                await front.listen()
        self._front = front
        self._watching = asyncio.create_task(cluster.watch_loading())
        self.answer_handles_with(front.http)
        ray_compat.before_direct_requests(front.door.turns_away)
        draining.when_draining(self._drain)
        self._succession.is_serving = True
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._front.http

    async def _drain(self) -> None:
        self._succession.is_serving = False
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
