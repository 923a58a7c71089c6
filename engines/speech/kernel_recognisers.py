"""Parakeet's two decoders on the vector kernels, and the kernels' place inside other models."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch

from engines.compute import Pass
from engines.kernels.linear import Linear
from engines.kernels.rowwise import lstm_cell
from engines.speech.hotwords import CtcDecoder, Decoder
from engines.speech.kernel_conformer import KernelConformer, linear
from engines.speech.paths import Decoded, Emission, Path, choose_forks, collapse, splice
from engines.speech.recogniser import PASS_SECONDS, Heard, Hints, Speller, with_rivals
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


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


class _Ctc:
    def __init__(self, weights: Weights, config: Any) -> None:
        self.project, self._blank = linear(weights / "ctc_head"), config.pad_token_id

    def decode(
        self, logits: np.ndarray, bounds: np.ndarray, biases: np.ndarray, rivals: Container[int]
    ) -> Pass[list[Decoded]]:
        yield
        return [
            collapse(*_two_likeliest(logits[start:end] + biases[clip]), self._blank, clip in rivals)
            for clip, (start, end) in enumerate(itertools.pairwise(bounds))
        ]

    def decoder(self, logits: np.ndarray, bias: np.ndarray) -> Decoder:
        return CtcDecoder(_log_softmax(logits + bias), self._blank)


class _Transducer:
    """Greedy decoding of all clips in step. Each step gives a token or a blank, and how many frames to skip."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self.config = config
        self.project, self._joint = linear(weights / "encoder_projector"), linear(weights / "joint.head")
        self._embeddings = weights.array("decoder.embedding.weight")
        self._from_lstm, lstm = linear(weights / "decoder.decoder_projector"), weights / "decoder.lstm"
        self._gates = [
            Linear(
                torch.cat([lstm[f"weight_ih_l{layer}"], lstm[f"weight_hh_l{layer}"]], dim=1).bfloat16(),
                lstm[f"bias_ih_l{layer}"] + lstm[f"bias_hh_l{layer}"],
            )
            for layer in range(config.num_decoder_layers)
        ]

    def decode(
        self, encoded: np.ndarray, bounds: np.ndarray, biases: np.ndarray, rivals: Container[int]
    ) -> Pass[list[Decoded]]:
        lengths, memory = np.diff(bounds), self.start(len(biases))
        paths, memories = yield from self._walk(encoded, biases, bounds[:-1], np.zeros_like(lengths), lengths, memory)
        branches: list[Path] = []
        if forks := choose_forks(paths, lengths.tolist(), rivals):
            clips, _, frames, limits = np.array(forks).T
            memory = np.stack([memories[fork.step][fork.clip] for fork in forks])
            branches, _ = yield from self._walk(encoded, biases[clips], bounds[clips], frames, limits, memory, rank=1)
        return splice(paths, forks, branches, self.config.blank_token_id)

    def decoder(self, encoded: np.ndarray, bias: np.ndarray) -> Decoder:
        return _OneClip(self, encoded, bias)

    def start(self, rows: int) -> np.ndarray:
        """A memory for each row: the predictor's output, then each layer's hidden state and cell."""
        memory = np.zeros((rows, 1 + 2 * len(self._gates), self.config.decoder_hidden_size), np.float32)
        self.predict(np.full(rows, self.config.blank_token_id), np.arange(rows), memory)
        return memory

    def join(self, encoded: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' logits, and how many frames to skip."""
        logits, size = self._joint(np.maximum(encoded + predicted, 0)), self.config.vocab_size
        return logits[:, :size], np.take(self.config.durations, logits[:, size:].argmax(1))

    def _walk(
        self,
        encoded: np.ndarray,
        biases: np.ndarray,
        origins: np.ndarray,
        frames: np.ndarray,
        limits: np.ndarray,
        memory: np.ndarray,
        rank: int = 0,
    ) -> Pass[tuple[list[Path], list[np.ndarray]]]:
        """Each row's steps, and the memory before each step. The first step takes the token of this `rank`."""
        config, stalled = self.config, np.zeros_like(frames)
        paths: list[Path] = [[] for _ in frames]
        memories = []
        while len(active := np.flatnonzero(frames < limits)):
            memories.append(memory.copy())
            logits, skips = self.join(encoded[origins[active] + frames[active]], memory[active, 0])
            two, logprobs = _two_likeliest(logits + biases[active])
            tokens = two[:, rank]
            columns = active, tokens, frames[active], skips, logprobs[:, rank], logprobs[:, 0] - logprobs[:, 1]
            for row, *step in zip(*(column.tolist() for column in columns), strict=True):
                paths[row].append(Emission(*step))
            if (spoke := tokens != config.blank_token_id).any():
                self.predict(tokens[spoke], active[spoke], memory)
            skips = np.maximum(skips, ~spoke | (stalled[active] + 1 >= config.max_symbols_per_step))
            stalled[active] = np.where(skips == 0, stalled[active] + 1, 0)
            frames[active] += skips
            rank = 0
            if len(memories) % STEPS_PER_SLICE == 0:
                yield
        return paths, memories

    def predict(self, tokens: np.ndarray, rows: np.ndarray, memory: np.ndarray) -> None:
        x = self._embeddings[tokens]
        for layer, gates in enumerate(self._gates):
            hidden, cell = memory[rows, 2 * layer + 1], memory[rows, 2 * layer + 2]
            lstm_cell(np.ascontiguousarray(gates(np.hstack([x, hidden]))), cell, hidden)
            x, memory[rows, 2 * layer + 1], memory[rows, 2 * layer + 2] = hidden, hidden, cell
        memory[rows, 0] = self._from_lstm(x)


class _OneClip:
    merges_repeats = False

    def __init__(self, transducer: _Transducer, encoded: np.ndarray, bias: np.ndarray) -> None:
        self._transducer, self._encoded, self._bias = transducer, encoded, bias
        self.frames, self.blank, self.start = len(encoded), transducer.config.blank_token_id, transducer.start(1)[0]

    def look(self, frame: int, states: list[Any]) -> tuple[np.ndarray, Sequence[int]]:
        logits, skips = self._transducer.join(self._encoded[frame], np.stack(states)[:, 0])
        return _log_softmax(logits + self._bias), skips.tolist()

    def after(self, states: list[Any], tokens: list[int]) -> Sequence[Any]:
        self._transducer.predict(np.array(tokens), np.arange(len(tokens)), memory := np.stack(states))
        return list(memory)


class KernelParakeet:
    path, detects_language, context_seconds = "kernels", False, 0.0
    pass_seconds = PASS_SECONDS["cpu"]

    def __init__(self, weights: Weights, config: Any, speller: Speller) -> None:
        self.encoder = KernelConformer(weights / "encoder", config.encoder_config)
        self._decoder = _Ctc(weights, config) if config.model_type == "parakeet_ctc" else _Transducer(weights, config)
        self._speller, self.languages = speller, speller.alphabet.languages

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Heard]]:
        encoded, bounds = yield from self.encoder.encode(clips)
        projected, biases = self._decoder.project(encoded), self._speller.biases(hints)
        decoded = yield from self._decoder.decode(projected, bounds, biases, with_rivals(hints))

        def decoder(clip: int) -> Decoder:
            return self._decoder.decoder(projected[bounds[clip] : bounds[clip + 1]], biases[clip])

        return (yield from self._speller.finish(decoded, clips, hints, decoder))


class _KernelLinear(torch.nn.Module):
    def __init__(self, plain: torch.nn.Linear) -> None:
        super().__init__()
        halved = plain.weight.half()  # Whisper's files hold float16 values as float32
        self._linear = Linear(halved if torch.equal(halved.float(), plain.weight) else plain.weight, plain.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._linear(x.flatten(0, -2).numpy())).unflatten(0, x.shape[:-1])


def move_linears_to_kernels(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, _KernelLinear(module))
