"""`parley reload`."""

from pathlib import Path

from parley.commands import CommandError
from parley.deployments.local import control
from parley.terminal import note, write


def reload(config: Path | None, port: int | None) -> None:
    servers = [(its_port, path) for its_port, path in control.find_servers() if port in (None, its_port)]
    if not servers:
        where = f" on port {port}" if port else ""
        raise CommandError(
            f"No `parley serve` of yours runs{where} on this machine. A cluster is updated with `serve deploy CONFIG`."
        )
    if len(servers) > 1:
        ports = ", ".join(str(its_port) for its_port, _ in sorted(servers))
        raise CommandError(f"Several servers of yours run here, on the ports {ports}: choose one with --port.")
    ((port, path),) = servers
    note(f"Reloading the server on port {port}. Its own output shows the progress.")
    answer = control.send(path, control.Order(str(config) if config else None, str(Path.cwd())))
    if not answer.succeeded:
        raise CommandError(answer.message)
    write(f"{answer.message}\n")
