"""Runs a configuration on a local Ray, as `serve run` does, but ends if the application fails."""

import logging
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import ray
from ray import serve

from parley.app.settings import Settings
from parley.deployments import ray_compat
from parley.deployments.config import config_file
from parley.deployments.graph import read_settings
from parley.deployments.local.control import Control
from parley.deployments.local.rollout import Rollout

logger = logging.getLogger("parley")

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
WATCH_SECONDS = 5


def run(rollout: Rollout, folder: Path, log: Path, announce: Callable[[str, int, Settings, str], None]) -> None:
    """Until interrupted. `folder` is that of `private_ray`, and `log` takes what Ray prints.

    Once every model answers, `announce` gets each application's host, port, settings and route prefix.
    """
    host, port = config_file.http_address(rollout.config)
    applications = config_file.applications(rollout.config)
    rollout.check_ports()
    control = Control(folder, port)
    if applications == rollout.config["applications"]:
        # Ray puts the current folder first on every process's path, where a user's `secrets.py` would hide Python's.
        # Only another application could need it there.
        os.chdir(folder)
    try:
        logger.info("Starting Ray, whose own messages go to %s", log)
        _start_ray()
        rollout.start()
        for application in applications:
            announce(host, port, read_settings(application["args"]), application.get("route_prefix") or "/")
        while True:
            control.attend(rollout.reload, WATCH_SECONDS)
            ray_compat.check_controller()
    except KeyboardInterrupt:
        logger.info("Stopping")
    finally:
        _stop()


def _start_ray() -> None:
    """A signal waits until Ray is up, since Ray cannot take down what it has half started."""
    os.environ.pop("RAY_ADDRESS", None)  # `local` would have anything that inherits it start a Ray of its own
    ray_compat.leave_out_dashboard_and_autoscaler()  # the first would also ask the clouds' metadata addresses
    received: list[int] = []
    for stop in STOP_SIGNALS:
        signal.signal(stop, lambda number, _frame: received.append(number))
    ray.init("local", include_dashboard=False, namespace="serve", logging_level="WARNING")
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def _stop() -> None:
    """A second signal ends the drain."""
    if ray.is_initialized():
        with suppress(KeyboardInterrupt):
            serve.shutdown()
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    ray.shutdown()
