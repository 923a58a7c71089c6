"""Parakeet on the vector kernels, with any of its heads, and the kernels as the linear layers of other models."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch

from parley.engines.kernels import formats, kernel_path, transducer
from parley.engines.kernels.formats import Format
from parley.engines.kernels.linear import Linear
from parley.engines.kernels.packing import empty_matrices, pack
from parley.engines.kernels.team import new_team
from parley.engines.runtime.compute import Pass
from parley.engines.runtime.weights import Weights
from parley.engines.speech.decoding.hotwords import ClipScorer, CtcScorer
from parley.engines.speech.decoding.paths import Decoded, Emission, Path, choose_forks, collapse, splice
from parley.engines.speech.models.kernel_conformer import KernelConformer, linear
from parley.engines.speech.recogniser import PASS_SECONDS, Hints, Hypothesis, Speller, with_alternatives
from parley.engines.types import Code, ParleyError, Precision


def _two_likeliest(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best and second-best token, and their log-probabilities."""
    choices = np.array([transducer.two_likeliest(row) for row in logits]).reshape(-1, 4)
    return choices[:, :2].astype(int), choices[:, 2:]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def require_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ParleyError(Code.INTERNAL, "The model produced values that are not finite numbers.")
    return np.ascontiguousarray(values)


class _CtcHead:
    def __init__(self, weights: Weights, config: Any, form: Format) -> None:
        self.project = linear(weights / "ctc_head", form)
        self._blank = config.pad_token_id

    def decode(
        self, logits: np.ndarray, bounds: np.ndarray, biases: np.ndarray, alternatives: Container[int]
    ) -> Pass[list[Decoded]]:
        yield None
        decoded = []
        for clip, (start, end) in enumerate(itertools.pairwise(bounds)):
            tokens, logprobs = _two_likeliest(logits[start:end] + biases[clip])
            decoded.append(collapse(tokens, logprobs, self._blank, clip in alternatives))
        return decoded

    def scorer(self, logits: np.ndarray, bias: np.ndarray) -> ClipScorer:
        return CtcScorer(_log_softmax(logits + bias), self._blank)


class TransducerHead:
    """Greedy decoding of all clips in step. Each step gives a token or a blank, and how many frames to skip."""

    def __init__(self, weights: Weights, config: Any, form: Format) -> None:
        self.project = linear(weights / "encoder_projector", form)
        lstm = weights / "decoder.lstm"
        size = config.decoder_hidden_size
        gates = empty_matrices((config.num_decoder_layers,), 4 * size, 2 * size, form)
        for layer, matrix in enumerate(gates):
            weight = torch.cat([lstm[f"weight_ih_l{layer}"], lstm[f"weight_hh_l{layer}"]], dim=1)
            bias = lstm[f"bias_ih_l{layer}"] + lstm[f"bias_hh_l{layer}"]
            pack(weight, bias, form, matrix)
        self._net = transducer.Transducer(
            embeddings=weights.array("decoder.embedding.weight"),
            gates=gates,
            predictor=linear(weights / "decoder.decoder_projector", form).matrix,
            joint=linear(weights / "joint.head", form).matrix,
            durations=np.array(getattr(config, "durations", ()), np.int64),
            blank=config.blank_token_id,
            max_symbols_per_frame=config.max_symbols_per_step,
        )
        self.initial_state = np.zeros((1, 1 + 2 * len(gates), size), np.float32)
        transducer.predict(new_team(), self._net, np.array([self._net.blank]), np.array([0]), self.initial_state)

    def follow(
        self, encoded: np.ndarray, bounds: np.ndarray, biases: np.ndarray, states: np.ndarray
    ) -> Pass[tuple[list[Path], list[np.ndarray]]]:
        """Each clip's best path from its state on, which is updated in place, and the states before each step."""
        lengths = np.diff(bounds)
        from_the_start = transducer.Cursors(
            origins=bounds[:-1],
            frames=np.zeros_like(lengths),
            limits=lengths,
            symbols=np.zeros_like(lengths),
            biases=biases,
            states=states,
        )
        return (yield from self._run(encoded, from_the_start, first_rank=0))

    def decode(
        self, encoded: np.ndarray, bounds: np.ndarray, biases: np.ndarray, alternatives: Container[int]
    ) -> Pass[list[Decoded]]:
        lengths = np.diff(bounds)
        states = self.initial_state.repeat(len(lengths), axis=0)
        paths, history = yield from self.follow(encoded, bounds, biases, states)

        forks = choose_forks(paths, lengths.tolist(), alternatives)
        branches: list[Path] = []
        if forks:
            clips = [fork.clip for fork in forks]
            from_the_forks = transducer.Cursors(
                origins=bounds[clips],
                frames=np.array([fork.frame for fork in forks]),
                limits=np.array([fork.limit for fork in forks]),
                symbols=np.zeros(len(forks), np.int64),
                biases=biases[clips],
                states=np.stack([history[fork.step][fork.clip] for fork in forks]),
            )
            branches, _ = yield from self._run(encoded, from_the_forks, first_rank=1)
        return splice(paths, forks, branches, self._net.blank)

    def scorer(self, encoded: np.ndarray, bias: np.ndarray) -> ClipScorer:
        return _KernelTransducerScorer(self._net, encoded, bias, self.initial_state[0])

    def _run(
        self, encoded: np.ndarray, cursors: transducer.Cursors, first_rank: int
    ) -> Pass[tuple[list[Path], list[np.ndarray]]]:
        """Move the cursors to their limits. Returns each one's path, and all their states before each step."""
        paths: list[Path] = [[] for _ in cursors.frames]
        history: list[np.ndarray] = []
        while (cursors.frames < cursors.limits).any():
            rank = 0 if history else first_rank
            steps, states = transducer.decode_steps(new_team(), self._net, encoded, cursors, rank)
            history.extend(states)
            for row, token, frame, skip, logprob, lead in steps.tolist():
                paths[int(row)].append(Emission(int(token), int(frame), int(skip), logprob, lead))
            yield None
        return paths, history


