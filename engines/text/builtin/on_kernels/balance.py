"""Finds how to scale each input of a quantised matrix, so that rounding costs the least.

A few of a decoder's inputs are hundreds of times as large as the rest, and the error in their weights would drown all
else. So each input is divided by a factor, and its weights are multiplied by it. Which inputs are large is a property
of the model more than of the text, so random tokens show it, and no text has to be chosen. The pass runs on the
kernels, which give the same bits on any number of cores: every worker packs the same weights.
"""

import numpy as np
import torch

from parley.engines.kernels import decoder
from parley.engines.kernels.packing import padded
from parley.engines.kernels.rowwise import rms_norm
from parley.engines.kernels.team import new_team
from parley.engines.kernels.weight_cache import Arrays
from parley.engines.text.blocks import blocks_for
from parley.engines.text.builtin.groups import Chunk, Group
from parley.engines.text.builtin.on_kernels.architecture import Architecture
from parley.engines.text.builtin.on_kernels.layout import lay_out

SEQUENCES = 4
TOKENS = 64  # in each
FLOOR = 0.1  # of the median size, added to every size, since an input that was quiet here may not always be
SLICE_ROWS = 1024


class Calibration:
    """Takes the random tokens through the model, one layer at a time."""

    def __init__(self, architecture: Architecture, embeddings: torch.Tensor) -> None:
        self._architecture = architecture
        tokens = np.random.default_rng(0).integers(len(embeddings), size=(SEQUENCES, TOKENS))
        start_token = architecture.config.bos_token_id
        if start_token is not None and start_token < len(embeddings):
            tokens[::2, 0] = start_token  # the largest inputs of all come at a sequence's first token
        self._hidden = np.zeros((tokens.size, padded(architecture.width)), np.float32)
        self._hidden[:, : architecture.width] = embeddings[tokens.ravel()].float() * architecture.embedding_scale

        tables = np.arange(SEQUENCES * blocks_for(TOKENS)).reshape(SEQUENCES, -1).tolist()
        self._rows, _ = lay_out([Chunk(Group(None, [], 0), 0, [0] * TOKENS, 0, table, 0) for table in tables])
        self._cache = architecture.empty_cache(self._rows.tables.size, 1, np.int16)

    def advance(self, number: int, layer: Arrays) -> dict[str, np.ndarray]:
        """Run a packed stack of one layer. Returns the mean square of each input of each of its matrices."""
        architecture = self._architecture
        stack = architecture.stack(layer)
        attention = architecture.attention(layer, TOKENS)
        attention = attention._replace(windows=attention.windows[number:], rotations=attention.rotations[number:])
        team = new_team()
        scratch = decoder.new_scratch(team, self._hidden, stack, architecture.heads, self._cache, self._rows)

        energies = {"qkv": self.energy_after_norm(stack.attention_norm[0])}
        decoder.run_sublayers(team, self._hidden, stack, attention, 0, 1, self._cache, self._rows, scratch)
        energies["output"] = np.square(scratch.attended).mean(0)
        energies["gate_up"] = self.energy_after_norm(stack.mlp_norm[0])
        decoder.run_sublayers(team, self._hidden, stack, attention, 1, 2, self._cache, self._rows, scratch)
        energies["down"] = np.square(scratch.gate_up[:, : stack.inner]).mean(0)
        return energies

    def energy_after_norm(self, norm: np.ndarray) -> np.ndarray:
        rows = self._hidden[:, : len(norm)].copy()
        for row in rows:
            rms_norm(row, norm, float(self._architecture.config.rms_norm_eps))
        return np.square(rows).mean(0)


def column_energy(weight: torch.Tensor) -> np.ndarray:
    """NumPy sums it, because torch's order depends on its threads."""
    return np.sum([np.square(rows.float().numpy()).sum(0) for rows in weight.split(SLICE_ROWS)], axis=0)


def factors(input_energy: np.ndarray, weight_energy: np.ndarray) -> np.ndarray:
    """The error of a product grows with the size of both sides, and is least where each input equals its weights."""
    with np.errstate(all="ignore"):
        result = np.sqrt(_relative_size(input_energy) / _relative_size(weight_energy))
    return result if np.isfinite(result).all() else np.ones_like(result)


def _relative_size(energy: np.ndarray) -> np.ndarray:
    size = np.sqrt(energy)
    return size / np.median(size) + np.float32(FLOOR)
