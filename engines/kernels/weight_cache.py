"""Packed weights on disk, which a start maps instead of packing them again.

Like the folder of compiled kernels, this only saves time and memory, so no trouble with it stops a start.
"""

import errno
import fcntl
import hashlib
import logging
import mmap
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parley.engines.kernels import cache
from parley.engines.kernels.target import FEATURES, aligned_zeros

logger = logging.getLogger("parley")

FOLDER = cache.FOLDER.parents[1] / "weights"
MAX_BYTES = 32 << 30  # past this, the models that have gone unused longest are deleted
MIN_FREE_BYTES = 2 << 30  # that are left on the disk


class Piece(NamedTuple):
    """The next part of a named array, along its first axis."""

    name: str
    length: int  # of the whole array
    part: np.ndarray


Arrays = dict[str, np.ndarray]


def load(model: str, version: str, names: Iterable[str], pack: Callable[[], Iterable[Piece]]) -> Arrays:
    """The arrays that `pack` makes. A new `version` of a `model` replaces the one before."""
    slot = _digest(model, *sorted(FEATURES))
    entry = FOLDER / f"{slot}-{_digest(version, cache.FOLDER.name)}"
    names = list(names)
    try:
        if arrays := _map(entry, names):
            return arrays
        FOLDER.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (FOLDER / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of the workers that start together, one packs
            if arrays := _map(entry, names):
                return arrays
            for outdated in FOLDER.glob(f"{slot}-*"):
                shutil.rmtree(outdated)
            _write(entry, pack())
            _evict(keep=entry)
            return {name: _map_array(entry / f"{name}.npy") for name in names}
    except OSError as error:
        advice = "Set XDG_CACHE_HOME to a folder that has room."
        logger.warning("Packed weights cannot be kept (%s), so each start packs them. %s", error, advice)
    return in_memory(pack())


def in_memory(pieces: Iterable[Piece]) -> Arrays:
    arrays: Arrays = {}
    filled: dict[str, int] = {}
    for name, length, part in pieces:
        if name not in arrays:
            arrays[name] = aligned_zeros((length, *part.shape[1:]), part.dtype.type)
        start = filled.get(name, 0)
        filled[name] = start + len(part)
        arrays[name][start : filled[name]] = part
    return arrays


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _map(entry: Path, names: list[str]) -> Arrays | None:
    """None if the entry is missing, or is not whole."""
    try:
        arrays = {name: _map_array(entry / f"{name}.npy") for name in names}
    except (FileNotFoundError, ValueError, EOFError):
        return None
    with suppress(OSError):  # a read-only folder still serves
        os.utime(entry)
    return arrays


def _map_array(path: Path) -> np.ndarray:
    # Nothing writes to them, but Numba would compile every kernel again for arrays that are marked read-only.
    mapped = np.load(path, mmap_mode="c")
    with suppress(AttributeError, OSError):  # only Linux has huge pages to ask for
        mapped.base.madvise(mmap.MADV_HUGEPAGE)
    return np.asarray(mapped)


def _write(entry: Path, pieces: Iterable[Piece]) -> None:
    """The entry gets its name last, so one that has it was written to its end."""
    partial = FOLDER / "partial"
    shutil.rmtree(partial, ignore_errors=True)  # from a start that was killed
    partial.mkdir()
    try:
        for piece in pieces:
            _append(partial / f"{piece.name}.npy", piece)
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _append(path: Path, piece: Piece) -> None:
    _, length, part = piece
    if shutil.disk_usage(FOLDER).free < part.nbytes + MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, f"they would leave under {MIN_FREE_BYTES >> 30} GiB of the disk free")
    with path.open("ab") as file:
        if not file.tell():
            header = {"descr": part.dtype.str, "fortran_order": False, "shape": (length, *part.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)  # which it pads to a cache line
        part.tofile(file)


def _evict(keep: Path) -> None:
    """A worker that has a deleted model mapped keeps it."""
    total = 0
    for entry in sorted(FOLDER.glob("*-*"), key=lambda each: -each.stat().st_mtime):
        total += sum(path.stat().st_size for path in entry.iterdir())
        if total > MAX_BYTES and entry != keep:
            shutil.rmtree(entry)
