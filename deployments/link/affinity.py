"""Sends a job to the worker that has its prefix in the cache, as far as this ingress has seen.

A history that only one client extends is worth some wait. A prefix that many share is not: it is read once more, and
then two workers have it.
"""

import random
from collections import OrderedDict
from dataclasses import dataclass
from weakref import ref

from parley.app.tasks.task import Prefixes
from parley.deployments.link.attempts import Link

MAX_REMEMBERED = 65536
# How many more jobs than the least loaded a worker may have, and still be preferred.
SPARE_JOBS = 8  # for a history
SPARE_SHARE = 0.5  # of the least loaded one's, if that is more
SPARE_JOBS_BESIDE_IDLE = 3
SPARE_JOBS_FOR_SHARED = 1


@dataclass(slots=True)
class _Entry:
    holders: tuple[ref[Link], ...]
    is_tip: bool  # a prompt ended here, and none has gone on from it yet

    def among(self, links: list[Link]) -> list[Link]:
        return [link for holder in self.holders if (link := holder()) and link in links]


class Affinity:
    def __init__(self) -> None:
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # least recently used first

    def choose(self, prefixes: Prefixes, links: list[Link]) -> Link:
        idlest = _idlest(links)
        longest = next((key for key in reversed(prefixes.chain) if self._holders(key, links)), None)
        is_extended = longest is not None and self._entries[longest].is_tip and longest != prefixes.chain[-1]
        own = self._holders(longest if is_extended else prefixes.name, links)
        spare = max(SPARE_JOBS, SPARE_SHARE * idlest.load) if idlest.load else SPARE_JOBS_BESIDE_IDLE
        for holders, spare_jobs in ((own, spare), (self._holders(longest, links), SPARE_JOBS_FOR_SHARED)):
            if holders and (best := _idlest(holders)).load - idlest.load <= spare_jobs:
                return best
        return idlest

    def remember(self, prefixes: Prefixes, link: Link) -> None:
        for key in prefixes.chain:
            earlier = self._entries.get(key, _Entry((), is_tip=True))
            others = (holder for holder in earlier.holders if holder() not in (None, link))
            self._put(key, _Entry((*others, ref(link)), is_tip=earlier.is_tip and key == prefixes.chain[-1]))
        if prefixes.name is not None:
            self._put(prefixes.name, _Entry((ref(link),), is_tip=False))

    def _holders(self, key: int | None, links: list[Link]) -> list[Link]:
        return self._entries[key].among(links) if key is not None and key in self._entries else []

    def _put(self, key: int, entry: _Entry) -> None:
        self._entries[key] = entry
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_REMEMBERED:
            self._entries.popitem(last=False)


def _idlest(links: list[Link]) -> Link:
    return min(links, key=lambda link: (link.load, random.random()))
