"""In an update, a new ingress takes over only once workers have its models.

So the server stays ready while a model is added, and an update whose workers cannot start changes nothing for clients.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from ray import serve

from parley.app.backend import Workers
from parley.app.directory import Directory, Topic, ask_all

POLL_SECONDS = 0.5

Fingerprints = dict[str, str]  # of the workers that an ingress was built for, by pool


class Incumbent(NamedTuple):
    fingerprints: Fingerprints
    loaded_pools: set[str]  # that have had a worker


INCUMBENT = Topic[None, Incumbent | None]("incumbent", type(None), Incumbent | None)


class Succession:
    def __init__(self, directory: Directory, fingerprints: Fingerprints, loaded_pools: Callable[[], set[str]]) -> None:
        self.is_serving = False  # this ingress has started, and is not draining
        self._directory = directory
        self._fingerprints = fingerprints
        self._loaded_pools = loaded_pools
        directory.answer(INCUMBENT, self._answer)

    async def wait_for_turn(self, workers: Workers) -> set[str]:
        """Returns the pools that the other ingresses have seen loaded. Work for those waits, and is not refused."""
        while True:
            running = {(status.pool, status.fingerprint) for status in await workers.status()}
            if running.issuperset(self._fingerprints.items()) or await _is_alone():
                return set()
            # With the same workers there is nothing to wait for, and keys can change while a pool is down.
            others = [each for each in await ask_all(self._directory, INCUMBENT, None) if each]
            if others and all(each.fingerprints == self._fingerprints for each in others):
                return {pool for each in others for pool in each.loaded_pools}
            await asyncio.sleep(POLL_SECONDS)

    async def _answer(self, _: None) -> Incumbent | None:
        return Incumbent(self._fingerprints, self._loaded_pools()) if self.is_serving else None


async def _is_alone() -> bool:
    """By Serve's word, since on a busy machine an ingress that does not answer may well be there."""
    replica = serve.get_replica_context()
    status = await asyncio.to_thread(serve.status)
    application = status.applications.get(replica.app_name)
    deployment = application.deployments.get(replica.deployment) if application else None
    # While Serve builds another configuration, as when a reload goes back, it lists no deployments at all.
    return deployment is not None and not deployment.replica_states.get("RUNNING")
