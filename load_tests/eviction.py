"""Evicts a worker's pod and then an ingress's, as Kubernetes does, under live calls. See docs/deploying.md."""

import argparse
import asyncio
import time

import psutil

from load_tests.clients import Clients
from load_tests.cluster import eventually
from load_tests.faults import INGRESS, SETTLE_SECONDS, WORKER
from load_tests.pods import POLL_SECONDS, Pod, Pods, pods
from load_tests.report import conclude, processor

CALLS = 4  # each lands on any pod's proxy
SLOW_PACE = 30  # at which a call lasts as long as it is needed
LEAVING_SECONDS = 120  # that a pod may take once its calls have ended


def has_stepped_down(cluster: Pods, pod: Pod, replica: psutil.Process) -> bool:
    """A worker hands on its work and ends. An ingress only stops listening."""
    time.sleep(POLL_SECONDS)
    if pod.group == "worker":
        return not replica.is_running()
    listeners = (each.laddr for each in replica.net_connections() if each.status == psutil.CONN_LISTEN)
    return not any(cluster.grpc.endswith(f":{address.port}") for address in listeners)


async def evict(cluster: Pods, pod: Pod, seconds: float) -> dict[str, bool]:
    clients = Clients(cluster.url, cluster.grpc, pace=0)
    kinds = [*[clients.call] * CALLS, clients.grpc_sequence]
    undisturbed = await asyncio.gather(*(kind() for kind in kinds))
    clients.pace = SLOW_PACE
    calls = asyncio.gather(*map(clients.run, kinds))
    await asyncio.sleep(SETTLE_SECONDS)

    title = {"worker": WORKER, "ingress": INGRESS}[pod.group]
    (replica,) = pod.processes(title)
    pod.process.terminate()
    evicted = time.monotonic()
    successor = await asyncio.to_thread(cluster.start, pod.group)  # as Ray's autoscaler would have KubeRay do
    await asyncio.to_thread(eventually, lambda: successor.processes(title), 300)
    await asyncio.to_thread(eventually, lambda: has_stepped_down(cluster, pod, replica), 300)
    print(f"The {pod.group} stepped down {time.monotonic() - evicted:.0f} s after SIGTERM", flush=True)
    await asyncio.sleep(max(3 * SETTLE_SECONDS, evicted + seconds - time.monotonic()))
    still_open = not calls.done()
    clients.pace = 0
    results = await calls
    ended = time.monotonic()
    while pod.process.poll() is None and time.monotonic() < ended + LEAVING_SECONDS:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    left = pod.process.poll() is not None
    print(f"The {pod.group}'s calls ended {ended - evicted:.0f} s after SIGTERM.", end=" ")
    if left:
        print(f"Its pod was gone {time.monotonic() - ended:.0f} s later", flush=True)
    else:
        print("Its pod still runs", *(process.cmdline()[0] for process in pod.processes("ray::")), flush=True)
    pod.kill()
    afterwards = await asyncio.gather(*map(clients.run, kinds))
    print(*{why for _, why in clients.disruptions}, sep="\n")
    return {
        f"{pod.group}: the calls went on, and their results are the same": still_open and results == undisturbed,
        f"{pod.group}: no client had to resume or retry": not clients.disruptions,
        f"{pod.group}: the pod ended by itself": left,
        f"{pod.group}: its successor serves": afterwards == undisturbed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="that the calls go on. Ray's own drain ends at 30")
    parser.add_argument("--groups", nargs="+", choices=["worker", "ingress"], default=["worker", "ingress"])
    arguments = parser.parse_args()
    print(processor())
    checks: dict[str, bool] = {}
    with pods() as cluster:
        started = {group: cluster.start(group) for group in ("head", "ingress", "worker")}
        cluster.deploy()
        for group in arguments.groups:
            checks |= asyncio.run(evict(cluster, started[group], arguments.seconds))
        checks["nothing is left"] = cluster.is_at_rest()
    conclude(checks)


if __name__ == "__main__":
    main()
