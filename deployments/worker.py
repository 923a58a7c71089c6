"""The replica that owns a device and runs the engines."""

import gc
from collections.abc import AsyncIterator
from contextlib import aclosing

import ray
from ray import serve

from app.settings import Settings
from deployments.link.wire import Grant
from deployments.logs import log_to_stderr
from engines.types import Failure, Task, WorkerStatus


class Worker:
    async def __init__(self, settings: Settings, device: str, threads: int) -> None:  # type: ignore[misc]
        # Imported here, so that only workers load torch.
        from deployments.link.server import LinkServer
        from engines.host import Host

        log_to_stderr()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._host = Host(device, threads)
        await self._host.load(settings.specs)  # Serve checks health only after this, however long it takes
        self._link = LinkServer(self._host, settings.limits)
        await self._link.listen(ray.util.get_node_ip_address())
        gc.freeze()  # a full collection over all that torch and transformers import would stall live speech

    async def lease(self, job: str, task: Task) -> AsyncIterator[Grant | Failure]:
        async with aclosing(self._link.lease(job, task)) as lease:
            async for answer in lease:
                yield answer

    async def status(self) -> WorkerStatus:
        return self._link.status(self._name)

    async def check_health(self) -> None:
        self._host.check_health()
