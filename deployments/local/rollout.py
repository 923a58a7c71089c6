"""Applies a configuration to the local Ray, and goes back to the last one if it fails."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ServeDeploySchema

from parley.deployments import ports, proxies, ray_compat, variables
from parley.deployments.config import config_file
from parley.deployments.config.applications import name_of
from parley.deployments.graph import read_settings
from parley.deployments.local.control import Answer, Order
from parley.engines.types import SetupError

logger = logging.getLogger("parley")

POLL_SECONDS = 0.25
CLOSING_SECONDS = 1  # for an old ingress to hear that it must stop, and to close its idle connections
Config = dict[str, Any]


class Rollout:
    def __init__(self, path: Path, overrides: config_file.Overrides) -> None:
        self._source = Order(str(path), str(Path.cwd()))
        self._overrides = overrides
        self.config = self._read(self._source)
        self._is_intact = True  # all that `config` asks for is running

    def check_ports(self) -> None:
        _check_port("http_options", *config_file.http_address(self.config))
        for section, host, port in _listeners(self.config):
            _check_port(section, host, port)

    def start(self) -> None:
        """Returns once every model answers."""
        _deploy(self.config)
        logger.info("Starting the workers. The first time is slower: models download, and CPU kernels compile")
        _wait_until_applied(config_file.applications(self.config))

    def reload(self, order: Order, is_cancelled: Callable[[], bool]) -> Answer:
        source = order if order.config else self._source
        try:
            config = self._read(source)
            self._check_change(config)
            is_same = self._is_intact and config == self.config
            if not is_same:
                self._apply(config, is_cancelled)
        except (SetupError, OSError) as error:
            logger.error("%s is not applied: %s", source.config, error)
            state = "The server goes on as before." if self._is_intact else "Some models may be down: reload again."
            return Answer(False, f"{source.config}: {error} {state}")
        self._source = source
        self.config = config
        message = f"{source.config} is what the server runs already." if is_same else f"{source.config} is applied."
        logger.info("%s", message)
        return Answer(True, message)

    def _read(self, source: Order) -> Config:
        assert source.config
        with chdir(source.folder):
            config = config_file.read(Path(source.config), self._overrides)
        add_process_variables(config)
        return config

    def _check_change(self, config: Config) -> None:
        for key in sorted((config.keys() | self.config.keys()) - {"applications"}):
            if config.get(key) != self.config.get(key):
                raise SetupError(f"{key}: Serve reads it only as it starts, so a change needs a restart.")
        before, after = (sorted(map(name_of, config_file.applications(each))) for each in (self.config, config))
        if set(before) - set(after):
            raise SetupError(f"applications: it would end {min(set(before) - set(after))!r}, which needs a restart.")
        held = {port for _, _, port in _listeners(self.config)}
        for section, host, port in _listeners(config):
            if port not in held:
                _check_port(section, host, port)

    def _apply(self, config: Config, is_cancelled: Callable[[], bool]) -> None:
        logger.info("Reloading")
        try:
            self._roll_out(config, is_cancelled)
        except Exception as error:
            try:
                self._roll_out(self.config)
            except SetupError as second:
                raise SetupError(f"{error} Going back failed too: {second}") from None
            raise

    def _roll_out(self, config: Config, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        self._is_intact = False
        _deploy(config)
        _wait_until_applied(config["applications"], is_cancelled)
        _wait_for_old_ingresses(config)
        self._is_intact = True


def add_process_variables(config: Config) -> None:
    """Adds the `env_vars` that a file for `serve run` must name. The controller hands them to our applications."""
    has_tls = config.get("http_options", {}).get("ssl_certfile")
    if not variables.haproxy_can_run():
        logger.info("HAProxy cannot run here, so Serve's default proxy is used")
    if has_tls or not variables.haproxy_can_run():
        use_default_proxy(config)
    given = config_file.env_vars(config.get("controller_options"))
    _set_controller_variables(config, variables.PROCESS_VARIABLES | given)


def use_default_proxy(config: Config) -> None:
    given = config_file.env_vars(config.get("controller_options"))
    _set_controller_variables(config, given | {variables.HAPROXY: "0"})


def _set_controller_variables(config: Config, env_vars: dict[str, str]) -> None:
    config["controller_options"] = {"runtime_env": {"env_vars": env_vars}}  # Serve allows no other key there


def _listeners(config: Config) -> list[tuple[str, str, int]]:
    return [
        (section, *address)
        for application in config_file.applications(config)
        for section, address in ports.listeners(read_settings(application["args"])).items()
    ]


def _check_port(section: str, host: str, port: int) -> None:
    """Serve's proxies and gRPC share a port with whoever else allows it, and each would get some of the requests."""
    if error := ports.why_unusable(host, port):
        fix = "choose another host or port, in the file or with --host and --port"
        raise SetupError(f"{ports.cannot_listen(section, host, port, error)}: {fix}.")


def _deploy(config: Config) -> None:
    try:
        ray_compat.deploy(ServeDeploySchema.model_validate(config), proxy_timeout=proxies.START_SECONDS)
    except (RayError, TimeoutError) as error:
        cause = " ".join(str(getattr(error, "cause", error)).split())
        raise SetupError(f"Serve did not start: {cause}") from None


def _wait_until_applied(applications: list[Config], is_cancelled: Callable[[], bool] = lambda: False) -> None:
    """Not until Serve calls them RUNNING, which waits for the old replicas' last call."""
    names = [name_of(application) for application in applications]
    while not all(map(ray_compat.is_rolled_out, names)):
        if is_cancelled():
            raise SetupError("`parley reload` was interrupted.")
        time.sleep(POLL_SECONDS)
        for name, status in serve.status().applications.items():
            if name in names and status.status == "DEPLOY_FAILED":
                messages = [deployment.message for deployment in status.deployments.values()]
                raise SetupError(_cause("\n".join([status.message, *messages])))


def _wait_for_old_ingresses(config: Config) -> None:
    """They take requests, under the old keys, for as long as Serve gives its proxy to learn of the new ones."""
    env_vars = variables.SERVE_DEFAULTS | os.environ | config_file.env_vars(config.get("controller_options"))
    time.sleep(float(env_vars[variables.DRAINING_PERIOD]) + CLOSING_SECONDS)


def _cause(report: str) -> str:
    """Our own message, if one is inside Serve's report with its tracebacks."""
    _, found, message = report.rpartition(f"{SetupError.__name__}: ")
    return message.splitlines()[0] if found else f"the application failed to start:\n{report.strip()}"
