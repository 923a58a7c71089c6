"""`/metrics`: any ingress answers for the whole deployment."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, cast

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from parley.app.backend import Workers
from parley.app.directory import Directory, Topic, ask_all
from parley.app.metrics.ingress import Metrics
from parley.app.metrics.usage import KEY_LABEL
from parley.app.settings import Settings
from parley.app.tasks import TASKS
from parley.engines.types import WorkerStatus

Samples = list[tuple[str, dict[str, str], float]]
Families = list[tuple[str, str, str, Samples]]  # each with its name, description and type
FAMILIES = Topic[None, Families]("metrics", type(None), Families)
Estate = list[tuple[float, Families]]  # the last counters of ingresses that have left, with the seconds to keep them
LAST_USAGE = Topic[Estate, None]("last usage", Estate, type(None))
INHERITED_SECONDS = 600.0

LOAD_GAUGES = (  # each with its description, and its field of `Load`
    ("batch_size", "Replies, beams or clips that are being computed together.", "batch"),
    ("kv_blocks_in_use", "Blocks that requests hold; those kept only as prefix cache are not.", "blocks_in_use"),
    ("kv_blocks", "Blocks in the cache.", "blocks"),
)


class Scrape:
    def __init__(
        self, settings: Settings, workers: Workers, directory: Directory, metrics: Metrics, refresh: Callable[[], None]
    ) -> None:
        """`refresh` brings gauges up to date."""
        self._settings = settings
        self._workers = workers
        self._directory = directory
        self._metrics = metrics
        self._refresh = refresh
        self._keys = {key.tenant: key for key in settings.api_keys}
        # Series stay apart by ingress, so that one's restart is an ordinary reset and no drop in a sum.
        self._ingress = {"ingress": secrets.token_hex(4)}
        self._inherited: list[tuple[float, Families]] = []  # each with the time at which it is dropped
        directory.answer(FAMILIES, self._families)
        directory.answer(LAST_USAGE, self._inherit)

    def routes(self, tenant_of: Callable[[Request], str | None]) -> APIRouter:
        """`tenant_of` gives None where the operator asks, who sees all."""
        router = APIRouter(tags=["Health"])

        @router.get("/metrics", response_class=Response)
        async def scrape(http: Request) -> Response:
            """Prometheus text. Of the counters of usage, a key sees its own."""
            key = self._keys.get(tenant_of(http) or "")
            only_key = key.name if key and not key.sees_all_usage else None
            everyone, statuses = await asyncio.gather(ask_all(self._directory, FAMILIES, None), self._workers.status())
            families = [*_merged(everyone, only_key), *_of_workers(self._settings, statuses)]
            text = generate_latest(cast(Any, SimpleNamespace(collect=lambda: families)))
            return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

        return router

    async def hand_on_usage(self) -> None:
        """As this ingress leaves. What it has done since the last scrape would otherwise never be billed."""
        families = [
            (name, description, kind, [sample for sample in samples if KEY_LABEL in sample[1]])
            for name, description, kind, samples in self._own()
        ]
        now = time.monotonic()
        estate = [(INHERITED_SECONDS, families), *((until - now, each) for until, each in self._inherited)]
        await ask_all(self._directory, LAST_USAGE, estate)

    async def _inherit(self, estate: Estate) -> None:
        now = time.monotonic()
        kept = [(until, each) for until, each in self._inherited if until > now]
        known = [each for _, each in kept]
        self._inherited = kept + [(now + seconds, each) for seconds, each in estate if each not in known]

    async def _families(self, _: None) -> Families:
        now = time.monotonic()
        return self._own() + [family for until, each in self._inherited if until > now for family in each]

    def _own(self) -> Families:
        self._refresh()
        collected = self._metrics.registry.collect()
        return [(each.name, each.documentation, each.type, _samples(each, self._ingress)) for each in collected]


def _samples(family: Metric, labels: dict[str, str]) -> Samples:
    return [
        (sample.name, sample.labels | labels, float(sample.value))
        for sample in family.samples
        if not sample.name.endswith("_created")
    ]


def _merged(everyone: list[Families], only_key: str | None) -> Iterable[Metric]:
    merged: dict[str, Metric] = {}
    seen = set()  # every ingress has inherited the same series
    for name, description, kind, samples in itertools.chain.from_iterable(everyone):
        for sample_name, labels, value in samples:
            series = (sample_name, *labels.items())
            is_visible = only_key is None or labels.get(KEY_LABEL, only_key) == only_key
            if is_visible and series not in seen:
                seen.add(series)
                merged.setdefault(name, Metric(name, description, kind)).add_sample(sample_name, labels, value)
    return merged.values()


def _of_workers(settings: Settings, statuses: list[WorkerStatus]) -> Iterator[Metric]:
    ready = GaugeMetricFamily("parley_workers", "Workers that answer for the model.", labels=["model"])
    for model in settings.models:
        ready.add_metric([model], sum(model in worker.models for worker in statuses))
    yield ready

    for task in TASKS.values():
        jobs = GaugeMetricFamily(f"parley_{task.jobs_name}", task.jobs_help, labels=["pool", "worker"])
        for worker in statuses:
            jobs.add_metric([worker.pool, worker.name], worker.jobs.get(task.jobs_name, 0))
        yield jobs

    description = "Time in which the compute thread worked."
    busy = CounterMetricFamily("parley_busy_seconds", description, labels=["pool", "worker"])
    for worker in statuses:
        busy.add_metric([worker.pool, worker.name], worker.busy_seconds)
    yield busy

    for name, description, field in LOAD_GAUGES:
        gauge = GaugeMetricFamily(f"parley_{name}", description, labels=["model", "worker"])
        for worker in statuses:
            for model in worker.loads.keys() & settings.models.keys():
                gauge.add_metric([model, worker.name], getattr(worker.loads[model], field))
        yield gauge
