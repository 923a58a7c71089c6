"""What the client takes and gives. Times are seconds from the start of the audio."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Literal, TypedDict

Task = Literal["generate", "transcribe", "speak"]
AudioFormat = Literal["wav", "mp3", "opus", "aac", "flac", "pcm"]
Encoding = Literal["pcm_s16le", "pcm_f32le", "mulaw", "alaw"]


def usual_rate(encoding: Encoding) -> int:
    return 8000 if encoding in ("mulaw", "alaw") else 16000


class Message(TypedDict):
    role: str
    content: str


Prompt = str | Sequence[Message]
Recording = str | os.PathLike[str] | bytes | IO[bytes]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0  # of all beams or choices


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    finish_reason: str
    texts: list[str]  # every beam or choice, best first
    usage: Usage = Usage()


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float
    confidence: float | None = None  # only a live stream has it
    speaker: str | None = None  # only a transcript's words have it


@dataclass(frozen=True, slots=True)
class Segment:
    text: str
    start: float
    end: float
    speaker: str | None = None  # A, B, …, where the channels are heard apart


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    duration: float
    words: list[Word]
    segments: list[Segment] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Partial:
    """The current hypothesis for the open segment. An empty one withdraws the one before it."""

    segment: int
    text: str
    speaker: str | None = None


@dataclass(frozen=True, slots=True)
class Final:
    segment: int
    text: str
    start: float
    end: float
    words: list[Word]
    speaker: str | None = None


@dataclass(frozen=True, slots=True)
class Done:
    duration: float


class Voice(TypedDict):
    name: str
    model: str
    aliases: list[str]


class Worker(TypedDict):
    name: str
    pool: str
    node: str
    device: str
    models: dict[str, str]  # the path that each one runs on
    requests: int
    sequences: int
    syntheses: int
    kv_blocks_in_use: int
    busy_seconds: float


class Status(TypedDict):
    requests: int
    sequences: int
    syntheses: int
    kv_blocks_in_use: int
    workers: list[Worker]
