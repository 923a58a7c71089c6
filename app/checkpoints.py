"""A checkpoint as a client holds it: a version, the fields in MessagePack and a checksum, in base64 for URLs."""

import base64
import zlib

import msgspec
import numpy as np

from app.options import invalid
from engines.speech.types import RATE, Checkpoint

VERSION = b"\x01"
LONGEST = 8192  # in characters; most have about 1,500
MOST_SAMPLES, MOST_REPLAYED = 2**44, 60 * RATE


def write(checkpoint: Checkpoint) -> str:
    body = VERSION + msgspec.msgpack.encode(checkpoint)
    return base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")


def read(text: str) -> Checkpoint:
    try:
        data = base64.b64decode(text[: LONGEST + 1] + "=" * (-len(text) % 4), b"-_", validate=True)
        if len(text) > LONGEST or data[-4:] != _checksum(data[:-4]):
            raise ValueError
        if not data.startswith(VERSION):
            raise invalid("resume: this checkpoint is from a later release of Parley.")
        if not _is_sound(checkpoint := msgspec.msgpack.decode(data[1:-4], type=Checkpoint)):
            raise ValueError
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise invalid("resume: this is not the `checkpoint` of a final, or it was changed or cut short.") from None
    return checkpoint


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _is_sound(saved: Checkpoint) -> bool:
    detector, scores = np.frombuffer(saved.detector, "<f4"), np.frombuffer(saved.scores, "<f4")
    start = saved.position if saved.start is None else saved.start
    return bool(
        0 <= saved.segment < 2**31
        and 0 <= saved.origin <= start <= saved.position <= min(saved.origin + MOST_REPLAYED, MOST_SAMPLES)
        and all(0 <= place <= saved.position + RATE for place in (saved.floor, saved.quiet_since or 0))
        and len(detector) == Checkpoint.DETECTOR_FLOATS
        and np.isfinite(detector).all()
        and (saved.start is None) == (not len(scores))
        and ((scores >= 0) & (scores <= 1)).all()
    )
