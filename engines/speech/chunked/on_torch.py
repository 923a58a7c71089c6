"""Nemotron's streaming recognisers on torch, with transformers' weights: for GPUs, and for CPUs without kernels.

A slot's caches are rings with room for one chunk more than a chunk looks back. So a step spoils nothing that it needs:
it may be repeated, as a graph's capture does, and its shapes never depend on how far a segment has got.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from parley.engines.runtime.compute import Pass, finish
from parley.engines.runtime.graphs import Graphs, Tensors, bucket
from parley.engines.runtime.overlap import upload
from parley.engines.speech.chunked.geometry import Chunking, first_row
from parley.engines.speech.chunked.model import Row, ring_frames
from parley.engines.speech.decoding.hotwords import ClipScorer
from parley.engines.speech.decoding.paths import Decoded, Path
from parley.engines.speech.models.mel import LogMel
from parley.engines.speech.models.torch_transducer import TorchTransducer

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # the shapes of the graphs


class _Places(NamedTuple):
    """Where a step's chunks are in their rings. It is the same for every layer."""

    slots: torch.Tensor  # [row, 1]
    frames: torch.Tensor  # [row, frame]: their numbers in the segment
    distances: torch.Tensor  # [row, 1, frame, ring]: from each frame to each key, as a column of the position keys
    unseen: torch.Tensor  # [row, 1, 1, ring]: the keys from before the segment


