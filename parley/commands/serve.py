"""`parley serve`."""

import os
import tempfile
from pathlib import Path

from deployments.environment import private_ray
from deployments.logs import log_to_stderr
from engines.types import SetupError
from parley.commands import CommandError

CONFIG = "serve_config.yaml"


def packaged_config() -> Path:
    """A wheel has it inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return next(path for path in (package / CONFIG, package.parent / CONFIG) if path.is_file())


def serve(path: Path | None) -> None:
    path = path or (Path(CONFIG) if Path(CONFIG).is_file() else packaged_config())
    log_to_stderr()
    # In /tmp, because HAProxy's sockets lie below it and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="parley-", dir="/tmp") as folder:
        environment = private_ray(Path(folder))
        home = environment.pop("HOME")
        os.environ.update(environment)
        from deployments import config_file, launch

        try:
            config = config_file.read(path)  # while `~` still means the user's home
            os.environ["HOME"] = home
            launch.run(config, Path(folder))
        except SetupError as error:
            raise CommandError(f"{path}: {error}") from None
