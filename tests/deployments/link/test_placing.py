"""Which worker gets a job, and what is held for it, over real links to engines that compute nothing."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from parley.app.backend import Leaving, Lost, Terms
from parley.app.settings import Settings, tenant_of
from parley.deployments.link import client, roster
from parley.deployments.link import server as link_server
from parley.deployments.link.client import LinkedWorkers
from parley.engines.speech.types import SpeechRequest
from parley.engines.text.types import Output, TextRequest, Usage
from parley.engines.types import Code, Load, ParleyError
from tests.support.local import POLL_SECONDS, LocalCluster

MODELS = {"llm": {"task": "generate", "source": "none"}, "asr": {"task": "transcribe", "source": "none"}}
TEXT = TextRequest("llm", "a")


class Engine:
    path = "none"

    def __init__(self):
        self.load = Load()
        self.jobs = set()

    def start(self, job, request):
        self.jobs.add(job)

    def cancel(self, job):
        self.jobs.discard(job)


class Host:
    device = "cpu"
    blocks_in_use = 0
    compute = SimpleNamespace(has_heartbeat=lambda: True, busy_seconds=0)

    def __init__(self):
        self.engines = {name: Engine() for name in MODELS}
        self.weights = dict.fromkeys(MODELS, "same")

    def check_health(self):
        return self.engines

    async def close(self):
        pass


class Cluster(LocalCluster):
    def __init__(self):
        super().__init__(None, 0)
        self.ingresses = []

    async def add(self, **args):
        link = link_server.LinkServer(Host(), Settings.read({"models": MODELS} | args), f"w{next(self._numbers)}")
        await link.listen("127.0.0.1")
        self.links.append(link)
        return link

    def ingress(self, key_count=0):
        self.ingresses.append(LinkedWorkers(self, key_count))
        return self.ingresses[-1]

    def loads(self):
        return [link.open_jobs for link in self.links]


@pytest.fixture
async def cluster(monkeypatch):
    monkeypatch.setattr(roster, "MEETING_SECONDS", 60)  # however busy the machine is
    cluster = Cluster()
    yield cluster
    for ingress in cluster.ingresses:
        await ingress.close()
    await cluster.close()


async def until(check):
    async with asyncio.timeout(60):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)


async def place(ingress, request=TEXT, terms=Terms.NEW):
    async with asyncio.timeout(60):
        return await ingress.place("job", request, terms, None, 1)


async def admitted(ingress, request=TEXT, terms=Terms.NEW):
    try:
        return await place(ingress, request, terms)
    except ParleyError as error:
        assert error.failure.code == Code.OVERLOADED
        return None


def links_of(ingress):
    return [contact.link for contact in ingress._roster._contacts.values() if contact.link]


async def test_jobs_that_come_at_once_are_spread_evenly_for_one_call_to_each_worker(cluster):
    for _ in range(3):
        await cluster.add()
    ingress = cluster.ingress()
    await asyncio.gather(*(place(ingress) for _ in range(300)))
    assert (cluster.loads(), cluster.grants) == ([100, 100, 100], 3)


async def test_a_new_worker_gets_the_work_of_every_ingress_until_it_has_caught_up(cluster):
    await cluster.add()
    old, new = cluster.ingress(), cluster.ingress()
    for _ in range(10):
        await place(old)
    await cluster.add()
    for ingress in [old, new] * 4:
        await place(ingress)
    assert cluster.loads() == [10, 8]


async def test_an_ingress_hears_when_the_jobs_of_another_have_ended(cluster):
    await cluster.add()
    gone, staying = cluster.ingress(), cluster.ingress()
    for _ in range(10):
        await place(gone)
    await cluster.add()
    for _ in range(5):
        await place(staying)
    await gone.close()
    await until(lambda: sorted(link.load for link in links_of(staying)) == [0, 5])
    for _ in range(5):
        await place(staying)
    assert cluster.loads() == [5, 5]


async def test_a_job_that_waits_takes_a_new_worker_without_sitting_out_its_pause(cluster, monkeypatch):
    monkeypatch.setattr(client, "MIN_RETRY_SECONDS", 3600)
    ingress = cluster.ingress()
    waiting = asyncio.create_task(place(ingress))
    await until(lambda: ingress._roster._awaited.total())
    await cluster.add()
    await waiting
    await until(ingress._roster._watching.done)  # and then nothing polls


async def test_a_new_worker_that_never_answers_holds_nothing_up(cluster, monkeypatch):
    ingress = cluster.ingress()
    await cluster.add()
    await place(ingress)
    await cluster.add()
    monkeypatch.setattr(roster, "MEETING_SECONDS", 0.01)
    monkeypatch.setattr(roster, "GRANT_SECONDS", 3600)
    monkeypatch.setattr(cluster, "grant", lambda *_: asyncio.Event().wait())
    await place(ingress)
    assert cluster.loads() == [2, 0]


async def test_a_link_that_broke_is_opened_again_and_a_worker_that_went_is_forgotten(cluster):
    ingress = cluster.ingress()
    first = await cluster.add()
    events = []
    (await place(ingress)).begin(TEXT, events.append)
    for connection in first._listener._server.connections:
        connection.transport.abort()
    await until(lambda: events == [Lost.DIED] and cluster.loads() == [0])
    await place(ingress)
    assert cluster.loads() == [1]

    await cluster.remove(first)
    await until(lambda: not ingress._roster._tasks)
    second = await cluster.add()
    await place(ingress)
    assert list(ingress._roster._contacts) == [second._name]


async def test_a_worker_whose_compute_thread_has_died_passes_the_job_on(cluster, monkeypatch):
    ingress = cluster.ingress()
    await cluster.add()
    await place(ingress)
    dead = await cluster.add()
    monkeypatch.setattr(dead._host, "check_health", lambda: 1 / 0)
    await place(ingress)
    assert cluster.loads() == [2, 0]


async def test_a_worker_keeps_places_for_each_key_whichever_ingresses_ask(cluster):
    async def got_in(key, terms=Terms.NEW):
        return bool(await admitted(next(turns), TextRequest("llm", "a", tenant=tenant_of(key)), terms))

    await cluster.add(limits={"requests": 8})
    for _ in range(2):  # the second time, all has been given back
        turns = iter([cluster.ingress(key_count=2), cluster.ingress(key_count=2)] * 6)
        assert [await got_in("greedy") for _ in range(8)] == [True] * 7 + [False]
        assert [await got_in("modest") for _ in range(2)] == [True, False]
        assert await got_in("greedy", Terms.MOVED)
        for ingress in cluster.ingresses:
            await ingress.close()
        await until(lambda: cluster.loads() == [0])


async def test_a_live_caller_passes_over_a_worker_that_lags(cluster):
    ingress = cluster.ingress()
    call = SpeechRequest(model="asr", correlation_id="call")
    workers = [await cluster.add(), await cluster.add()]
    workers[0]._host.engines["asr"].load = Load(lagging=True)
    for _ in range(3):
        await place(ingress, call)
    assert cluster.loads() == [0, 3]
    workers[1]._host.engines["asr"].load = Load(lagging=True)
    assert not await admitted(ingress, call)
    assert await admitted(ingress, call, Terms.MOVED)


async def test_work_waits_for_a_quarantine_only_if_no_other_worker_takes_it(cluster):
    ingress = cluster.ingress()
    isolating = await cluster.add()
    suspect = await place(ingress, terms=Terms.QUARANTINE)
    await cluster.add(limits={"requests": 3})
    for _ in range(3):
        await place(ingress)
    waiting = asyncio.create_task(place(ingress))
    await until(lambda: any(each.waiting for each in isolating._ingresses))
    assert cluster.loads() == [1, 3]
    suspect.close()
    assert (await waiting).group_size is None and cluster.loads() == [1, 3]


async def test_a_drain_that_begins_just_after_an_admission_reaches_the_job(cluster):
    worker = await cluster.add()
    attempt = await place(cluster.ingress())
    worker.drain(3600)
    await until(lambda: attempt._leaving)
    events = []
    attempt.begin(TEXT, events.append)
    assert events == [Leaving()]


async def test_a_worker_stops_only_after_its_last_ending_is_out_and_waits_for_no_idle_link(cluster):
    worker = await cluster.add()
    (await place(cluster.ingress())).close()
    events = []
    (await place(cluster.ingress())).begin(TEXT, events.append)
    await until(lambda: worker._host.engines["llm"].jobs and worker.open_jobs == 1)
    closing = asyncio.create_task(worker.close())
    (job,) = worker._places
    await asyncio.sleep(0.05)
    ending = Output([], Usage(1), starts_thinking=False)
    burden = [Output([])] * 20_000  # several frames
    worker._forward([(job, event) for event in (*burden, ending)])
    await asyncio.wait_for(closing, 60)
    await until(lambda: len(events) > len(burden) or Lost.DIED in events)
    assert events == [*burden, ending]


@pytest.mark.parametrize("seed", range(8))
async def test_the_counts_agree_whatever_is_cancelled_and_whoever_dies(cluster, seed):
    draw = random.Random(seed)
    limit = 6
    for _ in range(2):
        await cluster.add(limits={"requests": limit})
    ingresses = [cluster.ingress() for _ in range(3)]
    jobs = []
    outcomes = Counter()

    async def run(ingress, terms):
        attempt = await admitted(ingress, terms=terms)
        outcomes["admitted" if attempt else "refused"] += 1
        if attempt:
            try:
                attempt.begin(TEXT, lambda _event: None)
                await asyncio.Event().wait()
            finally:
                attempt.close()

    for step in range(400):
        chance = draw.random()
        if chance < 0.65:
            suspect = step > 200 and draw.random() < 0.2
            ingress = draw.choice(ingresses)
            jobs.append((ingress, asyncio.create_task(run(ingress, Terms.QUARANTINE if suspect else Terms.NEW))))
        elif chance < 0.97 and jobs:
            jobs.pop(draw.choice([-1, draw.randrange(len(jobs))]))[1].cancel()
        elif chance < 0.985:
            dead = ingresses.pop(draw.randrange(3))
            for task in [task for ingress, task in jobs if ingress is dead]:
                task.cancel()
            await dead.close()
            ingresses.append(cluster.ingress())
        else:
            cluster.remove(draw.choice(cluster.links))
            await cluster.add(limits={"requests": limit})
        for _ in range(draw.choice([0, 1, 2, 3, 20])):
            await asyncio.sleep(0)
        for worker in cluster.links:
            assert worker.status().jobs["requests"] == worker.open_jobs <= limit
            assert worker.open_jobs == sum(len(ingress.jobs) for ingress in worker._ingresses)

    for _, task in jobs:
        task.cancel()
    endings = await asyncio.gather(*(task for _, task in jobs), return_exceptions=True)
    assert not [ending for ending in endings if isinstance(ending, Exception)]
    await until(lambda: cluster.loads() == [0, 0] and not any(worker._quarantine.active for worker in cluster.links))
    await until(lambda: not any(ingress.waiting for worker in cluster.links for ingress in worker._ingresses))
    assert not any(worker._host.engines["llm"].jobs for worker in cluster.links)
    assert not any(link.attempts for ingress in ingresses for link in links_of(ingress))
    assert outcomes["admitted"] > limit
