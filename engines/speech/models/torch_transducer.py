"""Greedy decoding of a transducer (TDT or RNN-T) on torch, in blocks of steps that a graph can replay.

A *state* is one tensor of [part, row, size]: the prediction, then each LSTM layer's hidden state, then their cells.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from parley.engines.runtime.compute import Pass
from parley.engines.runtime.graphs import Tensors
from parley.engines.runtime.overlap import download, upload
from parley.engines.speech.decoding.hotwords import ClipScorer
from parley.engines.speech.decoding.paths import Decoded, Emission, Path, choose_forks, splice

STEPS_PER_BLOCK = 8
STEPS_PER_FRAME = 0.6  # of quick speech, blanks included
STEPS_PER_FRAME_WITHOUT_DURATIONS = 1.6

RunSteps = Callable[..., Tensors]  # `TorchTransducer.steps`, or a replay of it
GreedyPaths = tuple[list[Decoded], Callable[[int], ClipScorer]]  # with a way to search any clip again for hotwords


class TorchTransducer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._durations = torch.tensor(getattr(model.config, "durations", ()), dtype=torch.long, device=model.device)
        self._steps_per_frame = STEPS_PER_FRAME if len(self._durations) else STEPS_PER_FRAME_WITHOUT_DURATIONS

    def initial_state(self, rows: int) -> torch.Tensor:
        blanks = torch.full((rows,), self._model.config.blank_token_id, device=self._durations.device)
        return _predict(self._model, blanks, None)

    def follow(
        self, encoded: torch.Tensor, biases: torch.Tensor, state: torch.Tensor, replay: RunSteps | None
    ) -> Pass[tuple[list[Path], torch.Tensor]]:
        """Each row's best path through all its frames, from its state on, and the state after it."""
        rows = torch.arange(len(encoded), device=encoded.device)
        limits = torch.full_like(rows, encoded.shape[1])
        ahead = self._blocks_ahead(encoded, replay)
        paths, history, _ = yield from self._run(ahead, ahead[0], encoded, biases, rows, rows * 0, limits, state)
        return paths, history[-1][:, 0]

    def _blocks_ahead(self, encoded: torch.Tensor, replay: RunSteps | None) -> list[RunSteps]:
        """A replay is so cheap that one too many costs less than another wait for the host."""
        return [replay] * likely_blocks(encoded.shape[1], self._steps_per_frame) if replay else [self.steps]

    def decode(
        self,
        encoded: torch.Tensor,
        lengths: torch.Tensor,
        biases: torch.Tensor,
        alternatives: set[int],
        replay: RunSteps | None,
    ) -> Pass[GreedyPaths]:
        """`encoded` is [clip, frame, size], and `alternatives` names the clips that want them."""
        blank = self._model.config.blank_token_id
        rows = torch.arange(len(encoded), device=encoded.device)
        initial = self.initial_state(len(rows))
        frames = torch.zeros_like(rows)
        ahead = self._blocks_ahead(encoded, replay)
        paths, history, counts = yield from self._run(ahead, ahead[0], encoded, biases, rows, frames, lengths, initial)

        forks = choose_forks(paths, counts, alternatives)
        branches: list[Path] = []
        if forks:
            clips, steps, frames, limits = upload(torch.tensor(forks), encoded.device).T
            state = torch.cat(history, 1)[:, steps, clips].contiguous()
            second_best: RunSteps = functools.partial(self.steps, rank=1)  # eagerly, since forks come in any number
            branching = self._run([second_best], self.steps, encoded, biases[clips], clips, frames, limits, state)
            branches, _, _ = yield from branching

        def scorer_for(row: int) -> ClipScorer:
            frames = encoded[row, : counts[row]]
            return _TorchTransducerScorer(self._model, self._durations, frames, biases[row], initial[:, row])

        return splice(paths, forks, branches, blank), scorer_for

    def _run(
        self,
        first_blocks: Sequence[RunSteps],
        later_block: RunSteps,
        encoded: torch.Tensor,
        biases: torch.Tensor,
        clips: torch.Tensor,
        frames: torch.Tensor,
        limits: torch.Tensor,
        state: torch.Tensor,
    ) -> Pass[tuple[list[Path], list[torch.Tensor], list[int]]]:
        """Blocks of steps until every row is at its limit, which the host checks only after the first blocks.

        Returns each row's path, the states before each block's steps and then the last one, and the limits.
        """
        symbols = torch.zeros_like(frames)
        blocks = []
        history = []
        next_blocks = first_blocks
        while True:
            for run_steps in next_blocks:
                block, before, frames, symbols, state = run_steps(
                    encoded, biases, clips, limits, frames, symbols, state
                )
                blocks.append(block)
                history.append(before)
            steps, reached, ends = yield from download(torch.cat(blocks, 1), frames, limits)
            if (reached >= ends).all():
                return paths_of(steps.numpy()), [*history, state[:, None]], ends.tolist()
            next_blocks = [later_block]

    def steps(
        self,
        encoded: torch.Tensor,
        biases: torch.Tensor,
        clips: torch.Tensor,
        limits: torch.Tensor,
        frames: torch.Tensor,
        symbols: torch.Tensor,
        state: torch.Tensor,
        rank: int = 0,
    ) -> Tensors:
        """One block of greedy steps for all rows. With a `rank` of 1, the first takes the second-best token.

        `symbols` counts each row's tokens at its present frame. Returns each row's steps, the state before each step,
        and the frames, symbols and state to go on from.
        """
        config = self._model.config
        steps = []
        history = []
        for _ in range(STEPS_PER_BLOCK):
            history.append(state)
            present = encoded[clips, frames.clamp(max=encoded.shape[1] - 1)]
            logits = self._model.joint(state[0], present).float()
            logprobs, two_best = (logits[:, : config.vocab_size] + biases).log_softmax(-1).topk(2)
            tokens = two_best[:, rank]
            skips = _skips(self._durations, logits)
            lead = logprobs[:, 0] - logprobs[:, 1]
            steps.append(torch.stack([frames < limits, tokens, frames, skips, logprobs[:, rank], lead], -1))

            emitted = (tokens != config.blank_token_id) & (frames < limits)
            state = torch.where(emitted[:, None], _predict(self._model, tokens, state), state)
            must_move = ~emitted | (symbols + 1 >= config.max_symbols_per_step)
            skips = skips.maximum(must_move.long())
            symbols = (symbols + 1) * (skips == 0)
            frames = frames + skips
            rank = 0
        return torch.stack(steps, 1), torch.stack(history, 1), frames, symbols, state


