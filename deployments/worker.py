"""The replica that owns a device and runs the engines."""

import gc
import os
from dataclasses import replace

import ray
from ray import serve

from parley.app.settings import Settings
from parley.deployments import draining, ray_compat
from parley.deployments.link.wire import Grant
from parley.deployments.logs import log_to_stderr, logging_failure
from parley.deployments.placement import Placement
from parley.engines.types import WorkerStatus


class Worker:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, pool: str, placement: Placement, drain_seconds: float, parley_fingerprint: str
    ) -> None:
        """Whatever it reads of the settings must be in the fingerprint, or a change of that would not reach it."""
        self._fingerprint = parley_fingerprint
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # Imported here, so that only workers load torch.
        from parley.deployments.link.server import LinkServer
        from parley.engines.host import Host
        from parley.engines.runtime import devices

        log_to_stderr()
        os.environ["OMP_NUM_THREADS"] = str(placement.threads)  # Ray has set it to 1
        self._pool = pool
        self._autoscale = settings.used_pools[pool].autoscale
        self._drain_seconds = drain_seconds
        with logging_failure("A worker cannot start"):
            device = devices.choose(settings.used_pools[pool].device if placement.gpus else "cpu")
            self._host = Host(device, placement.threads)
            await self._host.load(settings.specs(pool))  # Serve checks health only after this, however long it takes
        name = serve.get_replica_context().replica_id.unique_id
        self._link = LinkServer(self._host, settings, name)
        await self._link.listen(ray.util.get_node_ip_address())
        self._actor = ray.get_runtime_context().get_actor_name()
        draining.when_draining(self._drain)
        gc.freeze()  # a full collection over all that torch and transformers import would stall live speech

    async def grant(self, _worker: str) -> Grant:
        """The argument is for the router."""
        return replace(self._link.grant, actor=self._actor)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Jobs make no calls through Serve, so this takes the place of its own count."""
        target = self._autoscale.target if self._autoscale else 0
        return {ray_compat.ONGOING_REQUESTS: self._link.demand(target)}

    async def status(self) -> WorkerStatus:
        return replace(
            self._link.status(),
            pool=self._pool,
            fingerprint=self._fingerprint,
            node=ray.get_runtime_context().get_node_id()[:12],
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if ray.get_gpu_ids() else [],
        )

    async def check_health(self) -> None:
        self._link.check_health()

    async def _drain(self) -> None:
        if not await draining.application_is_ending():  # or there is nowhere to go, and the ingresses end the work
            self._link.drain(self._drain_seconds)

    async def __del__(self) -> None:
        if hasattr(self, "_actor"):
            await self._link.close()  # Serve does not know of its jobs, but waits for this
        if hasattr(self, "_host"):
            await self._host.close()
