"""Silero's voice detector: the chance that each frame of 32 ms is speech."""

import importlib.util
import math
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

from parley.engines.speech.streaming.resampling import Excerpt, Resample, resample

FRAME = 512  # samples
CONTEXT = 64  # a frame is judged together with this many samples of the one before
BINS = 129  # of its spectrum
HOP = 128
STATE_SHAPE = 2, 128  # the LSTM's hidden state and cell
STATE_BYTES = 4 * math.prod(STATE_SHAPE)  # as float32
FRESH_STATE = bytes(STATE_BYTES)
STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
# The digital silence of a gated line leaves Silero deaf to the next sentence, so it hears a faint noise there instead.
DEAD_BELOW = 1e-4  # how far a frame's samples stray from its first
DEAF_FROM = 16 * FRAME  # a stream's first half second cannot hold enough silence for that
COMFORT_NOISE = np.random.RandomState(0).normal(0, 3e-4, CONTEXT + FRAME).astype(np.float32)


def read_weights() -> dict[str, torch.Tensor]:
    # Found, not imported: importing the package sets torch's thread count to 1.
    package = importlib.util.find_spec("silero_vad")
    assert package and package.origin
    return safetensors.torch.load_file(Path(package.origin).parent / "data" / "silero_vad_16k.safetensors")


class Scored(NamedTuple):
    scores: list[float]  # for each frame
    states: memoryview  # after each frame, so that a checkpoint can be made at any of them

    def state_after(self, frame: int) -> bytes:
        return self.states[frame * STATE_BYTES : (frame + 1) * STATE_BYTES].tobytes()


NOTHING_SCORED = Scored([], memoryview(b""))


class Detector(Protocol):
    def score(self, excerpts: list[Excerpt], states: list[bytes]) -> list[Scored]:
        """For each stream: CONTEXT samples and then whole frames, and its state before those."""


class Frontend(NamedTuple):
    """All that the host computes from a stream's bytes: on the kernels, or on the plain path."""

    detector: Detector
    resample: Resample


class TorchDetector:
    """One frame at a time, since torch's rounding depends on the batch."""

    def __init__(self) -> None:
        self._weights = read_weights()

    def score(self, excerpts: list[Excerpt], states: list[bytes]) -> list[Scored]:
        return list(map(self._score_stream, excerpts, states))

    def _score_stream(self, excerpt: Excerpt, before: bytes) -> Scored:
        state = np.frombuffer(before, "<f4").reshape(STATE_SHAPE)
        scores = []
        states = bytearray()
        for number, frame in enumerate(torch.from_numpy(resample(excerpt)).unfold(0, CONTEXT + FRAME, FRAME)):
            is_dead = excerpt.start + number * FRAME >= DEAF_FROM and (frame - frame[0]).abs().max() < DEAD_BELOW
            score, state = self._score(torch.from_numpy(COMFORT_NOISE) if is_dead else frame, state)
            scores.append(score)
            states += state.tobytes()
        return Scored(scores, memoryview(states))

    def _score(self, frame: torch.Tensor, state: np.ndarray) -> tuple[float, np.ndarray]:
        weights = self._weights
        x = F.conv1d(F.pad(frame[None], (0, CONTEXT), "reflect"), weights["stft_conv.weight"], stride=HOP)
        x = torch.hypot(x[:BINS], x[BINS:])
        for name, stride in STRIDES.items():
            x = F.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, padding=1).relu()
        lstm = (weights[f"lstm_cell.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        hidden, cell = torch.lstm_cell(x.T, list(torch.tensor(state)[:, None]), *lstm)
        logit = F.linear(hidden.relu(), weights["final_conv.weight"][..., 0], weights["final_conv.bias"])
        return logit.sigmoid().item(), torch.cat([hidden, cell]).numpy()
