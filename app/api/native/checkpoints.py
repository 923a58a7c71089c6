"""A checkpoint as a client holds it: a version, each channel's fields in MessagePack and a checksum, in base64."""

import base64
import zlib

import msgspec
import numpy as np

from parley.app.options.validation import invalid
from parley.engines.speech.types import MAX_SEGMENT_SAMPLES, RATE, Checkpoint

VERSION = b"\x01"
MAX_LENGTH = 65536  # in characters; most have about 1,500 for each channel
MAX_SAMPLES = 2**44
MAX_CONTEXT = 11 * RATE  # samples before the open segment
MAX_SKIP = 1000  # no window has so many segments
MAX_SCRIPT_LENGTH = 32


def write(checkpoints: list[Checkpoint | None]) -> str:
    body = VERSION + msgspec.msgpack.encode(checkpoints)
    return base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")


def read(text: str) -> list[Checkpoint | None]:
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError
        padding = "=" * (-len(text) % 4)
        data = base64.b64decode(text + padding, b"-_", validate=True)
        if data[-4:] != _checksum(data[:-4]):
            raise ValueError
        if not data.startswith(VERSION):
            raise invalid("resume: this checkpoint is from a later release of Parley.")
        checkpoints = msgspec.msgpack.decode(data[1:-4], type=list[Checkpoint | None])
        if not any(checkpoints) or not all(_is_valid(each) for each in checkpoints if each):
            raise ValueError
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise invalid("resume: this is not the `checkpoint` of a final, or it was changed or cut short.") from None
    return checkpoints


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _is_valid(saved: Checkpoint) -> bool:
    """Whether an engine could have written it. The checksum is no signature, so a client can send anything."""
    detector = np.frombuffer(saved.detector, "<f4")
    scores = np.frombuffer(saved.scores, "<f4")
    start = saved.position if saved.start is None else saved.start
    return bool(
        0 <= saved.segment < 2**31
        and 0 <= saved.skip <= MAX_SKIP
        and len(saved.script or "") <= MAX_SCRIPT_LENGTH
        and 0 <= saved.origin <= start <= saved.position <= min(start + MAX_SEGMENT_SAMPLES, MAX_SAMPLES)
        and start - saved.origin <= MAX_CONTEXT
        and abs(saved.position - start - len(scores) * saved.FRAME) <= RATE
        and all(0 <= place <= saved.position + RATE for place in (saved.floor, saved.quiet_since or 0))
        and len(detector) == Checkpoint.DETECTOR_FLOATS
        and np.isfinite(detector).all()
        and (saved.start is None) == (not len(scores))
        and ((scores >= 0) & (scores <= 1)).all()
    )
