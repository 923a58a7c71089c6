"""Recognisers with their GPU replaced by a wait. The host batches, pads and spells as it does beside a real one."""

import time
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from parley.engines.runtime.compute import Pass
from parley.engines.runtime.graphs import bucket
from parley.engines.speech.chunked.geometry import FRAME, FRAME_MS, Chunking
from parley.engines.speech.chunked.model import Row
from parley.engines.speech.chunked.on_torch import ROWS
from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.decoding.paths import Path, splice
from parley.engines.speech.models import mel
from parley.engines.speech.models.torch_recognisers import CLIPS, FILLER, SAMPLES, TorchRecogniser, graph_batches
from parley.engines.speech.models.torch_transducer import (
    STEPS_PER_BLOCK,
    STEPS_PER_FRAME_WITHOUT_DURATIONS,
    GreedyPaths,
    likely_blocks,
    paths_of,
)
from parley.engines.speech.recogniser import PASS_SECONDS, Speller
from parley.engines.speech.types import RATE

# What an H100 is assumed to take for one batch. None of it is measured.
ENCODER_SECONDS = 0.004  # for its thousand kernels, however small the batch
TIMES_REAL_TIME = 10_000  # padding included. At 15 GFLOP for a second of audio, that is 15% of the card's peak
BLOCK_SECONDS = 0.0006  # for a block of the transducer's steps
CACHE_SECONDS = 0.000012  # for a chunk's 8 MB of keys and values, which cross the memory bus three times

TOKENS = 8193
BLANK = TOKENS - 1
STREAMING_TOKENS = 1025
FRAMES_PER_TOKEN = 3  # with two tokens to a word, a little over two words a second
UNSURE_ONE_IN = 10  # such a clip is heard again, if it is a short final


class Device:
    """It takes one batch after another."""

    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self._free_at = 0.0

    def compute(self, samples: int, blocks: int, more_seconds: float = 0) -> Pass[None]:
        seconds = ENCODER_SECONDS + samples / RATE / TIMES_REAL_TIME + blocks * BLOCK_SECONDS + more_seconds
        self.busy_seconds += seconds
        done_at = max(self._free_at, time.monotonic()) + seconds
        self._free_at = done_at
        yield lambda: time.monotonic() >= done_at
        if (left := done_at - time.monotonic()) > 0:
            time.sleep(left)


def _speller(tokens: int) -> Speller:
    return Speller([b"ing" if token % 2 else b" w%d" % token for token in range(tokens)], FRAME)


class StandIn(TorchRecogniser):
    """For Parakeet."""

    def __init__(self, device: Device) -> None:
        super().__init__(SimpleNamespace(device=torch.device("cpu")), _speller(TOKENS), batched=True)
        self.pass_seconds = PASS_SECONDS["cuda"]
        self._device = device

    def _batches(self, clips: list[np.ndarray]) -> list[list[int]]:
        return graph_batches(clips)

    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, alternatives: set[int]) -> Pass[GreedyPaths]:
        count = bucket(len(clips), CLIPS)
        samples = bucket(max(map(len, clips)), SAMPLES)
        assert count and samples
        mel.pad(clips + [FILLER] * (count - len(clips)), samples)
        blocks = likely_blocks(samples // FRAME)
        yield from self._device.compute(count * samples, blocks)
        return splice(paths_of(_steps(clips, blocks * STEPS_PER_BLOCK)), [], [], BLANK), _no_scorer


class _StreamingStandIn:
    """A `ChunkModel`, for Nemotron."""

    path = "stand-in"
    slots = 2048
    slot_bytes = 0
    max_rows = ROWS[-1]

    def __init__(self, device: Device, chunking: Chunking) -> None:
        self.chunking = chunking
        self._device = device

    def wipe(self, slot: int) -> None:
        pass

    def hear(self, rows: list[Row]) -> Pass[list[Path]]:
        count = bucket(len(rows), ROWS) or len(rows)
        padded = rows + rows[:1] * (count - len(rows))
        np.stack([row.window for row in padded])
        np.stack([row.bias for row in padded])
        blocks = likely_blocks(self.chunking.frames, STEPS_PER_FRAME_WITHOUT_DURATIONS)
        yield from self._device.compute(count * self.chunking.samples, blocks, count * CACHE_SECONDS)

        frames = np.arange(self.chunking.frames)
        tokens, remainders = np.divmod(np.array([[row.start] for row in rows]) + frames, FRAMES_PER_TOKEN)
        tokens[remainders > 0] = STREAMING_TOKENS - 1
        return paths_of(np.stack(np.broadcast_arrays(1, tokens, frames, 0, -0.02, 5), -1))

    def encoded(self, slot: int, frames: int) -> NoReturn:
        _no_scorer(slot)

    def decode(self, encoded: Any, bias: np.ndarray, alternatives: bool) -> NoReturn:
        _no_scorer(0)


def streaming_stand_in(device: Device, chunk_ms: int) -> StreamingRecogniser:
    model = _StreamingStandIn(device, Chunking(chunk_ms // FRAME_MS))
    return StreamingRecogniser(model, _speller(STREAMING_TOKENS), blank=STREAMING_TOKENS - 1, prompts={})


def _steps(clips: list[np.ndarray], count: int) -> np.ndarray:
    """As the device would send them back."""
    lengths = np.array(list(map(len, clips)))[:, None]
    tokens = np.arange(count)
    frames = tokens * FRAMES_PER_TOKEN
    logprobs = np.where(lengths // 32 % UNSURE_ONE_IN, -0.02, -0.4)
    return np.stack(np.broadcast_arrays(frames * FRAME < lengths, tokens, frames, FRAMES_PER_TOKEN, logprobs, 5), -1)


def _no_scorer(_row: int) -> NoReturn:
    raise NotImplementedError("The stand-in knows no hotwords.")
