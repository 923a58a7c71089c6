"""NVIDIA's features: log-mel bands. For Parakeet, each is normalised over its own clip."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers.audio_utils import mel_filter_bank

from parley.engines.runtime.overlap import upload
from parley.engines.speech.types import RATE
from parley.engines.types import SetupError

HOP = 160
WINDOW = 400
FFT = 512
PREEMPHASIS = 0.97
_EXPECTED = {"sampling_rate": RATE, "hop_length": HOP, "win_length": WINDOW, "n_fft": FFT, "preemphasis": PREEMPHASIS}


def check_features(folder: Path) -> None:
    """Refuse a model that was trained on other features than these."""
    for path in folder.glob("*processor_config.json"):
        config = json.loads(path.read_bytes())
        extractor = config.get("feature_extractor", config)
        for key, expected in _EXPECTED.items():
            found = extractor.get(key, expected)
            if found != expected:
                raise SetupError(f"its features have {key} {found}, and Parley computes them with {expected}")


def pad(clips: list[np.ndarray], samples: int, pinned: bool = False) -> torch.Tensor:
    """As [clip, sample], with `samples` at least. What follows each clip is not set: the device masks it."""
    audio = torch.empty((len(clips), max(samples, *map(len, clips))), dtype=torch.float32, pin_memory=pinned)
    for row, clip in zip(audio.numpy(), clips, strict=True):
        row[: len(clip)] = clip
    return audio


class LogMel:
    def __init__(self, bands: int, device: torch.device) -> None:
        filters = mel_filter_bank(FFT // 2 + 1, bands, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self._filters = torch.from_numpy(filters).float().to(device)
        self._window = torch.hann_window(WINDOW, periodic=False, device=device)

    def __call__(self, clips: list[np.ndarray], samples: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Features as [clip, frame, band], padded as if to `samples` at least, and which frames are real."""
        device = self._window.device
        audio = upload(pad(clips, samples, pinned=device.type == "cuda"), device)
        lengths = upload(torch.tensor(list(map(len, clips))), device)[:, None]
        emphasised = audio - PREEMPHASIS * torch.nn.functional.pad(audio[:, :-1], (1, 0))
        emphasised.masked_fill_(torch.arange(audio.shape[1], device=device) >= lengths, 0)
        spectrum = torch.stft(emphasised, FFT, HOP, WINDOW, self._window, pad_mode="constant", return_complex=True)
        features = self._bands(spectrum.mT[:, :-1])

        counts = lengths[:, None] // HOP
        real = torch.arange(features.shape[1], device=device)[:, None] < counts
        mean = (features * real).sum(1, keepdim=True) / counts
        features = (features - mean) * real
        deviation = (features.square().sum(1, keepdim=True) / (counts - 1)).sqrt()
        return features / (deviation + 1e-5), real[..., 0]

    def unnormalised(self, audio: torch.Tensor) -> torch.Tensor:
        """Of [clip, sample], with no padding. The first sample serves only the pre-emphasis."""
        emphasised = audio[:, 1:] - PREEMPHASIS * audio[:, :-1]
        return self._bands(torch.stft(emphasised, FFT, HOP, WINDOW, self._window, center=False, return_complex=True).mT)

    def _bands(self, spectrum: torch.Tensor) -> torch.Tensor:
        power = torch.view_as_real(spectrum).square().sum(-1)
        return torch.log(power @ self._filters + 2**-24)
