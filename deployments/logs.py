"""Parley's own log, in a replica or in the command."""

import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("parley")


# `parley serve` sets the variable, so that it can tell our lines from Ray's in what its processes print.
MARK_VARIABLE = "PARLEY_MARK_LOG_LINES"
MARK = "parley| "


class _Formatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
        self._mark = MARK if MARK_VARIABLE in os.environ else ""

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage() if hasattr(record, "bare") else super().format(record)
        return textwrap.indent(text, self._mark) if self._mark else text


def log_to_stderr() -> None:
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)  # in a replica, Serve diverts `sys.stderr` to a file
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


@contextmanager
def logging_failure(what: str) -> Iterator[None]:
    """For errors that Serve shows only in `serve status` and in its log files."""
    try:
        yield
    except Exception as error:
        log_to_stderr()
        logger.error("%s: %s", what, error)
        raise
