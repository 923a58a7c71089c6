"""The request, the inputs and the events of a speech sequence. Times are seconds from the stream's start."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

RATE = 16000  # what the engine hears, whatever was sent
MIN_RATE = 8000  # that may be sent
MAX_RATE = 192000
TELEPHONE_RATE = 8000
MAX_SEGMENT_SAMPLES = 20 * RATE
MAX_CLIP = 20_480 * RATE // 1000  # that Parakeet is given: a segment and its padding
Span = tuple[int, int]  # samples
Encoding = Literal["pcm_s16le", "pcm_f32le", "mulaw", "alaw"]
EndedBy = Literal["pause", "length", "flush", "end"]
Secret = Literal["numbers", "pci", "ssn"]
Hotwords = tuple[tuple[str, float], ...]  # each with its strength
SAMPLE_BYTES: dict[Encoding, int] = {"pcm_s16le": 2, "pcm_f32le": 4, "mulaw": 1, "alaw": 1}
LOUDEST = 16.0  # float samples may overshoot 1, but this far they are in another scale
NATURAL_PACE_SECONDS = 2  # a sender that stays live for this long is somebody speaking, and not merely a short clip

# The audio that a sender may have in the engine before it must wait, and how much `Credit` gathers before it is sent.
WINDOW_BYTES = 512 << 10
CREDIT_BYTES = 64 << 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """With the audio from `origin` on, all that a stream needs to carry on anywhere. Positions are samples at RATE."""

    LEAD: ClassVar[int] = 128  # input samples that the resampler reads before the one that it makes, for each 48 kHz
    FRAME: ClassVar[int] = 512  # samples for each score
    DETECTOR_FLOATS: ClassVar[int] = 256

    segment: int = 0  # the number of the next final
    language: str | None = None
    script: str | None = None  # that the stream has been speaking
    skip: int = 0  # segments from here on that have had their results
    origin: int
    detector: bytes  # float32, like `scores`
    # The segmenter's.
    position: int
    floor: int
    start: int | None
    quiet_since: int | None
    scores: bytes

    def offset(self, sample_rate: int) -> int:
        """The sender's sample to go on from."""
        if sample_rate == RATE:
            return self.origin
        return max(0, self.origin * sample_rate // RATE - self.LEAD * math.ceil(sample_rate / 48000))


@dataclass(frozen=True, slots=True)
class Onset:
    """How much speech a segment needs for its `Started`."""

    frames: int = 2
    above: float = 0.5  # the detector's score

    @property
    def seconds(self) -> float:
        return self.frames * Checkpoint.FRAME / RATE


@dataclass(frozen=True, slots=True)
class Wording:
    """What the ingress does to the words before a client sees them."""

    numerals: bool = False
    smart_format: bool = False
    redact: tuple[Secret, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeechRequest:
    model: str
    correlation_id: str
    sample_rate: int = 16000
    encoding: Encoding = "pcm_s16le"
    channels: int = 1
    partials: bool = True
    endpointing_ms: int = 500
    language: str | None = None
    hotwords: Hotwords = ()
    prompt: str = ""
    wording: Wording = Wording()
    speech_events: bool = False  # send `Started`
    onset: Onset = Onset()
    tentative: bool = False  # send `Tentative`
    alternatives: bool = False  # words come with their alternatives
    acknowledge: bool = False  # send `Reached`
    resume: Checkpoint | None = None
    catch_up: int | None = None  # send `CaughtUp` once this many bytes from the stream's start are dealt with
    recording: bool = False  # nobody is waiting for any one word of it, so its segments are heard in windows
    upload: bool = False  # a recording that is on the server, whole
    may_queue: bool = False  # its connection resumes, or all of its audio has come
    admitted: bool = False  # it belongs to a conversation that has got in already
    tenant: str = ""  # whose correlation ID it is

    @property
    def is_new_caller(self) -> bool:
        """If so, it is refused while live callers lag."""
        return not (self.recording or self.may_queue or self.admitted or self.resume)

    @property
    def offset(self) -> int:
        """The first sample that will be sent."""
        return self.resume.offset(self.sample_rate) if self.resume else 0

    @property
    def bytes_per_sample(self) -> int:
        return self.channels * SAMPLE_BYTES[self.encoding]

    @property
    def bytes_per_second(self) -> int:
        return self.sample_rate * self.bytes_per_sample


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
class Alternative:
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
    alternatives: tuple[Alternative, ...] = ()
    attached: bool = False  # no space comes before it, as in Chinese

    def timed(self, start: float, end: float) -> "Word":
        return Word(self.word, start, end, self.confidence, self.alternatives, self.attached)

    @property
    def bare(self) -> str:
        """Without case and punctuation, for comparing two hypotheses."""
        return self.word.casefold().strip(".,?!:;")


def text_of(words: list[Word]) -> str:
    return "".join(word.word if word.attached else f" {word.word}" for word in words).removeprefix(" ")


@dataclass(frozen=True, slots=True)
class Started:
    """Somebody has begun to speak."""

    start: float


@dataclass(frozen=True, slots=True)
class Pausing:
    """A segment may be ending. Audio should not wait for a tick once it reaches one of these offsets."""

    offsets: tuple[int, ...]  # bytes from the stream's start, rising


@dataclass(frozen=True, slots=True)
class Partial:
    """The open segment's current hypothesis."""

    segment: int
    words: list[Word]

    @property
    def text(self) -> str:
        return text_of(self.words)


@dataclass(frozen=True, slots=True)
class Tentative:
    """What the open segment's final is likely to be, if the pause that has begun lasts. Empty once it has not."""

    text: str


@dataclass(frozen=True, slots=True)
class Final:
    """The words of a segment that has ended. They are never revised."""

    segment: int
    words: list[Word]  # at least one
    ended_by: EndedBy
    checkpoint: Checkpoint

    @property
    def text(self) -> str:
        return text_of(self.words)

    @property
    def start(self) -> float:
        return self.words[0].start

    @property
    def end(self) -> float:
        return self.words[-1].end


@dataclass(frozen=True, slots=True)
class Saved:
    """The checkpoint has moved on without a final. Each flush is answered by one of these or by a final."""

    checkpoint: Checkpoint | None  # None only for a flush before any audio, which the ingress answers
    ended_by: EndedBy | None = None
    wordless: bool = False  # the detector heard speech, and the recogniser nothing


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """A worker that took the sequence over has dealt with all the input that was sent again."""


@dataclass(frozen=True, slots=True)
class Done:
    """The ending of a sequence that did not fail."""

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
SpeechEvent = Started | Pausing | Partial | Tentative | Final | Saved | CaughtUp | Done | Credit | Reached
