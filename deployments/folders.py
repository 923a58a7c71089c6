"""Temporary folders that must last as long as a server runs."""

import fcntl
import os
from pathlib import Path


def keep_from_cleaners(folder: Path) -> None:
    """Until this process ends. systemd-tmpfiles deletes old files from /tmp, but passes over a locked folder."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
