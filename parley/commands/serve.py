"""`parley serve`."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from parley.app.settings import Settings, host_and_port
from parley.commands import CommandError
from parley.deployments.folders import keep_from_cleaners
from parley.deployments.local import control
from parley.deployments.local.environment import private_ray, private_token
from parley.deployments.local.output import sorted_output
from parley.deployments.local.timers import slow_rays_timers
from parley.deployments.logs import log_to_stderr
from parley.engines.types import SetupError
from parley.terminal import table, write

CONFIG = "serve_config.yaml"
_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def packaged_config() -> Path:
    """A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return next(path for path in (package / CONFIG, package.parent / CONFIG) if path.is_file())


def serve(
    config: Path | None, llm: str | None, asr: str | None, only: list[str] | None, host: str | None, port: int | None
) -> None:
    log_to_stderr()
    results = sys.stdout
    with (
        tempfile.TemporaryDirectory(prefix=control.FOLDER_PREFIX, dir=control.FOLDERS) as folder,
        sorted_output() as log,
    ):
        keep_from_cleaners(Path(folder))
        environment = private_ray(Path(folder)) | private_token(Path(folder))
        del environment["HOME"]  # only the dashboard's process needs it, and `launch` starts none
        os.environ.update(environment)
        slow_rays_timers()
        _end_at_once_on_signals(folder, log.parent)
        try:
            # Ray reads the environment as it is imported, and the import fails if Ray is not one that we know.
            from parley.deployments.config.config_file import Overrides
            from parley.deployments.local import launch
            from parley.deployments.local.rollout import Rollout
        except SetupError as error:
            raise CommandError(str(error)) from None

        try:
            rollout = Rollout(config or packaged_config(), Overrides(llm, asr, host, port, only))
            launch.run(rollout, Path(folder), log, lambda *ready: write(welcome(*ready), results))
        except SetupError as error:
            raise CommandError(f"{config}: {error}" if config else str(error)) from None


def _end_at_once_on_signals(*folders: str | Path) -> None:
    """Until Ray starts. Some libraries turn a `KeyboardInterrupt` in their import into an error, or swallow it."""

    def end(number: int, _frame: object) -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(128 + number)

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, end)


def _reachable(host: str, port: int) -> str:
    """The address at which this machine reaches a listener."""
    return host_and_port(_REACHED_AT.get(host, host), port)


def welcome(host: str, port: int, settings: Settings, route_prefix: str = "/") -> str:
    """The addresses, and requests to try."""
    prefix = route_prefix.rstrip("/")
    url = f"http://{_reachable(host, port)}{prefix}"
    addresses = table(
        ("  Web page", f"{url}/"),
        ("  OpenAI", f"{url}/v1"),
        ("  Triton", f"{url}/v2"),
        ("  gRPC", _reachable(settings.grpc.host, settings.grpc.port)),
    )
    lines = [f"\nParley is ready at http://{host_and_port(host, port)}{prefix}\n", addresses]
    lines.append("Try, with one of its keys in PARLEY_API_KEY:" if settings.api_keys else "Try:")
    where = "" if url == "http://127.0.0.1:8000" else f" --url {url}"
    text_models = list(settings.names("generate"))
    if text_models:
        name = text_models[0]
        key = ' -H "Authorization: Bearer $PARLEY_API_KEY"' if settings.api_keys else ""
        body = '{"text_input": "The capital of France is", "max_tokens": 16}'
        lines.append(f"  curl {url}/v2/models/{name}/generate{key} -d '{body}'")
        lines.append(f'  parley generate "The capital of France is" --max-tokens 16{where}')
    if settings.names("transcribe"):
        lines.append(f"  parley transcribe FILE{where}")
    if settings.names("speak"):
        lines.append(f'  parley speak "Hello there." -o hello.wav{where}')
    return "\n".join(lines) + "\n\n"