class _KernelTransducerScorer:
    """A `ClipScorer`."""

    merges_repeats = False

    def __init__(
        self, net: transducer.Transducer, encoded: np.ndarray, bias: np.ndarray, initial_state: np.ndarray
    ) -> None:
        self._net = net
        self._encoded = encoded
        self._bias = bias
        self.frames = len(encoded)
        self.blank = net.blank
        self.initial_state = initial_state

    def score(self, frame: int, states: list[Any]) -> tuple[np.ndarray, Sequence[int]]:
        predictions = np.stack(states)[:, 0]
        logits, skips = transducer.joint(new_team(), self._net, self._encoded[frame] + predictions)
        return _log_softmax(logits[:, : len(self._bias)] + self._bias), skips.tolist()

    def next_states(self, states: list[Any], tokens: list[int]) -> Sequence[Any]:
        updated = np.stack(states)
        transducer.predict(new_team(), self._net, np.array(tokens), np.arange(len(tokens)), updated)
        return list(updated)


class KernelParakeet:
    detects_language = False
    context_seconds = 0.0
    window_seconds = 0.0
    pass_seconds = PASS_SECONDS["cpu"]

    def __init__(self, weights: Weights, config: Any, speller: Speller, precision: Precision) -> None:
        """Without int8 its weights are rounded to bfloat16, which costs no accuracy that can be measured."""
        self.path = kernel_path(precision)
        self.languages = speller.alphabet.languages
        self._speller = speller
        form = formats.fastest(precision)
        self.encoder = KernelConformer(weights / "encoder", config.encoder_config, form)
        head = _CtcHead if config.model_type == "parakeet_ctc" else TransducerHead
        self._head = head(weights, config, formats.with_finer_inputs(form))

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        encoded, bounds = yield from self.encoder.encode(clips)
        projected = require_finite(self._head.project(encoded))
        biases = self._speller.biases(hints)
        decoded = yield from self._head.decode(projected, bounds, biases, with_alternatives(hints))

        def scorer_for(clip: int) -> ClipScorer:
            return self._head.scorer(projected[bounds[clip] : bounds[clip + 1]], biases[clip])

        return (yield from self._speller.finish(decoded, clips, hints, scorer_for))


class _KernelLinear(torch.nn.Module):
    def __init__(self, plain: torch.nn.Linear, precision: Precision) -> None:
        super().__init__()
        # Whisper's files hold float16 values as float32.
        exact = formats.FLOAT16 if torch.equal(plain.weight.half().float(), plain.weight) else formats.FLOAT32
        form = formats.INT8_PAIRS if precision is Precision.INT8 else exact
        self._linear = Linear(plain.weight, plain.bias, form)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self._linear(x.flatten(0, -2).numpy())
        return torch.from_numpy(y).unflatten(0, x.shape[:-1])


def move_linears_to_kernels(model: torch.nn.Module, precision: Precision) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, _KernelLinear(module, precision))
