"""Nemotron's streaming recognisers on the vector kernels. Chunks share the matrix products and nothing else."""

from typing import Any

import numpy as np
import torch

from parley.engines.kernels import chunked, conformer, formats, kernel_path, subsampling
from parley.engines.kernels.formats import Format
from parley.engines.kernels.linear import Linear
from parley.engines.kernels.packing import padded
from parley.engines.kernels.target import aligned_zeros
from parley.engines.kernels.team import new_team
from parley.engines.runtime.compute import Pass
from parley.engines.runtime.weights import Weights
from parley.engines.speech.chunked.geometry import HALVINGS, Chunking, first_row
from parley.engines.speech.chunked.model import Row, ring_frames
from parley.engines.speech.decoding.hotwords import ClipScorer
from parley.engines.speech.decoding.paths import Decoded, Path
from parley.engines.speech.models.kernel_conformer import depthwise, linear, read_layers, read_projection
from parley.engines.speech.models.kernel_recognisers import TransducerHead, require_finite
from parley.engines.speech.models.mel import LogMel
from parley.engines.types import Precision

MAX_STEP_FRAMES = 224  # a CPU is at its full rate by then, and a final may have to wait for a whole step


class _Subsampling:
    """From a chunk's samples to the frames that the layers take. It is cheap, so it keeps no state."""

    def __init__(self, weights: Weights, config: Any, form: Format) -> None:
        stages = [weights / f"layers.{stage}" for stage in range(HALVINGS - 1)]
        self._mel = LogMel(config.num_mel_bins, torch.device("cpu"))
        self._first = depthwise(weights / "conv_in")
        self._stages = [(depthwise(each / "depthwise_conv"), linear(each / "pointwise_conv", form)) for each in stages]
        self._project = read_projection(weights, config, form)
        self._scale = np.float32(config.hidden_size**0.5 if config.scale_input else 1)

    def __call__(self, rows: list[Row]) -> np.ndarray:
        return self._project(np.concatenate(list(map(self._halve, rows)))) * self._scale

    def _halve(self, row: Row) -> np.ndarray:
        x = self._mel.unnormalised(torch.from_numpy(row.window)[None])[0, :, :, None].numpy().copy()
        x[: max(0, -first_row(row.start, 0))] = 0
        x = subsampling.halve_causally(x, *self._first)
        for halvings, (convolution, pointwise) in enumerate(self._stages, 1):
            np.maximum(x, 0, out=x)
            x[: max(0, -first_row(row.start, halvings))] = 0
            x = subsampling.halve_causally(x, *convolution)
            x = np.ascontiguousarray(pointwise(x.reshape(-1, x.shape[2]))).reshape(x.shape)
        return np.maximum(x, 0).reshape(len(x), -1)


class _Prompting:
    """Mixes the language into each frame. Its one-hot input is a bias to look up."""

    def __init__(self, weights: Weights, width: int, form: Format) -> None:
        first = weights["linear_1.weight"]
        self._up = Linear(first[:, :width], weights["linear_1.bias"], form)
        self._biases = first[:, width:].T.contiguous().numpy()
        self._down = linear(weights / "linear_2", form)

    def __call__(self, x: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        return self._down(np.maximum(self._up(x) + self._biases[prompts], 0))


class KernelNemotron:
    """A `ChunkModel`."""

    def __init__(self, weights: Weights, config: Any, chunking: Chunking, slots: int, precision: Precision) -> None:
        self.path = kernel_path(precision)
        self.chunking = chunking
        self.slots = slots
        self.max_rows = max(1, MAX_STEP_FRAMES // chunking.frames)
        encoder = config.encoder_config
        width = encoder.hidden_size
        ring = ring_frames(encoder, chunking)
        form = formats.fastest(precision)
        finer = formats.with_finer_inputs(form)
        self._subsampling = _Subsampling(weights / "encoder.subsampling", encoder, finer)
        self._layers = read_layers(weights / "encoder", encoder, padded(ring), form)
        has_prompts = weights.has("prompt_projector.linear_1.weight")
        self._prompting = _Prompting(weights / "prompt_projector", width, finer) if has_prompts else None
        self._head = TransducerHead(weights, config, finer)

        shapes = (width, ring), (ring, width), (encoder.conv_kernel_size - 1 + chunking.frames, width)
        self._caches = [chunked.Cache(*(aligned_zeros((slots + 1, *each)) for each in shapes)) for _ in self._layers]
        self._encoded = np.zeros((slots, chunking.max_frames, config.decoder_hidden_size), np.float32)
        self._states = self._head.initial_state.repeat(slots, axis=0)
        self._arrays = [*(array for cache in self._caches for array in cache), self._encoded, self._states]
        self.slot_bytes = sum(array[0].nbytes for array in self._arrays)

    def wipe(self, slot: int) -> None:
        for array in self._arrays:
            array[slot] = 0
        self._states[slot] = self._head.initial_state[0]

    def hear(self, rows: list[Row]) -> Pass[list[Path]]:
        frames = self.chunking.frames
        slots = np.array([row.slot for row in rows])
        starts = np.array([row.start for row in rows])
        subsampled = self._subsampling(rows)
        x = aligned_zeros(subsampled.shape)
        x[:] = subsampled
        chunks = chunked.Chunks(slots, starts, frames)
        team = new_team()
        scratch = conformer.scratch_for(team, x, self._layers[0])
        for layer, cache in zip(self._layers, self._caches, strict=True):
            yield None
            chunked.run_layer(team, x, layer, cache, chunks, scratch)
        if self._prompting:
            x = self._prompting(x, np.repeat([row.prompt for row in rows], frames))
        encoded = require_finite(self._head.project(x))
        self._encoded[slots[:, None], starts[:, None] + np.arange(frames)] = encoded.reshape(len(rows), frames, -1)

        states = self._states[slots]
        bounds = np.arange(len(rows) + 1) * frames
        paths, _ = yield from self._head.follow(encoded, bounds, np.stack([row.bias for row in rows]), states)
        is_whole = np.array([row.is_whole for row in rows])
        self._states[slots[is_whole]] = states[is_whole]
        return paths

    def encoded(self, slot: int, frames: int) -> np.ndarray:
        return self._encoded[slot, :frames].copy()

    def decode(self, encoded: np.ndarray, bias: np.ndarray, alternatives: bool) -> Pass[tuple[Decoded, ClipScorer]]:
        bounds = np.array([0, len(encoded)])
        (decoded,) = yield from self._head.decode(encoded, bounds, bias[None], {0} if alternatives else ())
        return decoded, self._head.scorer(encoded, bias)
