"""Parakeet's two decoders on the vector kernels, and the kernels' place inside wav2vec2."""

import itertools
from typing import Any

import numpy as np
import torch

from engines.compute import Pass
from engines.kernels.linear import Linear
from engines.kernels.rowwise import lstm_cell
from engines.speech.kernel_conformer import KernelConformer, linear
from engines.speech.recogniser import PASS_SECONDS, Emission, Speller, collapse
from engines.speech.types import Word
from engines.speech.weights import Weights

STEPS_PER_SLICE = 32


def _likeliest(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best token, and its log-probability."""
    return logits.argmax(1), -np.log(np.exp(logits - logits.max(1, keepdims=True)).sum(1))


class _Ctc:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._head, self._blank = linear(weights / "ctc_head"), config.pad_token_id

    def decode(self, encoded: np.ndarray, bounds: np.ndarray) -> Pass[list[list[Emission]]]:
        tokens, logprobs = _likeliest(self._head(encoded))
        yield
        return [collapse(tokens[a:b], logprobs[a:b], self._blank) for a, b in itertools.pairwise(bounds)]


class _Transducer:
    """Greedy decoding of all clips in step. Each step gives a token or a blank, and how many frames to skip."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._config = config
        self._from_encoder, self._joint = linear(weights / "encoder_projector"), linear(weights / "joint.head")
        self._embeddings = weights.array("decoder.embedding.weight")
        self._from_lstm, lstm = linear(weights / "decoder.decoder_projector"), weights / "decoder.lstm"
        self._gates = [
            Linear(
                torch.cat([lstm[f"weight_ih_l{layer}"], lstm[f"weight_hh_l{layer}"]], dim=1).bfloat16(),
                lstm[f"bias_ih_l{layer}"] + lstm[f"bias_hh_l{layer}"],
            )
            for layer in range(config.num_decoder_layers)
        ]

    def decode(self, encoded: np.ndarray, bounds: np.ndarray) -> Pass[list[list[Emission]]]:
        config, count = self._config, len(bounds) - 1
        encoded, durations = self._from_encoder(encoded), np.array(config.durations)
        state = np.zeros((len(self._gates), 2, count, config.decoder_hidden_size), np.float32)
        predicted = self._predict(np.full(count, config.blank_token_id), np.arange(count), state)
        frames, stalled = bounds[:-1].copy(), np.zeros(count, np.int64)
        emissions: list[list[Emission]] = [[] for _ in range(count)]
        for step in itertools.count(1):
            if not len(active := np.flatnonzero(frames < bounds[1:])):
                break
            logits = self._joint(np.maximum(encoded[frames[active]] + predicted[active], 0))
            tokens, logprobs = _likeliest(logits[:, : config.vocab_size])
            skips, spoke = durations[logits[:, config.vocab_size :].argmax(1)], tokens != config.blank_token_id
            for row in np.flatnonzero(spoke):
                clip = active[row]
                frame = int(frames[clip] - bounds[clip])
                emissions[clip].append(Emission(int(tokens[row]), frame, int(skips[row]), float(logprobs[row])))
            if spoke.any():
                predicted[active[spoke]] = self._predict(tokens[spoke], active[spoke], state)
            skips = np.maximum(skips, ~spoke | (stalled[active] + 1 >= config.max_symbols_per_step))
            stalled[active] = np.where(skips == 0, stalled[active] + 1, 0)
            frames[active] += skips
            if step % STEPS_PER_SLICE == 0:
                yield
        return emissions

    def _predict(self, tokens: np.ndarray, clips: np.ndarray, state: np.ndarray) -> np.ndarray:
        x = self._embeddings[tokens]
        for gates, (hiddens, cells) in zip(self._gates, state, strict=True):
            hidden, cell = hiddens[clips], cells[clips]
            lstm_cell(np.ascontiguousarray(gates(np.hstack([x, hidden]))), cell, hidden)
            x, hiddens[clips], cells[clips] = hidden, hidden, cell
        return self._from_lstm(x)


class KernelParakeet:
    path = "kernels"
    pass_seconds = PASS_SECONDS["cpu"]

    def __init__(self, weights: Weights, config: Any, speller: Speller) -> None:
        self.encoder = KernelConformer(weights / "encoder", config.encoder_config)
        self._decoder = _Ctc(weights, config) if config.model_type == "parakeet_ctc" else _Transducer(weights, config)
        self._speller = speller

    def transcribe(self, clips: list[np.ndarray]) -> Pass[list[list[Word]]]:
        encoded, bounds = yield from self.encoder.encode(clips)
        emissions = yield from self._decoder.decode(encoded, bounds)
        return [self._speller.words(own, len(clip)) for own, clip in zip(emissions, clips, strict=True)]


class _KernelLinear(torch.nn.Module):
    def __init__(self, plain: torch.nn.Linear) -> None:
        super().__init__()
        self._linear = Linear(plain.weight, plain.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._linear(x.flatten(0, -2).numpy())).unflatten(0, x.shape[:-1])


def move_linears_to_kernels(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, _KernelLinear(module))