class TorchNemotron:
    """A `ChunkModel`. Rows that only fill a graph's shape share one slot past the last."""

    path = "torch"

    def __init__(self, model: Any, chunking: Chunking, slots: int, batched: bool | None = None) -> None:
        """A CPU takes chunks one by one, since a batch would change torch's rounding."""
        config = model.config.encoder_config
        batched = model.device.type != "cpu" if batched is None else batched
        self.chunking = chunking
        self.slots = slots
        self.max_rows = (bucket(slots, ROWS) or ROWS[-1]) if batched else 1
        self.graphs = Graphs.on(model.device)
        self._model = model
        self._mel = LogMel(config.num_mel_bins, model.device)
        self._transducer = TorchTransducer(model)
        self._ring = ring_frames(config, chunking)

        zeros = functools.partial(torch.zeros, device=model.device, dtype=model.dtype)
        layers = model.encoder.layers
        width = config.hidden_size
        self._keys_and_values = zeros(slots + 1, len(layers), self._ring, 2 * width)
        self._gated = zeros(slots + 1, len(layers), config.conv_kernel_size - 1 + chunking.frames, width)
        self._encoded = zeros(slots + 1, chunking.max_frames, model.config.decoder_hidden_size)
        self._initial_state = self._transducer.initial_state(1)[:, 0]
        self._states = self._initial_state.repeat(slots + 1, 1, 1)
        arrays = self._keys_and_values, self._gated, self._encoded, self._states
        self.slot_bytes = sum(array[0].nbytes for array in arrays)

        positions = model.encoder.encode_positions(zeros(1, self._ring, width))[0, : self._ring + chunking.frames - 1]
        by_head = (config.num_attention_heads, -1)
        projected = (layer.self_attn.relative_k_proj(positions).unflatten(1, by_head) for layer in layers)
        self._position_keys = [each.permute(1, 2, 0).contiguous() for each in projected]  # the farthest comes first

    def warm_up(self) -> None:
        """Capture every graph now, so that no caller waits for one. The largest goes first: the rest fit its memory."""
        bias = np.zeros(self._model.config.vocab_size, np.float32)
        filler = Row(self.slots, 0, self.chunking.window(0, bias[:0], 0), 0, bias, is_whole=False)
        for count in reversed(ROWS):
            if count <= self.max_rows:
                finish(self.hear([filler] * count))

    def wipe(self, slot: int) -> None:
        for array in self._keys_and_values, self._gated, self._encoded:
            array[slot].zero_()
        self._states[slot] = self._initial_state

    def hear(self, rows: list[Row]) -> Pass[list[Path]]:
        count = len(rows)
        if self.graphs is not None:
            rows = rows + [rows[0]._replace(slot=self.slots)] * ((bucket(count, ROWS) or count) - count)
        device = self._model.device
        features = self._mel.unnormalised(upload(torch.from_numpy(np.stack([row.window for row in rows])), device))
        biases = upload(torch.from_numpy(np.stack([row.bias for row in rows])), device)
        # The decoder's state after a chunk that is not whole goes to the spare slot.
        numbers = [(row.slot, row.start, row.prompt, row.slot if row.is_whole else self.slots) for row in rows]
        slots, starts, prompts, targets = upload(torch.tensor(numbers), device).T
        replay = None
        if self.graphs is None:
            (encoded,) = yield from self._encode(features, slots, starts, prompts)
        else:
            (encoded,) = self.graphs.run(self._encode_at_once, features, slots, starts, prompts)
            replay = functools.partial(self.graphs.run, self._transducer.steps)
        state = self._states[slots].transpose(0, 1).contiguous()
        paths, state = yield from self._transducer.follow(encoded, biases, state, replay)
        self._states[targets] = state.transpose(0, 1)
        return paths[:count]

    def encoded(self, slot: int, frames: int) -> torch.Tensor:
        return self._encoded[slot, :frames].clone()

    def decode(self, encoded: torch.Tensor, bias: np.ndarray, alternatives: bool) -> Pass[tuple[Decoded, ClipScorer]]:
        lengths = upload(torch.tensor([len(encoded)]), encoded.device)
        biases = upload(torch.from_numpy(bias[None]), encoded.device)
        wanted = {0} if alternatives else set()
        decoded, scorer_for = yield from self._transducer.decode(encoded[None], lengths, biases, wanted, replay=None)
        return decoded[0], scorer_for(0)

    def _encode_at_once(self, *inputs: torch.Tensor) -> Tensors:
        return finish(self._encode(*inputs))

    def _encode(
        self, features: torch.Tensor, slots: torch.Tensor, starts: torch.Tensor, prompts: torch.Tensor
    ) -> Pass[Tensors]:
        model = self._model
        x = self._subsample(features.to(model.dtype), starts) * model.encoder.input_scale
        places = self._places(slots, starts)
        for number, layer in enumerate(model.encoder.layers):
            x = x + 0.5 * layer.feed_forward1(layer.norm_feed_forward1(x))
            x = x + self._attend(number, layer.self_attn, layer.norm_self_att(x), places)
            x = x + self._convolve(number, layer.conv, layer.norm_conv(x), places)
            x = x + 0.5 * layer.feed_forward2(layer.norm_feed_forward2(x))
            x = layer.norm_out(x)
            yield None
        if hasattr(model, "prompt_projector"):
            one_hot = prompts[:, None, None] == torch.arange(model.config.num_prompts, device=x.device)
            x = model.prompt_projector(torch.cat([x, one_hot.to(x.dtype).expand(-1, x.shape[1], -1)], -1))
        encoded = model.encoder_projector(x)
        self._encoded[places.slots, places.frames] = encoded
        return (encoded,)

    def _subsample(self, features: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        def halve(x: torch.Tensor, convolution: Any, halvings: int) -> torch.Tensor:
            numbers = first_row(starts[:, None], halvings) + torch.arange(x.shape[2], device=x.device)
            x = functional.pad(x * (numbers >= 0)[:, None, :, None], convolution.freq_pad)
            return functional.conv2d(x, convolution.weight, convolution.bias, stride=2, groups=convolution.groups)

        subsampling = self._model.encoder.subsampling
        x = halve(features[:, None], subsampling.conv_in, 0).relu()
        for halvings, layer in enumerate(subsampling.layers, 1):
            x = layer.pointwise_conv(halve(x, layer.depthwise_conv, halvings)).relu()
        return subsampling.linear(x.transpose(1, 2).flatten(2))

    def _places(self, slots: torch.Tensor, starts: torch.Tensor) -> _Places:
        frames = starts[:, None] + torch.arange(self.chunking.frames, device=starts.device)
        last = frames[:, -1:]
        key_frames = last - (last - torch.arange(self._ring, device=starts.device)) % self._ring
        columns = self._ring - 1 - (frames[:, :, None] - key_frames[:, None])
        return _Places(slots[:, None], frames, columns[:, None], key_frames[:, None, None] < 0)

    def _attend(self, layer: int, attention: Any, x: torch.Tensor, places: _Places) -> torch.Tensor:
        def by_head(rows: torch.Tensor) -> torch.Tensor:
            return rows.unflatten(2, attention.bias_u.shape).transpose(1, 2)

        cache = self._keys_and_values[:, layer]
        cache[places.slots, places.frames % self._ring] = torch.cat([attention.k_proj(x), attention.v_proj(x)], -1)
        keys, values = map(by_head, cache[places.slots[:, 0]].chunk(2, -1))
        queries = by_head(attention.q_proj(x))
        by_distance = (queries + attention.bias_v[:, None]) @ self._position_keys[layer] * attention.scaling
        by_key = by_distance.gather(3, places.distances.expand(-1, queries.shape[1], -1, -1))
        bias = by_key.masked_fill(places.unseen, -torch.inf)
        attended = functional.scaled_dot_product_attention(queries + attention.bias_u[:, None], keys, values, bias)
        return attention.o_proj(attended.transpose(1, 2).flatten(2))

    def _convolve(self, layer: int, module: Any, x: torch.Tensor, places: _Places) -> torch.Tensor:
        cache = self._gated[:, layer]
        ring = cache.shape[1]
        cache[places.slots, places.frames % ring] = functional.glu(module.pointwise_conv1(x.mT), 1).mT
        oldest_first = (places.frames[:, -1:] + 1 + torch.arange(ring, device=x.device)) % ring
        taps = module.depthwise_conv
        mixed = functional.conv1d(cache[places.slots, oldest_first].mT, taps.weight, taps.bias, groups=taps.groups)
        return module.pointwise_conv2(functional.silu(module.norm(mixed.mT)).mT).mT
