"""The request, the inputs and the events of a speech sequence. Times are seconds from the stream's start."""

from dataclasses import dataclass
from typing import ClassVar, Literal

Encoding = Literal["pcm_s16le", "pcm_f32le", "mulaw", "alaw"]
SAMPLE_BYTES: dict[Encoding, int] = {"pcm_s16le": 2, "pcm_f32le": 4, "mulaw": 1, "alaw": 1}
LOUDEST = 16.0  # float samples may overshoot 1, but this far they are in another scale

# The audio that a sender may have in the engine before it must wait, and how much `Credit` gathers before it is sent.
WINDOW_BYTES = 512 << 10
CREDIT_BYTES = 64 << 10


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeechRequest:
    model: str
    correlation_id: str
    sample_rate: int = 16000
    encoding: Encoding = "pcm_s16le"
    channels: int = 1
    partials: bool = True
    endpointing_ms: int = 500
    rivals: bool = False  # words come with their rivals
    acknowledge: bool = False  # send `Reached`

    @property
    def bytes_per_second(self) -> int:
        return self.sample_rate * self.channels * SAMPLE_BYTES[self.encoding]


@dataclass(frozen=True, slots=True)
class Audio:
    data: bytes  # cut anywhere
    live: bool = True  # arriving at about the pace of speech, so somebody is waiting


@dataclass(frozen=True, slots=True)
class Flush:
    """End the open segment here."""

    COST: ClassVar[int] = 64  # in bytes of credit, so that a flood of them is held back like audio


@dataclass(frozen=True, slots=True)
class End:
    """No audio follows."""


@dataclass(frozen=True, slots=True)
class Rival:
    """What may have been said instead of a word and the `replaces - 1` after it."""

    replaces: int
    words: tuple[str, ...]
    cost: float  # how much less likely that is, in natural logs


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float
    confidence: float
    rivals: tuple[Rival, ...] = ()


@dataclass(frozen=True, slots=True)
class Partial:
    segment: int
    text: str


@dataclass(frozen=True, slots=True)
class Final:
    segment: int
    text: str
    start: float
    end: float
    words: list[Word]


@dataclass(frozen=True, slots=True)
class Done:
    duration: float


@dataclass(frozen=True, slots=True)
class Credit:
    """The engine has taken in this many more bytes."""

    size: int


@dataclass(frozen=True, slots=True)
class Reached:
    """Every segment that ends within this many bytes of the stream's start has had its final."""

    position: int


SpeechInput = Audio | Flush | End
SpeechEvent = Partial | Final | Done | Credit | Reached
