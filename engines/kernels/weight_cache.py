"""Packed weights on disk, which a start maps instead of packing them again.

Like the folder of compiled kernels, this only saves time and memory, so no trouble with it stops a start. Nodes may
share it, and on a network a deleted file is gone for those who have it mapped. So whoever uses a file holds a shared
lock on it, and an entry is deleted only if no file of it is locked.
"""

import errno
import fcntl
import hashlib
import logging
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parley.engines.kernels import cache
from parley.engines.kernels.target import FEATURES, aligned_zeros

logger = logging.getLogger("parley")

FOLDER = cache.FOLDER.parents[1] / "packed-weights"
# Past either limit, the models that have gone unused longest are deleted.
MAX_BYTES = 32 << 30
MIN_FREE_BYTES = 8 << 30  # on the disk
MAX_WAIT_SECONDS = 600  # for another worker that is packing the same model
POLL_SECONDS = 0.1

_DIGEST_LENGTH = 24
_ANY_DIGEST = "[0-9a-f]" * _DIGEST_LENGTH  # an entry is named by two: its model's, and its version's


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
        with _taking_turns(FOLDER / f"{slot}.lock"):
            return _map(entry, names) or _replace(slot, entry, names, pack())
    except OSError as error:
        logger.warning("Packed weights cannot be kept in %s (%s), so each start packs them.", FOLDER, error)
    return in_memory(pack())


def is_mapped(array: np.ndarray) -> bool:
    owner = array.base
    return is_mapped(owner) if isinstance(owner, np.ndarray) else owner is not None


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
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


@contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    with path.open("w") as lock:
        while not _try_to_lock(lock.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another worker has been packing them for {MAX_WAIT_SECONDS} s")
            time.sleep(POLL_SECONDS)
        yield


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _map(entry: Path, names: list[str]) -> Arrays | None:
    """None if the entry is missing, or is not whole."""
    try:
        arrays = {name: _map_array(entry / f"{name}.npy") for name in names}
    except (FileNotFoundError, ValueError):
        return None
    with suppress(OSError):  # a read-only folder still serves
        os.utime(entry)
    return arrays


def _map_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # which lasts as long as the mapping
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        # Nothing writes to it, but Numba would compile every kernel again for an array that is marked read-only.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # only Linux has huge pages to ask for
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, dtype, offset=file.tell()).reshape(shape)  # which fails for any other size


def _replace(slot: str, entry: Path, names: list[str], pieces: Iterable[Piece]) -> Arrays:
    """The entry gets its name last, so one that has it was written to its end."""
    for outdated in FOLDER.glob(f"{slot}-{_ANY_DIGEST}"):
        _delete_if_unused(outdated)
    partial = FOLDER / f"{slot}-{_digest(secrets.token_hex())}"  # if this start is killed, it is one more old version
    partial.mkdir()
    try:
        with (partial / "lock").open("w+") as in_use:
            fcntl.flock(in_use, fcntl.LOCK_SH)
            for piece in pieces:
                _make_room(piece.part.nbytes)
                _append(partial / f"{piece.name}.npy", piece)
            for name in names:
                with (partial / f"{name}.npy").open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(entry)
            arrays = _map(entry, names)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if not arrays:
        raise OSError(errno.EIO, "they were changed as they were written")
    _trim()
    return arrays


def _append(path: Path, piece: Piece) -> None:
    _, length, part = piece
    with path.open("ab") as file:
        if not file.tell():
            header = {"descr": part.dtype.str, "fortran_order": False, "shape": (length, *part.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)  # which it pads to a cache line
        part.tofile(file)


def _make_room(size: int) -> None:
    while shutil.disk_usage(FOLDER).free < size + MIN_FREE_BYTES:
        if not any(map(_delete_if_unused, _oldest_first())):
            raise OSError(errno.ENOSPC, f"they would leave under {MIN_FREE_BYTES >> 30} GiB of the disk free")


def _trim() -> None:
    with suppress(FileNotFoundError):  # another worker is at it
        sizes = {entry: sum(path.stat().st_size for path in entry.iterdir()) for entry in _oldest_first()}
        excess = sum(sizes.values()) - MAX_BYTES
        for entry, size in sizes.items():
            if excess > 0 and _delete_if_unused(entry):
                excess -= size


def _oldest_first() -> list[Path]:
    return sorted(FOLDER.glob(f"{_ANY_DIGEST}-{_ANY_DIGEST}"), key=lambda entry: entry.stat().st_mtime)


def _delete_if_unused(entry: Path) -> bool:
    with ExitStack() as held:
        for path in entry.iterdir():
            if not _try_to_lock(held.enter_context(path.open("r+b")).fileno()):
                return False
        for path in entry.iterdir():
            path.unlink()
    shutil.rmtree(entry)  # only now, since NFS keeps a name for a deleted file that is open
    return True
