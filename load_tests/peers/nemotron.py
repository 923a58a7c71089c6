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


def frames_of(model: Any, features: torch.Tensor, frames: int, count: int, **prompt: Any) -> torch.Tensor:
    """The encoder alone, for so many chunks of each clip."""
    caches: dict[str, Any] = {}
    encoded = []
    for chunk in in_chunks(features.to(model.dtype), frames, count):
        output = model.get_audio_features(chunk, use_cache=True, num_lookahead_tokens=frames - 1, **caches, **prompt)
        caches = {"past_key_values": output.past_key_values, "padding_cache": output.padding_cache}
        encoded.append(output.pooler_output)
    return torch.cat(encoded, 1)


def tokens_of(model: Any, features: torch.Tensor, frames: int, count: int, **prompt: Any) -> list[int]:
    """Of one clip. With several, `generate` stops before it has taken all the chunks."""
    chunks = in_chunks(features.to(model.dtype), frames, count)
    (sequence,) = model.generate(input_features=chunks, num_lookahead_tokens=frames - 1, **prompt).sequences.tolist()
    assert next(chunks, None) is None
    return [token for token in sequence if token != model.config.blank_token_id]
