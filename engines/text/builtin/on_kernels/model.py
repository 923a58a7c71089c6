"""A dense decoder on the vector kernels."""

from pathlib import Path

import numpy as np
import transformers

from parley.engines.kernels import decoder, kernel_path
from parley.engines.kernels.attention import Rows
from parley.engines.kernels.linear import product
from parley.engines.kernels.packing import padded
from parley.engines.kernels.rowwise import rms_norm, soft_cap
from parley.engines.kernels.team import new_team
from parley.engines.kernels.weight_cache import is_mapped
from parley.engines.runtime.compute import Pass
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.on_kernels.architecture import Architecture
from parley.engines.text.builtin.on_kernels.layout import lay_out
from parley.engines.text.builtin.on_kernels.weights import load_arrays
from parley.engines.types import Precision

SLICE_MULTIPLICATIONS = 4e9  # between pauses: about 25 ms on two cores
MIN_ROWS = 8  # fewer take as long, because reading the weights is the cost


class KernelModel:
    def __init__(
        self, folder: Path, config: transformers.PreTrainedConfig, context_length: int, precision: Precision
    ) -> None:
        self.path = kernel_path(precision)
        self._architecture = architecture = Architecture(config)
        arrays = load_arrays(folder, architecture, precision)
        self._embeddings = arrays.pop("embeddings")
        self.mapped_bytes = sum(array.nbytes for array in arrays.values() if is_mapped(array))
        self._layers = architecture.stack(arrays)
        self._attention = architecture.attention(arrays, context_length)
        self._final_norm = arrays["final_norm"]
        self._head = arrays["head"]
        # A long context is as many bytes to read as the weights, so only `none` keeps it in float32.
        self._cache_element = np.float32 if precision is Precision.FLOAT else np.int16
        self.allocate(1)
        self.block_bytes = sum(states.nbytes for states in self._cache)

    def allocate(self, blocks: int) -> None:
        self._cache = self._architecture.empty_cache(blocks, self._architecture.layers, self._cache_element)

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for states in self._cache:
            for source, target in zip(sources, targets, strict=True):
                states[target] = states[source]

    def forward(self, chunks: list[Chunk]) -> Pass[np.ndarray]:
        hidden = self._embed([token for chunk in chunks for token in chunk.tokens])
        rows, wanted = lay_out(chunks)
        context = sum(len(chunk.tokens) * chunk.end for chunk in chunks)
        sublayers = 2 * self._architecture.layers
        if len(wanted) == len(hidden):
            yield from self._run(hidden, range(sublayers), rows, context)
        else:  # the last MLP leaves nothing in the cache, so only the rows that need logits take it
            yield from self._run(hidden, range(sublayers - 1), rows, context)
            hidden = hidden[wanted]
            if not wanted:
                return np.empty((0, len(self._embeddings)), np.float32)
            yield from self._run(hidden, range(sublayers - 1, sublayers), rows, 0)
        return self._logits(hidden)

    def _embed(self, tokens: list[int]) -> np.ndarray:
        hidden = np.zeros((len(tokens), padded(self._architecture.width)), np.float32)
        rows = self._embeddings[tokens]
        if rows.dtype == np.uint16:  # bfloat16, which NumPy lacks
            rows = (rows.astype(np.uint32) << 16).view(np.float32)
        hidden[:, : self._architecture.width] = rows
        hidden *= self._architecture.embedding_scale
        return hidden

    def _run(self, hidden: np.ndarray, sublayers: range, rows: Rows, context: int) -> Pass[None]:
        """`context` is how many positions the rows attend to, in all."""
        architecture = self._architecture
        per_layer = max(len(hidden), MIN_ROWS) * architecture.layer_size + 2 * context * architecture.width
        stride = max(1, int(2 * SLICE_MULTIPLICATIONS / per_layer))
        team = new_team()
        scratch = decoder.new_scratch(team, hidden, self._layers, architecture.heads, self._cache, rows)
        for first in sublayers[::stride]:
            if first != sublayers.start:
                yield None
            last = min(first + stride, sublayers.stop)
            decoder.run_sublayers(team, hidden, self._layers, self._attention, first, last, self._cache, rows, scratch)

    def _logits(self, hidden: np.ndarray) -> np.ndarray:
        for row in hidden:
            rms_norm(row, self._final_norm, self._layers.epsilon)
        normed = np.ascontiguousarray(hidden[:, : self._architecture.width])
        logits = product(new_team(), normed, self._head)
        if self._architecture.logit_cap:
            soft_cap(logits.ravel(), np.float32(self._architecture.logit_cap))
        return logits[:, : len(self._embeddings)]
