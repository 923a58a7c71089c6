"""What the newest configuration serves. A replaced ingress keeps an older one for as long as its calls last."""

import asyncio
import logging
import time

from ray import serve

from parley.app.settings import Settings
from parley.deployments import ray_compat

logger = logging.getLogger("parley")

FRESH_SECONDS = 1.0
READING_SECONDS = 3.0  # that readiness waits for one, since the controller is busiest during an update


class Target:
    def __init__(self, own: Settings) -> None:
        self._own = own
        self._newest = own
        self._replica = serve.get_replica_context()
        self._reading: asyncio.Task[None] | None = None
        self._read_at = 0.0

    def serves(self, model: str) -> bool:
        """Whether it has workers where this ingress looks for them. By the last reading, so nothing waits for Serve."""
        self._read_if_stale()
        known = self._own.model(model)
        return model in self._newest.names(known.task).values() and self._newest.model(model).pool == known.pool

    async def refresh(self) -> None:
        """Waits a moment for a fresh reading."""
        await asyncio.wait([self._read_if_stale()], timeout=READING_SECONDS)

    def _read_if_stale(self) -> asyncio.Task[None]:
        stale = time.monotonic() - self._read_at > FRESH_SECONDS
        if self._reading is None or (self._reading.done() and stale):
            self._reading = asyncio.create_task(asyncio.to_thread(self._read))
        return self._reading

    def _read(self) -> None:
        try:
            self._newest = ray_compat.newest_init_args(self._replica.deployment, self._replica.app_name)[0]
        except Exception as error:  # then the last one stands
            logger.warning("Serve does not tell its newest configuration: %r", error)
        self._read_at = time.monotonic()