def _skips(durations: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """How many frames each row would skip. The logits of the durations, if there are any, come last."""
    return durations[logits[:, -len(durations) :].argmax(-1)] if len(durations) else durations.new_zeros(len(logits))


def likely_blocks(frames: int, steps_per_frame: float = STEPS_PER_FRAME) -> int:
    """How many blocks most speech of this length takes, at most."""
    return math.ceil(frames * steps_per_frame / STEPS_PER_BLOCK)


def paths_of(steps: np.ndarray) -> list[Path]:
    """From [row, step, field], without the steps that a row took past its limit while others were still going."""
    within_limit = steps[..., 0] > 0
    kept = steps[within_limit]
    emissions = map(Emission, *kept[:, 1:4].astype(int).T.tolist(), *kept[:, 4:].T.tolist())
    return [list(itertools.islice(emissions, count)) for count in within_limit.sum(1).tolist()]


class _TorchTransducerScorer:
    """A `ClipScorer`. On a GPU, each of its steps waits for the device."""

    merges_repeats = False

    def __init__(
        self,
        model: Any,
        durations: torch.Tensor,
        encoded: torch.Tensor,
        bias: torch.Tensor,
        initial_state: torch.Tensor,
    ) -> None:
        self._model = model
        self._durations = durations
        self._encoded = encoded
        self._bias = bias
        self.frames = len(encoded)
        self.blank = model.config.blank_token_id
        self.initial_state = initial_state

    def score(self, frame: int, states: list[Any]) -> tuple[np.ndarray, Sequence[int]]:
        config = self._model.config
        predictions = torch.stack(states)[:, 0]
        logits = self._model.joint(predictions, self._encoded[frame].expand(len(states), -1)).float()
        skips = _skips(self._durations, logits).tolist()
        logprobs = (logits[:, : config.vocab_size] + self._bias).log_softmax(-1)
        return logprobs.cpu().numpy(), skips

    def next_states(self, states: list[Any], tokens: list[int]) -> Sequence[Any]:
        on_device = torch.tensor(tokens, device=self._bias.device)
        return _predict(self._model, on_device, torch.stack(states, 1)).unbind(1)


def _predict(model: Any, tokens: torch.Tensor, state: torch.Tensor | None) -> torch.Tensor:
    """The prediction network: the state after each row's token. None stands for the state before any.

    Cell by cell: torch cannot flatten an LSTM's weights in bfloat16, so cuDNN would repack them at every step.
    """
    decoder = model.decoder
    layers = decoder.lstm.all_weights
    x = decoder.embedding(tokens)
    before = x.new_zeros(2 * len(layers), len(x), decoder.lstm.hidden_size) if state is None else state[1:]
    hidden_states = []
    cells = []
    for weights, hidden, cell in zip(layers, *before.chunk(2), strict=True):
        x, new_cell = torch.lstm_cell(x, [hidden, cell], *weights)
        hidden_states.append(x)
        cells.append(new_cell)
    return torch.stack([decoder.decoder_projector(x), *hidden_states, *cells])
