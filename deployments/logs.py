"""Parley's own log, in a replica or in the command."""

import logging
import sys


def log_to_stderr() -> None:
    logger = logging.getLogger("parley")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)  # in a replica, Serve diverts `sys.stderr` to a file
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
