"""Silero's voice detector: the chance that each frame of 32 ms is speech."""

import importlib.util
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F

FRAME, CONTEXT = 512, 64  # a frame is judged together with the end of the one before
BINS, HOP = 129, 128
STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


def fresh_state() -> np.ndarray:
    return np.zeros((2, 128), np.float32)


def read_weights() -> dict[str, torch.Tensor]:
    # Found, not imported: importing the package sets torch's thread count to 1.
    package = importlib.util.find_spec("silero_vad")
    assert package and package.origin
    return safetensors.torch.load_file(Path(package.origin).parent / "data" / "silero_vad_16k.safetensors")


class Detector(Protocol):
    def score(self, frames: list[np.ndarray], states: list[np.ndarray]) -> list[np.ndarray]:
        """For each stream, [frame, CONTEXT + FRAME] to probabilities. Its state moves on in place."""


class TorchDetector:
    """One frame at a time, since torch's rounding depends on the batch."""

    def __init__(self) -> None:
        self._weights = read_weights()

    def score(self, frames: list[np.ndarray], states: list[np.ndarray]) -> list[np.ndarray]:
        return [
            np.array([self._score(torch.tensor(frame), state) for frame in own], np.float32)
            for own, state in zip(frames, states, strict=True)
        ]

    def _score(self, frame: torch.Tensor, state: np.ndarray) -> float:
        weights = self._weights
        x = F.conv1d(F.pad(frame[None], (0, CONTEXT), "reflect"), weights["stft_conv.weight"], stride=HOP)
        x = torch.hypot(x[:BINS], x[BINS:])
        for name, stride in STRIDES.items():
            x = F.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, padding=1).relu()
        lstm = (weights[f"lstm_cell.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        hidden, cell = torch.lstm_cell(x.T, list(torch.tensor(state)[:, None]), *lstm)
        state[:] = torch.cat([hidden, cell]).numpy()
        return (
            F.linear(hidden.relu(), weights["final_conv.weight"][..., 0], weights["final_conv.bias"]).sigmoid().item()
        )
