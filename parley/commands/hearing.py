"""Sends one recording of `parley transcribe`, and says what its failure means for the others."""

import errno
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from parley.app.speech.speakers import InTimeOrder, label
from parley.client import Client, ClientError, Done, Final, Partial
from parley.commands import audio
from parley.engines.types import ParleyError

FAILURES = OSError, ParleyError, ClientError
BUFFER_MB = 64  # for each channel
_CODES_OF_ONE_FILE = {"invalid_audio", "too_large", "internal", "cannot_resume"}

Event = Partial | Final | Done


@dataclass(frozen=True)
class Hearing:
    client: Client
    model: str
    speakers: bool
    language: str | None
    options: dict[str, Any]  # the websocket's others

    def events(self, source: audio.Audio, recording: bool, partials: bool = False) -> Generator[Event]:
        """A recording's finals come in the order that they began."""
        events = self.client.live(
            source.chunks,
            sample_rate=source.sample_rate,
            encoding=source.encoding,
            channels=source.channels,
            model=self.model,
            buffer_mb=BUFFER_MB * (source.channels if self.speakers else 1),
            multichannel=self.speakers or None,
            recording=recording or None,
            partials=partials,
            language=self.language,
            **self.options,
        )
        with closing(events):
            yield from _in_time_order(events, source.channels) if self.speakers and recording else events


def stops_every_file(error: Exception) -> bool:
    """Whether the next file would fail in the same way."""
    if isinstance(error, ClientError):
        return error.code not in _CODES_OF_ONE_FILE
    return isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOSPC)


def complaint(name: str, error: Exception) -> str:
    return f"{error.filename or name}: {error.strerror}." if isinstance(error, OSError) else f"{name}: {error}"


def _in_time_order(events: Iterator[Event], speakers: int) -> Iterator[Event]:
    in_order = InTimeOrder[Final](speakers)
    labels = list(map(label, range(speakers)))
    try:
        for event in events:
            if isinstance(event, Final):
                yield from in_order.add(labels.index(event.speaker or ""), event)
            else:
                yield from (*in_order.rest(), event)
    except FAILURES:
        yield from in_order.rest()
        raise
