"""Any decoder that transformers can drive, over the paged cache. It is also the reference for the kernels."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from parley.engines.runtime.compute import Pass
from parley.engines.runtime.graphs import Graphs, Tensors, bucket
from parley.engines.text.blocks import BLOCK_TOKENS, blocks_for
from parley.engines.text.builtin.groups import Chunk
from parley.engines.types import SetupError

ATTENTION = "parley_paged"
GATHERED_TOKENS = 1 << 16  # of context at once, which bounds the scratch memory of a step
# The shapes of decode steps that are replayed as graphs, as far as they gather no more than that.
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
CONTEXTS = (256, 512, 1024, 2048, 4096, 8192)


def _dispatch(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: Any,
    paged: Callable,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers calls this for each layer's attention, and passes on the `paged` of the model's call."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # to [row, head, size]
    return paged(module, query, key, value, options)[None], None


transformers.AttentionInterface.register(ATTENTION, _dispatch)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, seen: torch.Tensor, options: Any) -> Any:
    """Over [sequence, head, position, size], where `seen` says which keys each query may look at."""
    scale = options.get("scaling")
    cap = options.get("softcap")
    sinks = options.get("s_aux")
    if cap is None and sinks is None:
        # Heads that share keys go in as more queries: with a mask, `enable_gqa` can rule out CUDA's frugal kernels.
        sharing = query.shape[1] // key.shape[1]
        folded = query.unflatten(1, (-1, sharing)).flatten(2, 3)
        seen = seen.repeat(1, 1, sharing, 1)
        mixed = torch.nn.functional.scaled_dot_product_attention(folded, key, value, seen, scale=scale)
        return mixed.unflatten(2, (sharing, -1)).flatten(1, 2)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = (query @ key.mT).float() * scale
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


def _attend_cached(
    query: torch.Tensor, cache: Tensors, slots: torch.Tensor, distance: torch.Tensor, options: Any
) -> Any:
    """Over [sequence, position, head, size], where `distance` is how far each of the `slots` lies behind each query."""
    seen = distance >= 0
    if window := options.get("sliding_window"):
        seen &= distance < window
    keys, values = (states[slots].transpose(1, 2) for states in cache)
    return _attend(query.transpose(1, 2), keys, values, seen, options).transpose(1, 2)


class _Bundle:
    """Chunks of one length, whose attention is one batched call."""

    def __init__(self, members: list[tuple[int, Chunk]], device: torch.device) -> None:
        """Each member is a chunk's first row in the step, and the chunk."""
        _, first_chunk = members[0]
        offsets = np.arange(len(first_chunk.tokens))
        context = np.arange(max(chunk.end for _, chunk in members))
        # Past its end a chunk reads its own last slot again: a stranger's slot could hold NaN, which no mask hides.
        slots = [_slots(chunk, np.minimum(context, chunk.end - 1)) for _, chunk in members]
        self.slots = torch.from_numpy(np.stack(slots)).to(device)
        self.rows = torch.from_numpy(np.stack([row + offsets for row, _ in members])).to(device)
        positions = torch.from_numpy(np.stack([chunk.start + offsets for _, chunk in members])).to(device)
        self.distance = positions[:, None, :, None] - torch.arange(len(context), device=device)


