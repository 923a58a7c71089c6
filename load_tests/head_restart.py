"""Kills Ray's head node under mixed load, with Redis behind its control store, and starts another.

It needs `redis-server` on PATH. See docs/deploying.md.
"""

import argparse
import asyncio
import contextlib
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from load_tests.clients import Clients
from load_tests.cluster import eventually, free_port
from load_tests.faults import INGRESS, SETTLE_SECONDS, WORKER
from load_tests.pods import Pods, pods
from load_tests.report import conclude, processor

# What KubeRay sets for `gcsFaultToleranceOptions`. Ray's own is 60.
PATIENCE = {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}


@contextlib.contextmanager
def redis(program: str, password: str) -> Iterator[str]:
    """Gives its address."""
    port = free_port()

    def listens() -> bool:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", password]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            try:
                eventually(listens)
                yield f"127.0.0.1:{port}"
            finally:
                process.kill()


class Load:
    """Every kind of client, over and over."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self.finished = False
        self.wrong: list[str] = []
        self.right: dict[str, list[float]] = {kind.__name__: [] for kind in clients.kinds}  # when each began

    async def repeat(self, kind: Callable[[], Awaitable[Any]], expected: Any) -> None:
        while not self.finished:
            began = time.monotonic()
            try:
                result = await self._clients.run(kind)
            except (AssertionError, RuntimeError) as error:
                result = error
            if result == expected:
                self.right[kind.__name__].append(began)
            else:
                self.wrong.append(f"{kind.__name__}: {str(result)[-300:]}")
            await asyncio.sleep(0.5)

    def counts(self, since: float) -> dict[str, int]:
        """Of the right results whose work began after that."""
        return {kind: sum(began > since for began in each) for kind, each in self.right.items()}


async def endure(cluster: Pods, head_arguments: list[str], seconds: float) -> dict[str, bool]:
    head, ingress, worker = cluster.started
    clients = Clients(cluster.url, cluster.grpc, pace=0)
    undisturbed = await asyncio.gather(*(kind() for kind in clients.kinds))
    clients.pace = 0.5
    load = Load(clients)
    replicas = ingress.processes(INGRESS) + worker.processes(WORKER)
    holders = [pod.group for pod in cluster.started if pod.processes("DirectoryActor")]
    print("The directory is on:", *holders, flush=True)

    async with asyncio.TaskGroup() as group:
        for pair in zip(clients.kinds, undisturbed, strict=True):
            group.create_task(load.repeat(*pair))
        await asyncio.sleep(SETTLE_SECONDS)
        head.kill()
        killed = time.monotonic()
        probes = []
        while time.monotonic() < killed + seconds:
            probes += [await asyncio.to_thread(pod.is_live) for pod in (ingress, worker)]
            await asyncio.sleep(2)
        restarted = time.monotonic()
        meanwhile = load.counts(killed)
        print(f"Results in the {restarted - killed:.0f} s without a head: {meanwhile}")
        print(f"Liveness probes that passed: {sum(probes)} of {len(probes)}", flush=True)
        head = await asyncio.to_thread(cluster.start, "head", *head_arguments)
        await asyncio.to_thread(eventually, lambda: head.processes("ServeController"), 300)
        print(f"Serve's controller was back {time.monotonic() - restarted:.0f} s after the new head began", flush=True)
        await asyncio.sleep(10 * SETTLE_SECONDS)  # for it to recover, and to stop any replica that it was going to
        kept = replicas == ingress.processes(INGRESS) + worker.processes(WORKER)

        before = await asyncio.to_thread(cluster.workers)
        for process in worker.processes(WORKER):
            process.kill()
        await asyncio.to_thread(eventually, lambda: cluster.workers() - before, 300)
        load.finished = True

    right = sum(map(len, load.right.values()))
    print(f"{right} right results, {len(load.wrong)} wrong, {len(clients.disruptions)} retries")
    print(*load.wrong[:10], *{why for _, why in clients.disruptions}, sep="\n")
    return {
        "every result equals the undisturbed one, also once a worker was killed under the new head": not load.wrong,
        "no client had to resume or retry": not clients.disruptions,
        "new work of every kind was served without a head": all(meanwhile.values()),
        "the other pods' liveness probes passed without a head": all(probes),
        "the new head kept the replicas": kept,
        "nothing is left": await asyncio.to_thread(cluster.is_at_rest),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=75, help="without a head")
    arguments = parser.parse_args()
    program = shutil.which("redis-server") or sys.exit("redis-server is not on PATH.")
    print(processor())
    password = secrets.token_hex(16)
    head_arguments = [f"--redis-password={password}"]
    with redis(program, password) as address, pods({"RAY_REDIS_ADDRESS": address}, PATIENCE) as cluster:
        cluster.start("head", *head_arguments)
        cluster.start("ingress")
        cluster.start("worker")
        cluster.deploy()
        checks = asyncio.run(endure(cluster, head_arguments, arguments.seconds))
    conclude(checks)


if __name__ == "__main__":
    main()
