"""Turns settings into a Serve application that fits the cluster."""

import logging
import os
from typing import Any

import msgspec
import ray
from ray import serve
from ray.serve.config import RequestRouterConfig, gRPCOptions

from parley.app.front import STOPPING_SECONDS
from parley.app.settings import Pool, Settings
from parley.deployments import ray_compat
from parley.deployments.config import applications, serve_options
from parley.deployments.fingerprint import fingerprint
from parley.deployments.ingress import Ingress
from parley.deployments.logs import log_to_stderr
from parley.deployments.placement import Placement, place
from parley.deployments.router import ByName
from parley.deployments.worker import Worker
from parley.engines.types import SetupError

logger = logging.getLogger("parley")

KEYS_VARIABLE = "PARLEY_API_KEYS"
# Serve hangs or fails a call past a replica's `max_ongoing_requests`, so Parley's own refusals must come well before.
SPARE_CONNECTIONS = 1024
MAX_WORKER_CALLS = 1_000_000  # for its grant and its status
_COMMON: dict[str, Any] = {
    "max_constructor_retry_count": 2,
    # A dead replica is missed within 2 s. Serve adds up to a tenth to this, and at rest it looks only once a second.
    "health_check_period_s": 1.8,
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"enable_access_log": False},  # Parley has its own, which also knows websockets and gRPC
}


def read_settings(args: Any) -> Settings:
    """From an application's `args`, with the API keys of the environment added."""
    if isinstance(args, dict):
        args = _with_keys_from_environment(args)
    settings = Settings.read(args)
    settings.check_exposure("grpc", settings.grpc.host)
    return settings


def _with_keys_from_environment(args: dict[str, Any]) -> dict[str, Any]:
    text = os.environ.get(KEYS_VARIABLE, "").strip()
    if not text:
        return args
    try:
        keys = msgspec.json.decode(text) if text.startswith("[") else text.replace(",", " ").split()
    except msgspec.DecodeError:
        raise SetupError(f"{KEYS_VARIABLE} should be keys with commas between them, or a JSON list.") from None
    given = args.get("api_keys") or []
    if not isinstance(given, list):  # which the settings will refuse
        return args
    return args | {"api_keys": given + [key for key in keys if key not in given]}


def build(args: dict[str, Any]) -> serve.Application:
    log_to_stderr()
    settings = read_settings(args)
    if running := ray_compat.running_serve():
        _check_serve_options(running, args, settings)
    if args.get("api_keys") and ray_compat.hide_arguments not in logging.getLogger("ray.serve").filters:
        logger.warning(
            "Serve may have logged `args`, keys included: use %s, or the hook in serve_config.yaml", KEYS_VARIABLE
        )
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    shared = not ray_compat.cluster_is_private()
    placements = place(settings, nodes, shared, free_cpus=ray.available_resources().get("CPU", 0))
    fingerprints = {pool: fingerprint(settings, pool, placement) for pool, placement in placements.items()}
    workers = {pool: _worker(settings, pool, placement, fingerprints[pool]) for pool, placement in placements.items()}
    return serve.deployment(
        Ingress,
        num_replicas=settings.ingress.replicas,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=settings.limits.connections + SPARE_CONNECTIONS,
        max_surge_percent=100,
        graceful_shutdown_timeout_s=settings.ingress.drain_seconds,
        **_COMMON,
    ).bind(settings, workers, fingerprints)


def _check_serve_options(running: ray_compat.RunningServe, args: dict[str, Any], settings: Settings) -> None:
    """What `parley check` does with the file, here with what Serve's controller was given."""
    if running.uses_haproxy and not running.haproxy_is_ours:
        raise SetupError(serve_options.HAPROXY_WITHOUT_HOOK)
    settings.check_exposure("http_options", running.http_options["host"])
    serve_options.check_http_options(running.http_options, running.uses_haproxy)
    ours = applications.ours(running.applications)
    alone = len(ours) == len(serve.status().applications)
    if ours and alone and running.grpc_options != gRPCOptions():
        raise SetupError(serve_options.USELESS_GRPC_OPTIONS)
    for index, application in enumerate(ours):
        if application.get("args") == args:  # Serve does not tell a builder its application's name
            applications.check_application(application, settings, ours[:index])


def _worker(settings: Settings, name: str, placement: Placement, fingerprint: str) -> serve.Application:
    pool = settings.used_pools[name]
    kind = {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
    if placement.cpus:
        logger.info("Each worker of pool %r reserves %g CPUs, for %d threads", name, placement.cpus, placement.threads)
    # For work that no other worker can take over. Without a surge, the next worker waits for this one's place.
    drain_seconds = settings.ingress.drain_seconds if placement.surge else STOPPING_SECONDS
    return serve.deployment(
        Worker,
        name=applications.worker_name(name),
        # One actor, so its GPUs are on one node.
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": placement.gpus, **kind},
        max_ongoing_requests=MAX_WORKER_CALLS,
        max_surge_percent=int(placement.surge),  # it rounds up to one replica
        graceful_shutdown_timeout_s=drain_seconds + 10,
        request_router_config=RequestRouterConfig(request_router_class=ByName),
        **_replicas(pool),
        **_COMMON,
    ).bind(settings.model_copy(update={"api_keys": []}), name, placement, drain_seconds, parley_fingerprint=fingerprint)


def _replicas(pool: Pool) -> dict[str, Any]:
    scale = pool.autoscale
    if not scale:
        return {"num_replicas": pool.replicas}
    return {
        "autoscaling_config": {
            "min_replicas": pool.replicas,
            "max_replicas": scale.max_replicas,
            "target_ongoing_requests": scale.target,  # which a worker reports as its open jobs
            "upscale_delay_s": scale.up_seconds,
            "downscale_delay_s": scale.down_seconds,
            "metrics_interval_s": 2,
            "look_back_period_s": 10,
        }
    }
