"""What each pool's workers ask of the cluster, and whether it can give them that."""

import logging
import math
from dataclasses import dataclass

from parley.app.settings import Pool, Settings
from parley.engines.types import SetupError

logger = logging.getLogger("parley")

Node = dict[str, float]  # Ray's resources


@dataclass(frozen=True, slots=True)
class Placement:
    gpus: int
    threads: int
    cpus: float  # that it reserves
    surge: bool  # in an update, a new worker starts before an old one stops


def place(
    settings: Settings, nodes: list[Node], shared: bool = False, free_cpus: float = math.inf
) -> dict[str, Placement]:
    """A cluster is `shared` if it was there before this application, so that others may schedule work on it."""
    pools = settings.used_pools
    has_gpus = any(node.get("GPU") for node in nodes)
    gpus = {name: _gpus_per_worker(settings, name, has_gpus) for name in pools}

    # Ray does not tell what its autoscaler could add, so only the configuration can say that more nodes will come.
    needed_now = {name: pool for name, pool in pools.items() if not pool.wait_for_gpus}
    if problem := _shortage(needed_now, gpus, nodes):
        raise SetupError(f"{problem} If an autoscaler will add more, set the pool's `wait_for_gpus`.")
    if problem := _shortage(pools, gpus, nodes):
        logger.warning("%s Waiting for more.", problem)

    # Serve spreads workers over the nodes, and those on one node divide its cores.
    cores = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    neighbours = math.ceil(sum(pool.max_replicas for pool in pools.values()) / len(cores))
    share = min(cores) / neighbours
    placements = {}
    for name, pool in pools.items():
        threads, cpus = _threads_and_cpus(pool, share, shared)
        if cpus > max(cores) and any(node.get("CPU") for node in nodes):
            logger.warning("Pool %r reserves %g CPUs for each worker, which no node has. Waiting for one.", name, cpus)
        # Without a spare device, a surge would wait for ever.
        has_spare = not gpus[name] and cpus * (neighbours + 1) <= min(cores) and cpus <= free_cpus
        placements[name] = Placement(gpus[name], threads, cpus, has_spare if pool.surge is None else pool.surge)
    return placements


def _threads_and_cpus(pool: Pool, share: float, shared: bool) -> tuple[int, float]:
    """On a shared cluster a worker takes half of its share, which leaves room for others and for its own successor."""
    default_threads = pool.cpus or (share / 2 if shared else share)
    threads = pool.threads or max(1, int(default_threads))
    if pool.cpus is not None:
        return threads, pool.cpus
    fitting = int(share) or math.floor(100 * share) / 100
    return threads, min(threads, fitting) if shared else 0


def _gpus_per_worker(settings: Settings, name: str, cluster_has_gpus: bool) -> int:
    pool = settings.used_pools[name]
    needed = max(model.gpus_per_worker for model in settings.models.values() if model.pool == name)
    implied = cluster_has_gpus or pool.wait_for_gpus or pool.accelerator_type is not None or needed > 1
    on_gpus = pool.device == "gpu" or (pool.device == "auto" and implied)
    return needed if on_gpus else 0


def _shortage(pools: dict[str, Pool], gpus: dict[str, int], nodes: list[Node]) -> str | None:
    """Try the choosiest workers first, each on the fullest node that has room for it."""
    free = [node.get("GPU", 0) for node in nodes]
    for name in sorted(pools, key=lambda name: (pools[name].accelerator_type is None, -gpus[name])):
        pool = pools[name]
        kind = pool.accelerator_type
        suitable = [index for index, node in enumerate(nodes) if not kind or f"accelerator_type:{kind}" in node]
        for placed in range(pool.replicas if gpus[name] else 0):
            roomy = [index for index in suitable if free[index] >= gpus[name]]
            if not roomy:
                offer = ", ".join(_describe(node) for node in nodes[:16] if node.get("GPU")) or "none"
                return (
                    f"Pool {name!r} asks for {pool.replicas} worker(s), each with {gpus[name]} {kind or 'GPU'}(s) "
                    f"on one node, and the cluster has room for {placed}. Its GPUs, by node: {offer}."
                )
            fullest = min(roomy, key=lambda index: free[index])
            free[fullest] -= gpus[name]
    return None


def _describe(node: Node) -> str:
    kinds = [key.removeprefix("accelerator_type:") for key in node if key.startswith("accelerator_type:")]
    return " ".join([f"{node['GPU']:g}", *kinds])
