"""The cluster of deploy/rayservice.yaml without Kubernetes: each pod is a `ray start --block` on loopback.

The pods have the manifest's resources, variables and probe, and serve its configuration with tiny random models.
"""

import contextlib
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from load_tests.cluster import BIN, CONFIG_FILE, ROOT, Config, eventually, free_port, living
from load_tests.random_models import decoder, save_tiny_recogniser, save_tokenizer
from parley.deployments.local.environment import private_ray

_, _SERVICE = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
_CLUSTER = _SERVICE["spec"]["rayClusterConfig"]
GROUPS = {"head": _CLUSTER["headGroupSpec"]} | {group["groupName"]: group for group in _CLUSTER["workerGroupSpecs"]}
ISOLATED = "unshare --net --map-root-user sh -c 'ip link set lo up && exec python -m load_tests.NAME'"
POLL_SECONDS = 0.5
TOKENS = 258  # of `save_tokenizer`
_HTTP = httpx.Client(trust_env=False, headers={"Connection": "close"})


class Pod:
    def __init__(self, group: str, arguments: list[str], environment: dict[str, str], home: Path) -> None:
        self.group = group
        (container,) = GROUPS[group]["template"]["spec"]["containers"]
        variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        variables |= {f"RAY_SERVE_HAPROXY_{name}_PORT": str(free_port()) for name in ("METRICS", "STATS")}
        # KubeRay puts these into a shell command.
        options = shlex.split(" ".join(f"--{name}={value}" for name, value in GROUPS[group]["rayStartParams"].items()))
        agent_port = free_port()
        self._probe = f"http://127.0.0.1:{agent_port}{container['livenessProbe']['httpGet']['path']}"
        self._seen: set[psutil.Process] = set()
        local = [f"--dashboard-agent-listen-port={agent_port}", "--min-worker-port=0", "--max-worker-port=0"]
        command = [str(BIN / "ray"), "start", "--block", f"--object-store-memory={100 << 20}", *local]
        with (home / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, *options, *arguments], cwd=home, env=environment | variables, stdout=log, stderr=log
            )

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Those that this pod started, and no others."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return living(self._seen, title)

    def is_live(self) -> bool:
        """By the manifest's liveness probe."""
        with contextlib.suppress(httpx.TransportError):
            return _HTTP.get(self._probe, timeout=5).is_success
        return False

    def kill(self) -> None:
        """All at once, as when its machine is lost."""
        doomed = self.processes()
        self.process.kill()
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Pods:
    def __init__(self, home: Path, head_environment: dict[str, str], other_environment: dict[str, str]) -> None:
        self.home = home
        self.started: list[Pod] = []
        self._head_environment = head_environment
        self._other_environment = other_environment
        self._gcs_port = free_port()
        http_port, grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{http_port}"
        self.grpc = f"127.0.0.1:{grpc_port}"
        self.config = _local_config(home, http_port, grpc_port)
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        places = {"RAY_TMPDIR": str(home), "PARLEY_WORDS_DIR": str(home / "words")}
        self._environment = os.environ | private_ray(home) | token | places
        self._environment["RAY_ADDRESS"] = f"127.0.0.1:{self._gcs_port}"

    def start(self, group: str, *arguments: str) -> Pod:
        if group == "head":
            joining = ["--head", f"--port={self._gcs_port}", "--include-dashboard=false", "--no-monitor"]
            # A new head has no files of the last one.
            joining += [f"--temp-dir={self.home}/{len(self.started)}", f"--ray-client-server-port={free_port()}"]
            environment = self._environment | self._head_environment
        else:
            joining = [f"--address={self._environment['RAY_ADDRESS']}"]
            environment = self._environment | self._other_environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        if "num-cpus" not in GROUPS[group]["rayStartParams"]:
            joining.append("--num-cpus=1")
        pod = Pod(group, [*joining, *arguments], environment, self.home)
        self.started.append(pod)
        eventually(lambda: pod.process.poll() is not None or pod.is_live(), 300)
        assert pod.process.poll() is None, f"the {group} pod did not start"
        return pod

    def deploy(self) -> None:
        (self.home / CONFIG_FILE).write_text(yaml.safe_dump(self.config))
        command = [str(BIN / "serve"), "run", "--non-blocking", "--address", self._environment["RAY_ADDRESS"]]
        with (self.home / "log").open("a") as log:
            subprocess.run(
                [*command, CONFIG_FILE], cwd=self.home, env=self._environment, stdout=log, stderr=log, check=True
            )
        eventually(self.workers, 600)

    def status(self) -> dict[str, Any]:
        return _HTTP.get(f"{self.url}/v2/status", timeout=30).raise_for_status().json()

    def workers(self) -> set[str]:
        time.sleep(POLL_SECONDS)
        with contextlib.suppress(httpx.HTTPError):
            return {worker["name"] for worker in self.status()["workers"]}
        return set()

    def is_at_rest(self) -> bool:
        left = self.status()
        return left["requests"] == left["sequences"] == left["kv_blocks_in_use"] == 0


def _local_config(home: Path, http_port: int, grpc_port: int) -> Config:
    """The manifest's, with one replica of each kind."""
    model = decoder(tiny=True)
    model.resize_token_embeddings(TOKENS)
    model.save_pretrained(home / "llm")
    save_tokenizer(home / "llm")
    sources = {"llm": home / "llm", "asr": save_tiny_recogniser(home / "asr")}

    config = yaml.safe_load(_SERVICE["spec"]["serveConfigV2"])
    # The head's proxy gets a port of its own, since the Service leaves it out. The other pods' share one.
    config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    config["controller_options"]["runtime_env"]["env_vars"]["RAY_SERVE_WORKER_PROXY_HTTP_PORT"] = str(http_port)
    (application,) = config["applications"]
    for deployment in application["deployments"]:
        options = deployment["ray_actor_options"]
        options["num_cpus"] = min(1, options["num_cpus"])
    args = application["args"]
    args["grpc"] = {"host": "127.0.0.1", "port": grpc_port}
    args["ingress"]["replicas"] = 1
    args["workers"] |= {"replicas": 1, "threads": 1}
    args["models"] = {name: args["models"][name] | {"source": str(source)} for name, source in sources.items()}
    return config


@contextlib.contextmanager
def pods(head: dict[str, str] | None = None, others: dict[str, str] | None = None) -> Iterator[Pods]:
    """The arguments are more environment variables. Every pod that was started is killed at the end."""
    if [name for name, facts in psutil.net_if_stats().items() if facts.isup] != ["lo"]:
        sys.exit(f"Ray cannot keep a joining node to loopback, so run this with no other network:\n{ISOLATED}")
    with tempfile.TemporaryDirectory(prefix="parley-", dir="/tmp") as name:  # short, for the sockets below it
        cluster = Pods(Path(name), head or {}, others or {})
        try:
            yield cluster
        except Exception:
            print((cluster.home / "log").read_text(errors="replace")[-3000:])
            raise
        finally:
            for pod in cluster.started:
                pod.kill()
