"""Who spoke, in a recording with a speaker on each channel. For the server and for `parley transcribe`."""

import math
import string
from collections import deque
from collections.abc import Generator, Iterable
from typing import Generic, Protocol, TypeVar

import numpy as np

from parley.app.options.speech_refusals import ONE_CHANNEL, unsupported
from parley.app.speech.containers import Block
from parley.engines.speech.mixing import Mixer
from parley.engines.types import Code, ParleyError

MAX_CHANNELS = 8
# Two channels are one signal if their loudness rises and falls together. That survives a gain, a codec and a delay.
LEVEL_SECONDS = 0.05
ALIKE_FROM = 0.97  # a correlation

Speakers = list[list[int]]  # the channels of each


class Timed(Protocol):
    @property
    def start(self) -> float: ...


Turn = TypeVar("Turn", bound=Timed)


def label(speaker: int) -> str:
    return string.ascii_uppercase[speaker]


def check_channels(count: int, option: str, needs_several: bool) -> None:
    """`option` is what asked for them to be heard apart."""
    if count == 1 and needs_several:
        raise unsupported(option, ONE_CHANNEL)
    if count > MAX_CHANNELS:
        raise ParleyError(Code.TOO_LARGE, f"{option}: the audio has {count} channels, and the limit is {MAX_CHANNELS}.")


class Likeness:
    """Finds the channels that are copies of one signal."""

    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._count = 0
        self._sums = np.zeros(channels)
        self._products = np.zeros((channels, channels))

    def add(self, block: Block) -> None:
        """Raises ParleyError if its channels cannot be given to speakers."""
        if block.channels != self._channels:
            problem = f"The audio changes from {self._channels} channels to {block.channels}, so who speaks is unknown."
            raise ParleyError(Code.INVALID_AUDIO, problem)
        size = round(LEVEL_SECONDS * block.rate)
        frames = block.samples[: len(block.samples) // size * size].T.reshape(self._channels, -1, size)
        levels = frames.std(axis=2).astype(np.float64)
        self._count += levels.shape[1]
        self._sums += levels.sum(axis=1)
        self._products += levels @ levels.T

    def speakers(self) -> Speakers:
        covariance = self._products - np.outer(self._sums, self._sums) / max(self._count, 1)
        spread = np.sqrt(covariance.diagonal().clip(0))
        alike = covariance > ALIKE_FROM * np.outer(spread, spread)
        speakers: Speakers = []
        for channel in range(self._channels):
            same = next((channels for channels in speakers if alike[channels[0], channel]), None)
            if same is None:
                speakers.append([channel])
            else:
                same.append(channel)
        return speakers


def apart(blocks: Iterable[Block], speakers: Speakers) -> Generator[Block]:
    """With one channel for each speaker."""
    mixers: list[Mixer] = []
    for block in blocks:
        mixers = mixers or [Mixer(block.rate, len(channels)) for channels in speakers]
        voices = [mixer.mix(block.samples[:, channels]) for mixer, channels in zip(mixers, speakers, strict=True)]
        yield Block(block.rate, np.stack(voices, axis=1))


class InTimeOrder(Generic[Turn]):
    """Merges the speakers' turns. One is passed on when no other speaker can have an earlier one."""

    def __init__(self, speakers: int) -> None:
        self._waiting = [deque[Turn]() for _ in range(speakers)]
        self._silent_until = [-math.inf] * speakers

    def add(self, speaker: int, turn: Turn) -> list[Turn]:
        self._waiting[speaker].append(turn)
        return self.advance(speaker, turn.start)

    def advance(self, speaker: int, seconds: float) -> list[Turn]:
        """No later turn of this speaker begins before this time."""
        self._silent_until[speaker] = seconds
        ready = []
        while any(turns and turns[0].start <= min(self._silent_until) for turns in self._waiting):
            ready.append(self._take_first())
        return ready

    def rest(self) -> list[Turn]:
        return [self._take_first() for _ in range(sum(map(len, self._waiting)))]

    def _take_first(self) -> Turn:
        return min(filter(None, self._waiting), key=lambda turns: turns[0].start).popleft()
