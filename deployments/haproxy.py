"""How Serve runs HAProxy for us."""

import asyncio
import logging
import os
import resource
import shutil
import tempfile
from pathlib import Path
from typing import Any

from parley.deployments import http_server, ray_compat
from parley.deployments.folders import keep_from_cleaners
from parley.deployments.logs import log_to_stderr

logger = logging.getLogger("parley")

MAX_CONNECTIONS = 32_768  # far over `limits.connections`, whose refusals say why
USUAL_CONNECTIONS = 8192  # the default of `limits.connections`
SPARE_FILES = 128  # for HAProxy's listeners, threads and health checks
SPARE_CONNECTIONS = 16  # to refuse others on
# A head that is too long should reach uvicorn, which says so. HAProxy's own 400 cannot be reworded.
BUFFER_BYTES = 2 * http_server.MAX_HEAD_BYTES
RESTART_PAUSE_SECONDS = 0.1  # so that one that cannot run does not take a core
CHECK_PERIOD_SECONDS = 1
CHECK_TIMEOUT_SECONDS = 2
SERVES_FOLDER = "/tmp/haproxy-serve"
SERVES_LOG_TARGET = "127.0.0.1:514"


def configure_haproxy() -> None:
    ray_compat.use_haproxy(SupervisedHAProxy, _template_replacements(), _serve_metrics)


def _serve_metrics(port: int, app: Any, **options: Any) -> Any:
    """Serve would listen on all interfaces, and would not start at all beside another server that has the port."""
    try:
        return ray_compat.start_metrics_server(port, app, addr="127.0.0.1", **options)
    except OSError:
        if "RAY_SERVE_HAPROXY_METRICS_PORT" in os.environ:
            raise
    server = ray_compat.start_metrics_server(0, app, addr="127.0.0.1")
    logger.warning("Port %d is taken, so HAProxy's own metrics are on port %d", port, server.server_port)
    return server


def _template_replacements() -> dict[str, str]:
    """Lines of Serve's template for HAProxy's configuration, and what we put in their place."""
    frontend_limits = f"""
    timeout http-request {http_server.HEAD_SECONDS}s
    # A connection that never sent a byte is closed without a word: a browser would show a 408 as a page.
    option http-ignore-probes
    # At `maxconn` HAProxy stops accepting, and clients would hang.
    tcp-request connection reject if {{ fe_conn gt {{{{ config.maxconn - {SPARE_CONNECTIONS} }}}} }}
"""
    answer_while_starting = """{% if not backends %}
    http-request return status 503 hdr Retry-After 1 content-type text/plain string "The server is starting."
{% endif %}
"""
    # A frozen ingress gets no new requests after two of these, and keeps the connections that it has.
    check_timeout = f"    timeout check {CHECK_TIMEOUT_SECONDS}s\n"
    return {
        ray_compat.HAPROXY_LOG_TARGET: "{% if config.log_target %}" + ray_compat.HAPROXY_LOG_TARGET + "{% endif %}",
        # The usual line has the query, and so prompts and hotwords.
        ray_compat.HAPROXY_LOG_FORMAT: '    log-format "%ci:%cp [%tr] %b/%s %Ta %ST %B %tsc %HM %HPO"\n',
        ray_compat.HAPROXY_ADMIN_MODE: " mode 600 level admin ",
        # While it splices, HAProxy misses that a waiting client has left.
        ray_compat.HAPROXY_SPLICING: "",
        ray_compat.HAPROXY_HEALTH_CHECKS: ray_compat.HAPROXY_HEALTH_CHECKS + check_timeout,
        ray_compat.HAPROXY_FRONTEND: ray_compat.HAPROXY_FRONTEND + frontend_limits,
        ray_compat.HAPROXY_DEFAULT_BACKEND: ray_compat.HAPROXY_DEFAULT_BACKEND + answer_while_starting,
    }


def _room_for_connections() -> int:
    """Each takes two files, and HAProxy does not start unless it may open them all."""
    _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = min(MAX_CONNECTIONS, (files - SPARE_FILES) // 2)
    if room < USUAL_CONNECTIONS + SPARE_CONNECTIONS:
        logger.warning(
            "`ulimit -Hn` is %d, which leaves room for %d connections. Each takes two files",
            files,
            room - SPARE_CONNECTIONS,
        )
    return room


class SupervisedHAProxy(ray_compat.HAProxy):
    """Keeps its files from other users, and starts again as soon as it dies."""

    def __init__(self, cfg: Any, config_file_path: str) -> None:
        log_to_stderr()
        # Any user can make Serve's folder first, and then swap the files. /tmp, since a socket's path must be short.
        self._folder = Path(tempfile.mkdtemp(prefix="parley-haproxy-", dir="/tmp"))
        keep_from_cleaners(self._folder)
        cfg.socket_path = self._private(cfg.socket_path)
        cfg.exporter_socket_path = self._private(cfg.exporter_socket_path)
        cfg.metrics_socket_path = self._private(cfg.metrics_socket_path)
        cfg.server_state_file = self._private(cfg.server_state_file)
        if cfg.log_target.partition(" ")[0] == SERVES_LOG_TARGET:  # where any local program may be listening
            cfg.log_target = ""
        if "RAY_SERVE_HAPROXY_MAXCONN" not in os.environ:
            cfg.maxconn = _room_for_connections()
        if "RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER" not in os.environ:
            cfg.health_check_inter = f"{CHECK_PERIOD_SECONDS}s"
        cfg.bufsize = max(cfg.bufsize, BUFFER_BYTES)
        super().__init__(cfg, config_file_path=self._private(config_file_path))
        self._changing = asyncio.Lock()  # held while one process takes over from another
        self._handed_over = asyncio.Event()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await super().start()
        self._supervisor = asyncio.create_task(self._supervise())

    async def stop(self) -> None:
        async with self._changing:
            if self._supervisor:
                self._supervisor.cancel()
            await super().stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def is_running(self) -> bool:
        """Serve's health check, which a restart should not fail."""
        async with self._changing:
            return await super().is_running()

    async def hand_over(self) -> None:
        async with self._changing:
            self._handed_over.set()  # the supervisor then waits for the lock, and finds the new process
            if self.is_alive():
                await super().hand_over()
            else:
                await self._restart()

    async def _supervise(self) -> None:
        while True:
            await self._process_changes()
            async with self._changing:
                if self.is_alive():
                    continue
                try:
                    await self._restart()
                except (OSError, RuntimeError) as error:  # if it goes on, Serve replaces the whole proxy
                    logger.error("%s", error)
            await asyncio.sleep(RESTART_PAUSE_SECONDS)

    async def _process_changes(self) -> None:
        """Returns when the process has ended, or another has taken over: the old one may stay for hours."""
        async with self._changing:
            self._handed_over.clear()
            process = self.process
        waits = [asyncio.create_task(process.wait()), asyncio.create_task(self._handed_over.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def _restart(self) -> None:
        logger.warning("HAProxy ended with status %s. Starting it again", self.process.returncode)
        # That file tells how the replicas were at the last reload.
        await asyncio.to_thread(Path(self.cfg.server_state_file).unlink, missing_ok=True)
        await self.launch()

    def _private(self, path: str) -> str:
        """Moves one of Serve's default paths into our folder. A path that the user chose stays."""
        if Path(path).is_relative_to(SERVES_FOLDER):
            return str(self._folder / Path(path).name)
        return path
