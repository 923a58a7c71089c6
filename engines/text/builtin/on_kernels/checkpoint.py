"""A decoder's tensors under the kernels' names, whichever family's names its files have."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from parley.engines.runtime.weights import Weights
from parley.engines.text.builtin.on_kernels.architecture import Architecture
from parley.engines.types import SetupError

# Each matrix is those of these modules that a layer has, one under the other.
MATRICES = {
    "qkv": ("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_NORMS = {
    "attention_norm": "input_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
}
# Gemma 2 and 3 have a norm on each side of a sublayer, and use one of those names otherwise.
_SANDWICH_NORMS = _NORMS | {
    "after_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp_norm": "post_feedforward_layernorm",
}
NORMS = tuple(_SANDWICH_NORMS)
_NO_NORM = np.empty(0, np.float32)
_FIRST_NORM = "layers.0.input_layernorm.weight"
_EMBEDDINGS = "embed_tokens.weight"


class Projection(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs], as it is stored
    bias: torch.Tensor | None


class Layer(NamedTuple):
    norms: dict[str, np.ndarray]  # one that the model lacks is empty
    projections: dict[str, Projection]


class Checkpoint:
    """The kernels check no bounds, so every tensor's shape is checked here."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._architecture = architecture
        self._weights = Weights.open(folder)
        names = sorted(self._weights.names, key=len)
        self._prefix = next((name.removesuffix(_FIRST_NORM) for name in names if name.endswith(_FIRST_NORM)), "model.")
        self._head_name = next((name for name in names if name.endswith("lm_head.weight")), None)

    def embeddings(self) -> torch.Tensor:
        is_stored = self._weights.has(self._prefix + _EMBEDDINGS)
        if self._architecture.ties_embeddings and self._head_name and not is_stored:
            return self.head()
        return self._read(_EMBEDDINGS)

    def head(self) -> torch.Tensor:
        if self._architecture.ties_embeddings and not self._head_name:
            return self.embeddings()
        return self._checked(self._head_name or "lm_head.weight", self._architecture.shapes[_EMBEDDINGS])

    def final_norm(self) -> np.ndarray:
        return self._norm("norm.weight")

    def matrix_type(self) -> torch.dtype:
        """The type that holds the matrices of every layer as they are."""
        shapes = self._architecture.shapes
        types = {self._read(name).dtype for name in shapes if name.startswith("layers.") and len(shapes[name]) == 2}
        return types.pop() if len(types) == 1 else torch.float32

    def layer(self, number: int) -> Layer:
        prefix = f"layers.{number}."
        is_sandwiched = f"{prefix}pre_feedforward_layernorm.weight" in self._architecture.shapes
        norms = _SANDWICH_NORMS if is_sandwiched else _NORMS
        return Layer(
            {name: self._norm(f"{prefix}{norms[name]}.weight") if name in norms else _NO_NORM for name in NORMS},
            {name: self._projection([prefix + module for module in modules]) for name, modules in MATRICES.items()},
        )

    def _projection(self, modules: list[str]) -> Projection:
        def joined(parameter: str) -> list[torch.Tensor]:
            names = (f"{module}.{parameter}" for module in modules)
            return [self._read(name) for name in names if name in self._architecture.shapes]

        biases = joined("bias")
        return Projection(torch.cat(joined("weight")), torch.cat(biases).float() if biases else None)

    def _norm(self, name: str) -> np.ndarray:
        if name not in self._architecture.shapes:
            return _NO_NORM
        return (self._read(name).float() + self._architecture.norm_offset).numpy()

    def _read(self, name: str) -> torch.Tensor:
        if name.endswith(".bias") and not self._weights.has(self._prefix + name):
            return torch.zeros(self._architecture.shapes[name])  # as in transformers. Converted models rely on it
        return self._checked(self._prefix + name, self._architecture.shapes[name])

    def _checked(self, name: str, shape: torch.Size) -> torch.Tensor:
        tensor = self._weights.mapped(name)
        if tensor.shape != shape:
            raise SetupError(f"its tensor {name} is {list(tensor.shape)}, and its config.json says {list(shape)}")
        return tensor.detach()
