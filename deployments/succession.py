"""In an update, a new ingress takes over only once workers have its models.

So the server stays ready while a model is added, and an update whose workers cannot start changes nothing for clients.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from parley.app.backend import Workers
from parley.app.directory import Directory, Topic, ask_all

POLL_SECONDS = 0.25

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
            others = [each for each in await ask_all(self._directory, INCUMBENT, None) if each]
            running = {(status.pool, status.fingerprint) for status in await workers.status()}
            is_update = any(each.fingerprints != self._fingerprints for each in others)
            if not is_update or running.issuperset(self._fingerprints.items()):
                return {pool for each in others for pool in each.loaded_pools}
            await asyncio.sleep(POLL_SECONDS)

    async def _answer(self, _: None) -> Incumbent | None:
        return Incumbent(self._fingerprints, self._loaded_pools()) if self.is_serving else None
