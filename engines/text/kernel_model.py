"""The Llama, Mistral, Qwen2 and Qwen3 families on the vector kernels."""

from typing import Any

import numpy as np
import torch
import transformers

from engines.compute import Pass
from engines.kernels import decoder
from engines.kernels.linear import Linear, empty_panels, pack, padded
from engines.kernels.target import aligned_zeros
from engines.text.blocks import BLOCK_TOKENS
from engines.text.scheduler import Chunk

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SLICE_MULTIPLICATIONS = 4e9  # between pauses: about 25 ms on two cores
FEWEST_ROWS = 8  # fewer take as long, because reading the weights is the cost


def why_unsupported(config: transformers.PreTrainedConfig) -> str | None:
    if config.model_type not in FAMILIES:
        return f"the kernels cover {', '.join(FAMILIES)}, not {config.model_type}"
    if config.hidden_act != "silu":
        return f"the kernels have SiLU, not {config.hidden_act}"
    if getattr(config, "quantization_config", None):
        return "the checkpoint is quantized"
    return None


def _vectors(rows: list[list[torch.Tensor | None]]) -> np.ndarray:
    """One row per layer, joined from its parts; empty where the model has none."""
    joined = [torch.cat([torch.empty(0), *(part.float() for part in row if part is not None)]) for row in rows]
    return torch.stack(joined).detach().numpy()


def _projection(layers: torch.nn.ModuleList, *names: str) -> tuple[np.ndarray, np.ndarray]:
    """The named linear layers as one, for every layer: panels and biases."""
    parts: list[list[Any]] = [[layer.get_submodule(name) for name in names] for layer in layers]
    outputs, first = sum(len(part.weight) for part in parts[0]), parts[0][0].weight
    panels = empty_panels((len(layers), outputs, first.shape[1]), first.dtype)
    for linears, target in zip(parts, panels, strict=True):
        pack(torch.cat([linear.weight for linear in linears]), target)
    return panels, _vectors([[linear.bias for linear in linears] for linears in parts])


def _windows(config: transformers.PreTrainedConfig, context_length: int) -> np.ndarray:
    window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return np.array([window if window and kind == "sliding_attention" else context_length for kind in kinds])


class KernelModel:
    path = "kernels"

    def __init__(self, model: transformers.PreTrainedModel, context_length: int) -> None:
        config, body = model.config, model.model
        layers, attention = body.layers, body.layers[0].self_attn

        def norms(name: str) -> np.ndarray:
            return _vectors([[dict(layer.named_parameters()).get(f"{name}.weight")] for layer in layers])

        cos, sin = (
            table[0, :, : attention.head_dim // 2].contiguous().numpy()
            for table in body.rotary_emb(torch.empty(0), torch.arange(context_length)[None])
        )
        self._layers = decoder.Layers(
            norms("input_layernorm"),
            *_projection(layers, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            norms("self_attn.q_norm"),
            norms("self_attn.k_norm"),
            *_projection(layers, "self_attn.o_proj"),
            norms("post_attention_layernorm"),
            *_projection(layers, "mlp.gate_proj", "mlp.up_proj"),
            *_projection(layers, "mlp.down_proj"),
            _windows(config, context_length),
            cos,
            sin,
            config.num_attention_heads,
            float(attention.scaling),
            float(config.rms_norm_eps),
        )
        self._embeddings = body.embed_tokens.weight.detach().clone()  # a copy, so that the checkpoint can be unmapped
        self._final_norm = _vectors([[body.norm.weight]])[0]
        self._head = Linear(model.lm_head.weight)
        self._layer_size = sum(parameter.numel() for parameter in layers[0].parameters())

        heads, size = (len(layers), config.num_key_value_heads), attention.head_dim
        self._block_shapes = (*heads, size, BLOCK_TOKENS), (*heads, BLOCK_TOKENS, padded(size))
        self.block_bytes = 4 * sum(int(np.prod(shape)) for shape in self._block_shapes)

    def allocate(self, blocks: int) -> None:
        self._cache = decoder.Cache(*(aligned_zeros((blocks, *shape)) for shape in self._block_shapes))

    def copy_blocks(self, sources: list[int], targets: list[int]) -> None:
        for states in self._cache:
            for source, target in zip(sources, targets, strict=True):
                states[target] = states[source]

    def forward(self, chunks: list[Chunk]) -> Pass[np.ndarray]:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        width = len(self._final_norm)
        hidden = np.zeros((len(tokens), padded(width)), np.float32)
        hidden[:, :width] = self._embeddings[tokens].float().numpy()
        rows, wanted = _lay_out(chunks)

        count = len(self._layers.windows)
        context = sum(len(chunk.tokens) * chunk.end for chunk in chunks)
        per_layer = max(len(tokens), FEWEST_ROWS) * self._layer_size + 2 * context * width
        stride = max(1, int(SLICE_MULTIPLICATIONS / per_layer))
        for first in range(0, count, stride):
            if first:
                yield
            decoder.run_layers(hidden, self._layers, first, min(first + stride, count), self._cache, rows)
        return self._head(decoder.final_norm(hidden[wanted], self._final_norm, self._layers.epsilon))


def _lay_out(chunks: list[Chunk]) -> tuple[decoder.Rows, list[int]]:
    """The rows of a step, and those of them that need logits."""
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int64)
    positions: list[int] = []
    owners, runs, wanted = [], [], []
    for owner, chunk in enumerate(chunks):
        first, end = len(positions), len(positions) + len(chunk.tokens)
        tables[owner, : len(chunk.blocks)] = chunk.blocks
        positions += range(chunk.start, chunk.end)
        owners += [owner] * len(chunk.tokens)
        runs += [(row, min(decoder.RUN_ROWS, end - row)) for row in range(first, end, decoder.RUN_ROWS)]
        wanted += list(range(end - chunk.logits, end))
    return decoder.Rows(np.array(positions), np.array(owners), tables, np.array(runs)), wanted
