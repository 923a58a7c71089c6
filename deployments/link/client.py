"""The ingress's end: finds each job a place, on the worker that has its prefix or else the least loaded."""

from collections.abc import Collection
from dataclasses import replace

from parley.app.backend import Terms, Work
from parley.app.tasks import task_of
from parley.app.tasks.task import Prefixes
from parley.deployments.link.affinity import Affinity
from parley.deployments.link.attempts import Link, LinkAttempt
from parley.deployments.link.roster import MAX_RETRY_SECONDS, MIN_RETRY_SECONDS, Cluster, Roster
from parley.deployments.link.wire import IN_QUARANTINE, LINK_VERSION, NOT_NOW, OTHER_VERSION, OTHER_WEIGHTS, Ask
from parley.engines.types import Code, Failure, ParleyError, WorkerStatus


class LinkedWorkers:
    def __init__(self, cluster: Cluster, key_count: int = 0) -> None:
        self._key_count = key_count
        self._cluster = cluster
        self._roster = Roster(cluster)
        self._affinity = Affinity()

    async def place(
        self, label: str, request: Work, terms: Terms, weights: str | None, max_group_size: int
    ) -> LinkAttempt:
        if loading := self._cluster.loading(request.model):
            raise ParleyError(Code.UNAVAILABLE, f"The server is starting, and is still loading {', '.join(loading)}.")
        task = task_of(request)
        language = task.language(request)
        live = task.asks_as_live(request)
        background = task.is_background(request)
        ask = Ask(request.model, task.name, terms, language, request.tenant, weights, max_group_size, live, background)
        ask = replace(ask, key_count=self._key_count)
        prefixes = task.prefixes(request)
        pause = MIN_RETRY_SECONDS
        while True:
            if attempt := await self._ask_around(label, ask, prefixes):
                return attempt
            if not self._cluster.serves(ask.model):
                problem = f"An update of the server has removed or moved model {ask.model!r}."
                raise ParleyError(Code.UNKNOWN_MODEL, problem)
            await self._roster.wait(ask.model, pause)
            pause = min(1.5 * pause, MAX_RETRY_SECONDS)

    async def status(self, awaited: Collection[str] = ()) -> list[WorkerStatus]:
        """Workers of another version are left out, since they would take no work from here."""
        return [status for status in await self._cluster.status(awaited) if status.link_version == LINK_VERSION]

    async def is_removed(self, model: str) -> bool:
        return await self._cluster.is_removed(model)

    async def close(self) -> None:
        await self._roster.close()

    async def _ask_around(self, label: str, ask: Ask, prefixes: Prefixes) -> LinkAttempt | None:
        """None if no worker takes it now, and waiting may help."""
        contacts = await self._roster.contacts(ask.model)
        refusals: dict[Link, Failure] = {}
        while True:
            links = [contact.link for contact in contacts if contact.link and contact.link not in refusals]
            if not links:
                # It waits for a quarantine to end only if no other worker takes it.
                links = [link for link, refusal in refusals.items() if refusal == IN_QUARANTINE]
                ask = replace(ask, patient=True)
            if not links:
                break
            link = self._affinity.choose(prefixes, links)
            answer = await link.ask(label, ask)
            if isinstance(answer, LinkAttempt):
                self._affinity.remember(prefixes, link)
                return answer
            if answer.code not in (Code.OVERLOADED, Code.UNAVAILABLE):  # no other worker would answer differently
                raise ParleyError(answer.code, answer.message)
            refusals[link] = answer
        absences = [contact.absence for contact in contacts if not contact.link]
        if final := _final([*refusals.values(), *absences]):
            raise ParleyError(final.code, final.message)
        return None


def _final(refusals: Collection[Failure]) -> Failure | None:
    """Of the refusals of all workers, the one to end the search with. None if waiting may help."""
    for refusal in refusals:
        if refusal.code == Code.OVERLOADED:
            return refusal
    if NOT_NOW not in refusals:
        for lasting in (OTHER_WEIGHTS, OTHER_VERSION):
            if lasting in refusals:
                return lasting
    return None
