"""Starts a server and keeps it under mixed load, while a third of the clients vanish. See docs/operating.md."""

import argparse
import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from load_tests.clients import Clients
from load_tests.cluster import Served, eventually, served, small_config
from load_tests.report import conclude, footprint, processor

SAMPLES = 30


async def soak(server: Served, seconds: float) -> dict[str, bool]:
    clients, outcomes = Clients(server.url, server.grpc, pace=0.25), Counter[str]()
    expected, end = await asyncio.gather(*(kind() for kind in clients.kinds)), time.monotonic() + seconds

    async def repeat(kind: Callable[[], Awaitable[Any]], right: Any) -> None:
        while time.monotonic() < end:
            try:
                async with asyncio.timeout(random.uniform(0, 2) if random.random() < 1 / 3 else None):
                    outcomes["right" if await kind() == right else "wrong"] += 1
            except TimeoutError:
                outcomes["vanished"] += 1

    samples = []
    async with asyncio.TaskGroup() as load:
        for pair in zip(clients.kinds, expected, strict=True):
            load.create_task(repeat(*pair))
        for _ in range(SAMPLES):
            await asyncio.sleep(seconds / SAMPLES)
            samples.append(await asyncio.to_thread(footprint, server.process.pid))
            print(f"{samples[-1][0]:.0f} MiB, {samples[-1][1]} open files, {dict(outcomes)}", flush=True)
    middle, last = (
        [statistics.median(column) for column in zip(*third, strict=True)]
        for third in (samples[SAMPLES // 3 : -SAMPLES // 3], samples[-SAMPLES // 3 :])
    )
    print(f"Middle third: {middle[0]:.0f} MiB, {middle[1]:.0f} files. Last: {last[0]:.0f} MiB, {last[1]:.0f} files")
    # A sequence over plain HTTP has no connection to lose, so it goes only once it is idle.
    eventually(lambda: not any(value for key, value in server.status().items() if key != "workers"), 90)
    return {
        "every result was right": not outcomes["wrong"] and not clients.disruptions,
        "memory levelled off, within 2%": last[0] <= 1.02 * middle[0],
        "open files levelled off, within 5%": last[1] <= 1.05 * middle[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    print(processor())
    with served(small_config()) as server:
        conclude(asyncio.run(soak(server, 60 * minutes)))


if __name__ == "__main__":
    main()
