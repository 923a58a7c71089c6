"""The real thing: `serve run` or `parley serve` in a process of its own, on a private Ray."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import yaml

from deployments.environment import private_ray
from deployments.launch import fit_proxy, haproxy_can_run
from tests.support.local import eventually
from tests.support.models import ROOT

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def small_config(**args):
    config = yaml.safe_load((ROOT / "configs/small.yaml").read_text())
    config["http_options"]["port"] = free_port()
    config["applications"][0]["args"] |= {"grpc": {"port": free_port()}} | args
    return config


class Served:
    def __init__(self, process, config, log):
        self.process, self._log = process, log
        self.url = f"http://127.0.0.1:{config['http_options']['port']}"
        self.grpc = f"127.0.0.1:{config['applications'][0]['args'].get('grpc', {}).get('port', 8001)}"
        self._seen = set()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def processes(self, title=""):
        """Those that the command started, and no others."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != "zombie" and title in " ".join(process.cmdline()):
                    alive.append(process)
        return alive

    def ready(self):
        assert self.process.poll() is None and "DEPLOY_FAILED" not in self.log, self.log
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v2/health/ready", timeout=30, trust_env=False).status_code == 200

    def status(self):
        return httpx.get(f"{self.url}/v2/status", timeout=30, trust_env=False).json()

    def stop(self, how=signal.SIGINT):
        self.processes()
        self.process.send_signal(how)
        return self.process.wait(120)


def _heed_interrupts():
    """A shell starts its background jobs with SIGINT ignored, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def served(config, command=("serve", "run"), haproxy=True, environment=None, wait=True, files=None, nodes=None):
    with tempfile.TemporaryDirectory(prefix="parley-", dir="/tmp") as name:  # short, for the sockets below it
        home = Path(name)
        if command == ("serve", "run"):
            fit_proxy(config, home, haproxy and haproxy_can_run())
        for file, content in {"config.yaml": yaml.safe_dump(config), **(files or {})}.items():
            (home / file).write_text(content)
        variables = os.environ | private_ray(home) | {"RAY_TMPDIR": name} | (environment or {})
        launcher = [BIN / command[0], *command[1:]]
        if nodes:
            launcher = [sys.executable, ROOT / "tests/support/nodes.py", json.dumps(nodes)]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [*launcher, "config.yaml"],
                cwd=home,
                env=variables,
                stdout=log,
                stderr=log,
                preexec_fn=_heed_interrupts,
            )
        server = Served(process, config, home / "log")
        try:
            if wait:
                eventually(server.ready, seconds=600)
            yield server
        finally:
            print(server.log[-6000:])
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.stop()
            process.kill()
            for leftover in server.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    leftover.kill()
