"""The families that the kernels cover, and what they need to know of each besides its weights."""

import math

import numpy as np
import torch
import transformers

from parley.engines.kernels.attention import Attention, Cache
from parley.engines.kernels.decoder import Layers
from parley.engines.kernels.packing import padded
from parley.engines.kernels.target import aligned_zeros
from parley.engines.kernels.weight_cache import Arrays
from parley.engines.text.blocks import BLOCK_TOKENS

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
WITH_VISION = ("gemma3", "mistral3")  # whose part for text is one of those

_GELU = 2 * math.sqrt(2 / math.pi)
# As a and b of x * sigmoid(a * x + b * x**3).
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (_GELU, 0.044715 * _GELU)}


def why_unsupported(config: transformers.PreTrainedConfig) -> str | None:
    text = config.get_text_config() if config.model_type in WITH_VISION else config
    if text.model_type not in FAMILIES:
        return f"the kernels cover {', '.join(FAMILIES)}, not {text.model_type}"
    if _activation(text) not in ACTIVATIONS:
        return f"the kernels have {' and '.join(ACTIVATIONS)}, not {_activation(text)}"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is bidirectional"
    if getattr(config, "quantization_config", None):
        return "the checkpoint is quantized"
    return None


def _activation(config: transformers.PreTrainedConfig) -> str:
    return config.hidden_activation if config.model_type in ("gemma2", "gemma3_text") else config.hidden_act


class Architecture:
    """Read from transformers' own model, which is built without weights."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        self.config = text = config.get_text_config()
        self.ties_embeddings = getattr(config, "tie_word_embeddings", False)
        with torch.device("meta"):
            self._skeleton = transformers.AutoModel.from_config(text)
        self.shapes = {name: tensor.shape for name, tensor in self._skeleton.named_parameters()}
        self.layers = text.num_hidden_layers
        self.width = text.hidden_size
        self.heads = text.num_attention_heads
        self.kv_heads = text.num_key_value_heads
        self.head_size = self._skeleton.layers[0].self_attn.head_dim
        self.layer_size = sum(parameter.numel() for parameter in self._skeleton.layers[0].parameters())

        is_gemma = text.model_type.startswith("gemma")
        self.norm_offset = float(is_gemma)  # which is added to each norm's weights
        self.embedding_scale = math.sqrt(self.width) if is_gemma else 1.0
        # In transformers, the model that also sees leaves the cap out.
        self.logit_cap = self._cap("final_logit_softcapping") if text is config else 0.0

    def stack(self, arrays: Arrays) -> Layers:
        weights = {name: arrays[name] for name in Layers._fields if name in arrays}
        linear, cubic = ACTIVATIONS[_activation(self.config)]
        return Layers(
            **weights,
            inner=self.config.intermediate_size,
            linear=linear,
            cubic=cubic,
            epsilon=float(self.config.rms_norm_eps),
        )

    def attention(self, arrays: Arrays, context_length: int) -> Attention:
        config = self.config
        window = getattr(config, "sliding_window", None) if config.model_type not in ("llama", "gemma") else None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.layers
        rotation_kinds = kinds if config.model_type == "gemma3_text" else [None] * self.layers
        distinct = list(dict.fromkeys(rotation_kinds))
        cos, sin = zip(*(self._rotation(kind, context_length) for kind in distinct), strict=True)
        return Attention(
            query_norm=arrays["query_norm"],
            key_norm=arrays["key_norm"],
            windows=np.array([window if window and kind == "sliding_attention" else context_length for kind in kinds]),
            rotations=np.array([distinct.index(kind) for kind in rotation_kinds]),
            cos=np.stack(cos),
            sin=np.stack(sin),
            heads=self.heads,
            scale=float(self._skeleton.layers[0].self_attn.scaling),
            # Gemma 3's configuration has the key too, and its model ignores it.
            score_cap=self._cap("attn_logit_softcapping") if config.model_type == "gemma2" else 0.0,
            epsilon=float(config.rms_norm_eps),
        )

    def empty_cache(self, blocks: int, layers: int, element: type) -> Cache:
        heads = (blocks, layers, self.kv_heads)
        keys = aligned_zeros((*heads, self.head_size, BLOCK_TOKENS), element)
        values = aligned_zeros((*heads, BLOCK_TOKENS, padded(self.head_size)), element)
        return Cache(keys, values)

    def _cap(self, name: str) -> float:
        is_capped = self.config.model_type in ("gemma2", "gemma3_text")
        return float(getattr(self.config, name) or 0) if is_capped else 0.0

    def _rotation(self, layer_type: str | None, context_length: int) -> list[np.ndarray]:
        """The cosines and the sines, as [position, angle]. transformers lists each angle twice."""
        embedding = type(self._skeleton.rotary_emb)(self.config)
        positions = torch.arange(context_length)[None]
        tables = embedding(torch.empty(0), positions, *[layer_type] if layer_type else [])
        return [table[0].chunk(2, dim=1)[0].numpy() for table in tables]
