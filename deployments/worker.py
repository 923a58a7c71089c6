"""The replica that owns a device and runs the engines."""

import gc
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

import ray
from ray import serve

from app.settings import Settings
from deployments.link.wire import Grant
from deployments.logs import log_to_stderr
from deployments.placement import Placement
from engines.types import Failure, Task, WorkerStatus


class Worker:
    async def __init__(self, settings: Settings, pool: str, placement: Placement) -> None:  # type: ignore[misc]
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # Imported here, so that only workers load torch.
        from deployments.link.server import LinkServer
        from engines import devices
        from engines.host import Host

        log_to_stderr()
        os.environ["OMP_NUM_THREADS"] = str(placement.threads)  # Ray has set it to 1, and vLLM's processes inherit it
        self._pool = pool
        self._host = Host(
            devices.choose(settings.used_pools[pool].device if placement.gpus else "cpu"), placement.threads
        )
        await self._host.load(settings.specs(pool))  # Serve checks health only after this, however long it takes
        self._link = LinkServer(self._host, settings.limits)
        await self._link.listen(ray.util.get_node_ip_address())
        gc.freeze()  # a full collection over all that torch and transformers import would stall live speech

    async def lease(self, job: str, task: Task) -> AsyncIterator[Grant | Failure]:
        async with aclosing(self._link.lease(job, task)) as lease:
            async for answer in lease:
                yield answer

    async def status(self) -> WorkerStatus:
        return replace(
            self._link.status(serve.get_replica_context().replica_id.unique_id),
            pool=self._pool,
            node=ray.get_runtime_context().get_node_id()[:12],
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if ray.get_gpu_ids() else [],
        )

    async def check_health(self) -> None:
        self._host.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_host"):
            await self._host.close()
