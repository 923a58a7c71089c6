"""Starts and stops `parley serve` again and again, while other processes keep every core busy."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack

from load_tests.cluster import eventually, served, small_config
from load_tests.report import conclude, processor
from parley import Client


def start_once() -> bool:
    began = time.monotonic()
    with served(small_config(), ("parley", "serve")) as server, Client(server.url) as client:
        eventually(lambda: "Parley is ready" in server.log)
        answered = "Paris" in client.generate("The capital of France is", max_tokens=4).text
        print(f"It answered after {time.monotonic() - began:.0f} s", flush=True)
        return answered and server.stop() == 0 and "Traceback" not in server.log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10)
    count = parser.parse_args().count
    print(processor())
    with ExitStack() as busy:
        for _ in range(os.cpu_count() or 1):
            spinner = busy.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            busy.callback(spinner.kill)
        starts = [start_once() for _ in range(count)]
    conclude({"every start answered, and stopped cleanly": all(starts)})


if __name__ == "__main__":
    main()
