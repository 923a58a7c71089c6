"""Sorts what Ray prints for `parley serve`: Parley's own lines go to the terminal, and the rest to a file."""

import io
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from logging.handlers import RotatingFileHandler
from pathlib import Path

from parley.deployments.folders import keep_from_cleaners
from parley.deployments.logs import MARK, MARK_VARIABLE

MAX_FILE_BYTES = 16 << 20  # and one older file is kept

_OURS = re.compile(rf"(\x1b\[\d+m)*\(.*? pid=\d+[^)]*\)(\x1b\[\d+m)* {re.escape(MARK)}(?P<line>.*)")


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The line is dropped, as on a full disk. A complaint would go to standard error, and so come back here."""


class _Sorter(io.TextIOBase):
    def __init__(self, path: Path) -> None:
        self._file = _File(path, maxBytes=MAX_FILE_BYTES, backupCount=1, errors="backslashreplace")
        self._unfinished = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                if ours := _OURS.match(line):
                    print(ours["line"], file=sys.__stderr__, flush=True)
                else:
                    self._file.emit(logging.makeLogRecord({"msg": line}))
        return len(text)

    def fileno(self) -> int:
        """For Ray's handler of crashes."""
        return 2


@contextmanager
def sorted_output() -> Iterator[Path]:
    """Gives the file, which is kept only after a failure. It must come before Ray is imported."""
    path = Path(tempfile.mkdtemp(prefix="parley-log-"), "ray.log")
    keep_from_cleaners(path.parent)
    os.environ[MARK_VARIABLE] = "1"
    os.environ["RAY_DEDUP_LOGS"] = "0"  # it would take two requests' lines for one
    sorter = _Sorter(path)
    try:
        with redirect_stdout(sorter), redirect_stderr(sorter):
            yield path
    except BaseException:
        if path.exists() and not path.stat().st_size:
            shutil.rmtree(path.parent)
        raise
    shutil.rmtree(path.parent, ignore_errors=True)  # a cleaner of old files may have been first
