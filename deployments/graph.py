"""Turns settings into a Serve application that fits the cluster."""

import math
import os
from typing import Any

import ray
from ray import serve

from app.settings import Settings
from deployments.ingress import Ingress
from deployments.worker import Worker
from engines.types import SetupError

# Serve hangs or fails a call past a replica's `max_ongoing_requests`, so Parley's own refusals must come well before.
SPARE_CALLS = 1024


def read_settings(args: Any) -> Settings:
    if os.environ.get("PARLEY_API_KEYS"):
        raise SetupError("PARLEY_API_KEYS is set, but authentication is not available in this release.")
    return Settings.read(args)


def build(args: dict[str, Any]) -> serve.Application:
    settings = read_settings(args)
    workers, limits = settings.workers, settings.limits
    gpu = workers.device == "gpu" or (workers.device == "auto" and ray.cluster_resources().get("GPU", 0) > 0)
    jobs = limits.requests + limits.sequences
    quiet = {"enable_access_log": False}  # it would cost more than the lease that it records

    worker = serve.deployment(
        Worker,
        num_replicas=workers.replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(gpu)},
        max_ongoing_requests=jobs + SPARE_CALLS,
        max_constructor_retry_count=2,
        logging_config=quiet,
    ).bind(settings, "cuda" if gpu else "cpu", workers.threads or _share_of_cores(workers.replicas))
    return serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=jobs * workers.replicas + SPARE_CALLS,
    ).bind(settings, worker)


def _share_of_cores(replicas: int) -> int:
    """Serve spreads workers over the nodes, and those on one node divide its cores."""
    cores = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")] or [1]
    return max(1, int(min(cores)) // math.ceil(replicas / len(cores)))
