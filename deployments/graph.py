"""Turns settings into a Serve application that fits the cluster."""

import os
from typing import Any

import ray
from ray import serve
from ray.serve.config import DeploymentActorConfig

from app.settings import DEFAULT_POOL, Settings
from deployments import directory
from deployments.ingress import Ingress
from deployments.logs import log_to_stderr
from deployments.placement import Placement, place
from deployments.worker import Worker
from engines.types import SetupError

# Serve hangs or fails a call past a replica's `max_ongoing_requests`, so Parley's own refusals must come well before.
SPARE_CALLS = 1024


def read_settings(args: Any) -> Settings:
    if os.environ.get("PARLEY_API_KEYS"):
        raise SetupError("PARLEY_API_KEYS is set, but authentication is not available in this release.")
    return Settings.read(args)


def build(args: dict[str, Any]) -> serve.Application:
    log_to_stderr()
    settings = read_settings(args)
    jobs = settings.limits.requests + settings.limits.sequences
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    workers = {pool: _worker(settings, pool, placement, jobs) for pool, placement in place(settings, nodes).items()}
    shared = DeploymentActorConfig(
        name=directory.NAME, actor_class=ray.remote(directory.Directory), actor_options={"num_cpus": 0}
    )
    return serve.deployment(
        Ingress,
        num_replicas=settings.ingress.replicas,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=jobs * sum(pool.replicas for pool in settings.used_pools.values()) + SPARE_CALLS,
        max_constructor_retry_count=2,
        deployment_actors=[shared],
    ).bind(settings, workers)


def _worker(settings: Settings, name: str, placement: Placement, jobs: int) -> serve.Application:
    pool = settings.used_pools[name]
    kind = {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
    return serve.deployment(
        Worker,
        name="Worker" if name == DEFAULT_POOL else f"Worker-{name}",
        num_replicas=pool.replicas,
        # One actor, so its GPUs are on one node.
        ray_actor_options={"num_cpus": 0, "num_gpus": placement.gpus, **kind},
        max_ongoing_requests=jobs + SPARE_CALLS,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},  # it would cost more than the lease that it records
    ).bind(settings, name, placement)
