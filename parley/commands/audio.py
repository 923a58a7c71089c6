"""The audio that `parley transcribe` sends: a file or a pipe, decoded here so that its stream can resume."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from parley.app.speech import containers, speakers
from parley.client.types import Encoding
from parley.commands import CommandError

PACED_SECONDS = 0.1  # of each frame, with --live
FLOAT_BYTES = 4


@dataclass
class Audio:
    chunks: Iterator[bytes]
    sample_rate: int
    encoding: Encoding = "pcm_f32le"
    channels: int = 1
    seconds: float | None = None  # a file's, estimated from the share that has been read


@contextmanager
def of_file(path: Path, paced: bool, language: str | None = None, apart: bool = False) -> Iterator[Audio]:
    """With `apart`, it has a channel for each speaker."""
    with path.open("rb") as file:
        if not file.seekable():
            raise CommandError(f"{path} is a pipe: send it to standard input, and give - as the file.")
        size = os.fstat(file.fileno()).st_size

        def measured() -> Iterator[bytes]:
            seconds = 0.0
            for chunk in chunks:
                seconds += len(chunk) / FLOAT_BYTES / audio.channels / audio.sample_rate
                audio.seconds = seconds * size / max(1, file.tell())
                yield chunk
            audio.seconds = seconds

        audio = _decoded(_speakers(file, language) if apart else containers.of_file(file, language, mono=True))
        chunks = audio.chunks
        audio.chunks = _paced(measured(), audio.sample_rate * audio.channels) if paced else measured()
        yield audio


def of_pipe(sample_rate: int, encoding: Encoding, channels: int, language: str | None = None) -> Audio:
    """The arguments describe raw samples; a container describes itself."""
    if os.isatty(0):
        raise CommandError("- reads audio from a pipe, as in `arecord -f S16_LE -r 16000 | parley transcribe -`.")
    opened = containers.of_pipe(_until_interrupted(), language)
    if isinstance(opened, containers.Raw):
        return Audio(opened.chunks, sample_rate, encoding, channels)
    return _decoded(opened)


def _until_interrupted() -> Callable[[int], bytes]:
    """Reads standard input. The first Ctrl-C ends the audio, so that the last words still come."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # so a second one ends the command

    signal.signal(signal.SIGINT, interrupt)

    def read(max_bytes: int) -> bytes:
        while not interrupted:
            if select.select([0], [], [], 0.1)[0]:
                return os.read(0, max_bytes)
        return b""

    return read


def _speakers(file: IO[bytes], language: str | None) -> Iterator[containers.Block]:
    """It reads the file twice, since copies of one signal are known only at its end."""
    likeness = None
    for block in containers.of_file(file, language):
        if not likeness:
            speakers.check_channels(block.channels, "--speakers", needs_several=True)
            likeness = speakers.Likeness(block.channels)
        likeness.add(block)
    return speakers.apart(containers.of_file(file, language), likeness.speakers() if likeness else [])


def _decoded(blocks: Iterator[containers.Block]) -> Audio:
    first = next(blocks, None)
    if first is None:
        return Audio(iter(()), 16000)
    return Audio((block.samples.tobytes() for block in chain([first], blocks)), first.rate, channels=first.channels)


def _paced(chunks: Iterator[bytes], samples_per_second: int) -> Iterator[bytes]:
    due = time.monotonic()
    size = FLOAT_BYTES * round(PACED_SECONDS * samples_per_second)
    for chunk in chunks:
        for start in range(0, len(chunk), size):
            frame = chunk[start : start + size]
            due += len(frame) / FLOAT_BYTES / samples_per_second
            time.sleep(max(0, due - time.monotonic()))
            yield frame
