"""Parakeet's two decoders on the vector kernels, and the kernels' place inside wav2vec2."""

import itertools
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from engines.compute import Pass
from engines.kernels.linear import Linear
from engines.kernels.rowwise import lstm_cell
from engines.speech.kernel_conformer import KernelConformer, linear
from engines.speech.paths import Decoded, Emission, Path, choose_forks, collapse, splice
from engines.speech.recogniser import PASS_SECONDS, Speller
from engines.speech.types import Word
from engines.speech.weights import Weights

STEPS_PER_SLICE = 32


def _two_likeliest(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best and second-best token, and their log-probabilities."""
    rows, best = np.arange(len(logits)), logits.argmax(1)
    shifted = logits - logits[rows, best, None]
    logprobs = -np.log(np.exp(shifted).sum(1))
    shifted[rows, best] = -np.inf
    second = shifted.argmax(1)
    return np.stack([best, second], 1), np.stack([logprobs, logprobs + shifted[rows, second]], 1)


class _Ctc:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._head, self._blank = linear(weights / "ctc_head"), config.pad_token_id

    def decode(self, encoded: np.ndarray, bounds: np.ndarray, with_rivals: Container[int]) -> Pass[list[Decoded]]:
        tokens, logprobs = _two_likeliest(self._head(encoded))
        yield
        return [
            collapse(tokens[start:end], logprobs[start:end], self._blank, clip in with_rivals)
            for clip, (start, end) in enumerate(itertools.pairwise(bounds))
        ]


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

    def decode(self, encoded: np.ndarray, bounds: np.ndarray, with_rivals: Container[int]) -> Pass[list[Decoded]]:
        blank, encoded, lengths = self._config.blank_token_id, self._from_encoder(encoded), np.diff(bounds)
        # For each row: the predictor's output, then each layer's hidden state and cell.
        memory = np.zeros((len(lengths), 1 + 2 * len(self._gates), self._config.decoder_hidden_size), np.float32)
        self._predict(np.full(len(lengths), blank), np.arange(len(lengths)), memory)
        paths, memories = yield from self._walk(encoded, bounds[:-1], np.zeros_like(lengths), lengths, memory)
        branches: list[Path] = []
        if forks := choose_forks(paths, lengths.tolist(), with_rivals):
            clips, _, frames, limits = np.array(forks).T
            memory = np.stack([memories[fork.step][fork.clip] for fork in forks])
            branches, _ = yield from self._walk(encoded, bounds[clips], frames, limits, memory, rank=1)
        return splice(paths, forks, branches, blank)

    def _walk(
        self,
        encoded: np.ndarray,
        origins: np.ndarray,
        frames: np.ndarray,
        limits: np.ndarray,
        memory: np.ndarray,
        rank: int = 0,
    ) -> Pass[tuple[list[Path], list[np.ndarray]]]:
        """Each row's steps, and the memory before each step. The first step takes the token of this `rank`."""
        config, durations, stalled = self._config, np.array(self._config.durations), np.zeros_like(frames)
        paths: list[Path] = [[] for _ in frames]
        memories = []
        while len(active := np.flatnonzero(frames < limits)):
            memories.append(memory.copy())
            logits = self._joint(np.maximum(encoded[origins[active] + frames[active]] + memory[active, 0], 0))
            two, logprobs = _two_likeliest(logits[:, : config.vocab_size])
            tokens, skips = two[:, rank], durations[logits[:, config.vocab_size :].argmax(1)]
            columns = active, tokens, frames[active], skips, logprobs[:, rank], logprobs[:, 0] - logprobs[:, 1]
            for row, *step in zip(*(column.tolist() for column in columns), strict=True):
                paths[row].append(Emission(*step))
            if (spoke := tokens != config.blank_token_id).any():
                self._predict(tokens[spoke], active[spoke], memory)
            skips = np.maximum(skips, ~spoke | (stalled[active] + 1 >= config.max_symbols_per_step))
            stalled[active] = np.where(skips == 0, stalled[active] + 1, 0)
            frames[active] += skips
            rank = 0
            if len(memories) % STEPS_PER_SLICE == 0:
                yield
        return paths, memories

    def _predict(self, tokens: np.ndarray, rows: np.ndarray, memory: np.ndarray) -> None:
        x = self._embeddings[tokens]
        for layer, gates in enumerate(self._gates):
            hidden, cell = memory[rows, 2 * layer + 1], memory[rows, 2 * layer + 2]
            lstm_cell(np.ascontiguousarray(gates(np.hstack([x, hidden]))), cell, hidden)
            x, memory[rows, 2 * layer + 1], memory[rows, 2 * layer + 2] = hidden, hidden, cell
        memory[rows, 0] = self._from_lstm(x)


class KernelParakeet:
    path = "kernels"
    pass_seconds = PASS_SECONDS["cpu"]

    def __init__(self, weights: Weights, config: Any, speller: Speller) -> None:
        self.encoder = KernelConformer(weights / "encoder", config.encoder_config)
        self._decoder = _Ctc(weights, config) if config.model_type == "parakeet_ctc" else _Transducer(weights, config)
        self._speller = speller

    def transcribe(self, clips: list[np.ndarray], with_rivals: Container[int] = ()) -> Pass[list[list[Word]]]:
        encoded, bounds = yield from self.encoder.encode(clips)
        decoded = yield from self._decoder.decode(encoded, bounds, with_rivals)
        return [self._speller.words(own, len(clip)) for own, clip in zip(decoded, clips, strict=True)]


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
