"""The real thing: `serve run` or `parley serve` in a process of its own, on a private Ray."""

import contextlib
import itertools
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
import yaml

from parley.deployments.local.environment import private_ray
from parley.deployments.local.rollout import use_default_proxy
from parley.deployments.variables import haproxy_can_run

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
CONFIG_FILE = "config.yaml"
Config = dict[str, Any]
T = TypeVar("T")
# Between Ray's ports for workers and for replicas. A port that the system picks may be given to one of Ray's processes
# too, before the server has bound it.
PORTS = range(20000, 30000)
_ports = itertools.cycle(random.SystemRandom().sample(PORTS, len(PORTS)))


def eventually(check: Callable[[], T], seconds: float = 60) -> T:
    """The deadline only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if result:
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def free_port() -> int:
    for port in itertools.islice(_ports, len(PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"Every port in {PORTS} is taken.")


def small_config(**args: Any) -> Config:
    config = yaml.safe_load((ROOT / "configs/small.yaml").read_text())
    config["http_options"]["port"] = free_port()
    config["applications"][0]["args"] |= {"grpc": {"port": free_port()}} | args
    return config


def living(processes: set[psutil.Process], title: str) -> list[psutil.Process]:
    """Those that still run, and have that in their command line."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != "zombie" and title in " ".join(process.cmdline()):
                alive.append(process)
    return sorted(alive, key=lambda process: process.pid)


class Served:
    """A running command, and the processes that it has started. `home` is its current folder and its home."""

    def __init__(
        self, command: list[Any], config: Config, home: Path, environment: dict[str, str], max_files: int | None = None
    ) -> None:
        self._max_files = max_files
        self._environment = environment
        self.config = config
        self.home = home
        application = config["applications"][0]
        prefix = application.get("route_prefix", "/").rstrip("/")
        grpc_port = application["args"].get("grpc", {}).get("port", 8001)
        self.url = f"http://127.0.0.1:{config['http_options']['port']}{prefix}"
        self.grpc = f"127.0.0.1:{grpc_port}"
        self._seen: set[psutil.Process] = set()
        self.process = self._run(command)

    @property
    def log(self) -> str:
        return (self.home / "log").read_text(errors="replace")

    @property
    def ray_address(self) -> str:
        """Ray's own `auto` would pick any cluster on the machine, which may be somebody else's."""
        flag = "--gcs-address="
        raylet = self.processes("raylet/raylet")[0]
        return next(word.removeprefix(flag) for word in raylet.cmdline() if word.startswith(flag))

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Those that the command started, and no others."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return living(self._seen, title)

    def ready(self) -> bool:
        assert self.process.poll() is None, self.log
        assert "DEPLOY_FAILED" not in self.log and "A worker cannot start" not in self.log, self.log
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v2/health/ready", timeout=30, trust_env=False).status_code == 200
        return False

    def status(self) -> dict[str, Any]:
        return httpx.get(f"{self.url}/v2/status", timeout=30, trust_env=False).raise_for_status().json()

    def redeploy(self) -> None:
        """Send `config`, as it is now, to the running cluster."""
        (self.home / CONFIG_FILE).write_text(yaml.safe_dump(self.config))
        self.serve_run(CONFIG_FILE)

    def serve_run(self, *words: str) -> None:
        """Deploy a file or an import path on the running cluster."""
        self.run_on_cluster(BIN / "serve", "run", "--non-blocking", "--address", self.ray_address, *words)

    def run_on_cluster(self, *command: Any, seconds: float = 600) -> None:
        """A program that joins the running Ray."""
        process = self._run(list(command), RAY_ADDRESS=self.ray_address)
        try:
            assert process.wait(seconds) == 0, self.log[-8000:]
        finally:
            process.kill()

    def stop(self, how: signal.Signals = signal.SIGINT) -> int:
        self.processes()
        self.process.send_signal(how)
        return self.process.wait(120)

    def interrupt(self) -> None:
        """As Ctrl-C does, which reaches every process in the command's group."""
        group = os.getpgid(self.process.pid)
        for process in [psutil.Process(self.process.pid), *self.processes()]:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if os.getpgid(process.pid) == group:
                    process.send_signal(signal.SIGINT)

    def _run(self, command: list[Any], **environment: str) -> subprocess.Popen[bytes]:
        with (self.home / "log").open("a") as log:
            return subprocess.Popen(
                command,
                cwd=self.home,
                env=self._environment | environment,
                stdout=log,
                stderr=log,
                preexec_fn=self._prepare_child,
            )

    def _prepare_child(self) -> None:
        # A shell starts its background jobs with SIGINT ignored, and their children would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._max_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._max_files, self._max_files))


@contextlib.contextmanager
def served(
    config: Config,
    command: tuple[str, ...] = ("serve", "run"),
    haproxy: bool = True,
    environment: dict[str, str] | None = None,
    wait: bool = True,
    files: dict[str, str] | None = None,
    nodes: list[dict[str, Any]] | None = None,
    max_files: int | None = None,
) -> Iterator[Served]:
    """Runs `command` on `config`, in a new folder that also holds `files`.

    If `CONFIG_FILE` is among those, it is served as it is written, and `config` only tells the addresses.
    """
    with tempfile.TemporaryDirectory(prefix="parley-", dir="/tmp") as name:  # short, for the sockets below it
        home = Path(name)
        if not (haproxy and haproxy_can_run()):
            use_default_proxy(config)
        (home / CONFIG_FILE).write_text(yaml.safe_dump(config))
        for file, content in (files or {}).items():
            (home / file).write_text(content)
        launcher = [BIN / command[0], *command[1:]]
        if nodes:
            launcher = [sys.executable, "-P", ROOT / "load_tests/nodes.py", json.dumps(nodes)]
        variables = (
            os.environ
            | private_ray(home)
            | {"RAY_TMPDIR": name, "PARLEY_WORDS_DIR": f"{name}/words"}
            | (environment or {})
        )
        server = Served([*launcher, CONFIG_FILE], config, home, variables, max_files)
        try:
            if wait:
                eventually(server.ready, seconds=600)
            yield server
        except Exception:
            print(server.log[-8000:])
            raise
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.stop()
            server.process.kill()
            for leftover in server.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    leftover.kill()
