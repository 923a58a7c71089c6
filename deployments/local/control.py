"""How `parley reload` reaches `parley serve`: by a socket in the server's folder, which only its user can enter."""

import json
import logging
import os
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger("parley")

FOLDERS = Path("/tmp")  # since a socket's path must be short
FOLDER_PREFIX = "parley-"
READ_SECONDS = 5


class Order(NamedTuple):
    config: str | None  # None for the file that it serves now
    folder: str  # against which relative paths are read


class Answer(NamedTuple):
    succeeded: bool
    message: str


class Control:
    """The server's end."""

    def __init__(self, folder: Path, port: int) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / f"control-{port}"))
        self._listener.listen()

    def attend(self, obey: Callable[[Order, Callable[[], bool]], Answer], seconds: float) -> None:
        """To one order, if one comes in that time. `obey` also gets a way to see whether its sender has left."""
        self._listener.settimeout(seconds)
        try:
            connection, _ = self._listener.accept()
        except TimeoutError:
            return
        connection.settimeout(READ_SECONDS)
        with connection, connection.makefile("rb") as lines:
            try:
                order = Order(*json.loads(lines.readline()))
            except (OSError, TypeError, ValueError):  # as when `find_servers` only looks whether we are here
                return
            if _has_left(connection):  # while it waited for the start, or for another reload
                return
            try:
                answer = obey(order, lambda: _has_left(connection))
            except Exception as error:  # or it would stop the server
                logger.exception("A reload failed")
                answer = Answer(
                    False, f"The reload failed ({type(error).__name__}); the server's output has the cause."
                )
            with suppress(OSError):  # nobody waited for it
                connection.sendall(json.dumps(answer).encode() + b"\n")


def _has_left(connection: socket.socket) -> bool:
    """A sender writes nothing after its order, so all that can be left to read is the end."""
    return bool(select.select([connection], [], [], 0)[0])


def find_servers() -> Iterator[tuple[int, Path]]:
    """This user's that are running, each with its HTTP port."""
    for folder in FOLDERS.glob(f"{FOLDER_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid != os.getuid():
                continue
            for path in folder.glob("control-*"):
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.connect(str(path))
                yield int(path.name.removeprefix("control-")), path


def send(path: Path, order: Order) -> Answer:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
        connection.connect(str(path))
        connection.sendall(json.dumps(order).encode() + b"\n")
        line = lines.readline()
    return Answer(*json.loads(line)) if line else Answer(False, "The server stopped before the reload was done.")
