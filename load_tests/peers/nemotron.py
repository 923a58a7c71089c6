"""transformers' own streaming of a Nemotron recogniser: `generate`, fed a chunk of features at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from parley.engines.speech.types import RATE


def features_of(model: Any, clips: list[np.ndarray]) -> torch.Tensor:
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(model.config.encoder_config.num_mel_bins)
    return extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features


def in_chunks(features: torch.Tensor, frames: int, count: int) -> Iterator[torch.Tensor]:
    """The first is seven rows short."""
    for chunk in range(count):
        yield features[:, max(0, 8 * frames * chunk - 7) : 8 * frames * (chunk + 1) - 7]


def tokens_of(model: Any, features: torch.Tensor, frames: int, count: int, **prompt: Any) -> list[list[int]]:
    """Of so many chunks of each clip."""
    chunks = in_chunks(features.to(model.device, model.dtype), frames, count)
    sequences = model.generate(input_features=chunks, num_lookahead_tokens=frames - 1, **prompt).sequences
    return [[token for token in row if token != model.config.blank_token_id] for row in sequences.tolist()]
