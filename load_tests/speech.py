"""Recordings, a websocket client that streams them, and word error rates."""

import asyncio
import csv
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jiwer
import numpy as np
import soundfile
from websockets import ConnectionClosed
from websockets.asyncio.client import ClientConnection, connect
from whisper_normalizer.english import EnglishTextNormalizer

END, FLUSH = json.dumps({"type": "end"}), json.dumps({"type": "flush"})


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    samples: np.ndarray  # int16
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @property
    def floats(self) -> np.ndarray:
        return self.samples / np.float32(32768)

    def frames(self, seconds: float = 0.1) -> list[bytes]:
        return cut(self.samples.tobytes(), 2 * round(seconds * self.rate))


def cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def read_recordings(folder: Path, subset: str | None = None) -> list[Recording]:
    """`transcripts.tsv` has the columns `file` and `text`; `sets.tsv`, needed for a subset, has `file` and `set`."""
    rows = read_table(folder / "transcripts.tsv")
    if subset:
        wanted = {row["file"] for row in read_table(folder / "sets.tsv") if row["set"] == subset}
        rows = [row for row in rows if row["file"] in wanted]
    return [
        Recording(folder / row["file"], row["text"], *soundfile.read(folder / row["file"], dtype="int16"))
        for row in rows
    ]


def word_error_rate(references: Iterable[str], hypotheses: Iterable[str]) -> float:
    """In per cent, after Whisper's normaliser."""
    normalise = EnglishTextNormalizer()
    return 100 * jiwer.wer([normalise(text) for text in references], [normalise(text) for text in hypotheses])


@dataclass
class Transcript:
    """All that the server sent, and when, in seconds from the first frame."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    @property
    def ending(self) -> dict[str, Any]:
        return self.messages[-1]

    @property
    def text(self) -> str:
        if self.ending["type"] != "done":
            raise RuntimeError(f"The stream ended with {self.ending}")
        return self.ending["text"]

    def of(self, kind: str) -> list[dict[str, Any]]:
        """The messages of one type, without the ID that makes them differ between runs."""
        return [
            {key: value for key, value in message.items() if key != "correlation_id"}
            for message in self.messages
            if message["type"] == kind
        ]


def open_stream(url: str, model: str = "asr", **query: Any) -> connect:
    address = f"{url.replace('http', 'ws', 1)}/v2/models/{model}/stream?{urlencode(query)}"
    return connect(address, compression=None, max_size=None, proxy=None, open_timeout=60)


async def listen(socket: ClientConnection) -> Transcript:
    transcript, began = Transcript(), time.perf_counter()
    async for message in socket:
        transcript.messages.append(json.loads(message))
        transcript.times.append(time.perf_counter() - began)
    return transcript


async def stream(
    url: str, frames: Iterable[bytes | str], model: str = "asr", every: float = 0, **query: Any
) -> Transcript:
    """Send the frames as they are, one each `every` seconds, and read until the server closes."""
    async with open_stream(url, model, **query) as socket:
        listening, began = asyncio.create_task(listen(socket)), time.perf_counter()
        with suppress(ConnectionClosed):
            for count, frame in enumerate(frames, 1):
                await asyncio.sleep(began + count * every - time.perf_counter())
                await socket.send(frame)
        return await listening


async def transcribe(url: str, recordings: list[Recording], model: str = "asr", at_once: int = 8, **query: Any) -> list[Transcript]:
    """Flat out."""
    turns = asyncio.Semaphore(at_once)

    async def one(recording: Recording) -> Transcript:
        async with turns:
            return await stream(url, [*recording.frames(0.5), END], model, sample_rate=recording.rate, **query)

    return await asyncio.gather(*map(one, recordings))