def _slots(chunk: Chunk, positions: np.ndarray) -> np.ndarray:
    """Where in the cache these positions of a chunk's sequence lie."""
    return np.array(chunk.blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS


class TorchModel:
    path = "torch"
    mapped_bytes = 0

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        config = model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if not model.is_backend_compatible() or kinds:
            raise SetupError(
                f"the built-in engine needs transformers' plain attention, and {config.model_type} differs"
            )
        model.set_attn_implementation(ATTENTION)
        self._model = model
        self.graphs = Graphs.on(model.device)
        self._shapes: dict[Any, tuple[torch.Size, torch.Size]] = {}
        self._cache: dict[Any, tuple[torch.Tensor, ...]] = {}

        def measure(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: Any) -> torch.Tensor:
            self._shapes[module] = key.shape[1:], value.shape[1:]
            return query.new_zeros(*query.shape[:2], value.shape[2])

        self._run([0], [0], [0], measure)
        if len(self._shapes) != config.num_hidden_layers:
            raise SetupError(f"the built-in engine needs one attention in each layer, and {config.model_type} differs")
        numbers = sum(key.numel() + value.numel() for key, value in self._shapes.values())
        self.block_bytes = BLOCK_TOKENS * numbers * model.dtype.itemsize

    def allocate(self, blocks: int) -> None:
        """Once, since graphs hold the cache's address."""
        self._scratch = blocks  # one block more, which no sequence owns
        like = {"dtype": self._model.dtype, "device": self._model.device}
        for module, shapes in self._shapes.items():
            self._cache[module] = tuple(torch.empty((blocks + 1) * BLOCK_TOKENS, *shape, **like) for shape in shapes)

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        source, target = torch.tensor([sources, targets], device=self._model.device)
        for states in itertools.chain.from_iterable(self._cache.values()):
            blocks = states.unflatten(0, (-1, BLOCK_TOKENS))
            blocks[target] = blocks[source]

    def forward(self, chunks: list[Chunk]) -> Pass[np.ndarray]:
        padded = None if self.graphs is None else self._pad(chunks)
        if self.graphs is not None and padded:
            yield None
            (logits,) = self.graphs.run(self._decode, *padded)
            return logits[: len(chunks)].float().cpu().numpy()

        device = self._model.device
        starts = list(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        written = np.concatenate([_slots(chunk, np.arange(chunk.start, chunk.end)) for chunk in chunks])
        slots = torch.from_numpy(written).to(device)
        bundles = self._bundle(starts, chunks)

        def attend(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any) -> Any:
            cache = self._cache[module]
            keys, values = cache
            keys[slots] = key
            values[slots] = value
            result = query.new_empty(*query.shape[:2], value.shape[2])
            for bundle in bundles:
                result[bundle.rows] = _attend_cached(query[bundle.rows], cache, bundle.slots, bundle.distance, options)
            return result

        yield None  # transformers' layers cannot pause, so let urgent work in just before them
        return self._run(
            [token for chunk in chunks for token in chunk.tokens],
            [position for chunk in chunks for position in range(chunk.start, chunk.end)],
            [row for end, chunk in zip(starts[1:], chunks, strict=True) for row in range(end - chunk.logits, end)],
            attend,
        )

    def _pad(self, chunks: list[Chunk]) -> Tensors | None:
        """The inputs of `_decode`, for a decode step that fits a bucket. Spare rows live in the scratch block."""
        if any(len(chunk.tokens) != 1 or chunk.logits != 1 for chunk in chunks):
            return None
        rows = bucket(len(chunks), ROWS)
        context = bucket(max(chunk.end for chunk in chunks), CONTEXTS)
        if not rows or not context or rows * context > GATHERED_TOKENS:
            return None
        tokens, positions = np.zeros((2, rows), np.int64)
        tables = np.full((rows, blocks_for(context)), self._scratch, np.int64)
        for row, chunk in enumerate(chunks):
            used = blocks_for(chunk.end)
            tokens[row] = chunk.tokens[0]
            positions[row] = chunk.start
            tables[row, :used] = chunk.blocks[:used]
        return tuple(map(torch.from_numpy, (tokens, positions, tables)))

    def _decode(self, tokens: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor) -> Tensors:
        """One token of each sequence, with nothing left to the host."""
        context = torch.arange(tables.shape[1] * BLOCK_TOKENS, device=tables.device)
        read = context.minimum(positions[:, None])  # as in a bundle, so the last slot read is the one written
        slots = tables.gather(1, read // BLOCK_TOKENS) * BLOCK_TOKENS + read % BLOCK_TOKENS
        distance = positions[:, None, None, None] - context

        def attend(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any) -> Any:
            cache = self._cache[module]
            keys, values = cache
            keys[slots[:, -1]] = key
            values[slots[:, -1]] = value
            return _attend_cached(query[:, None], cache, slots, distance, options)[:, 0].contiguous()

        output = self._model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, paged=attend)
        return (output.logits[0],)

    def _bundle(self, starts: list[int], chunks: list[Chunk]) -> list[_Bundle]:
        """Chunks go together if their contexts are within a factor of two, so that little is padding."""
        alike: dict[tuple[int, int], list[tuple[int, Chunk]]] = {}
        for row, chunk in zip(starts, chunks, strict=False):
            context_bits = max(8, chunk.end.bit_length())
            alike.setdefault((len(chunk.tokens), context_bits), []).append((row, chunk))
        bundles = []
        for (_, context_bits), members in alike.items():
            size = max(1, GATHERED_TOKENS >> context_bits)
            for first in range(0, len(members), size):
                bundles.append(_Bundle(members[first : first + size], self._model.device))
        return bundles

    @torch.no_grad()
    def _run(self, tokens: list[int], positions: list[int], wanted: list[int], paged: Callable) -> np.ndarray:
        device = self._model.device
        output = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=device),
            use_cache=False,
            paged=paged,
        )
        return output.logits[0].float().cpu().numpy()
