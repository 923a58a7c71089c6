"""Parakeet's encoder on the vector kernels. Clips share the matrix products and nothing else."""

from typing import Any

import numpy as np
import torch

from engines.compute import Pass
from engines.kernels import conformer, rowwise
from engines.kernels.linear import Linear, pack
from engines.kernels.target import PANEL
from engines.speech.mel import HOP, LogMel
from engines.speech.segmenter import LONGEST_SEGMENT
from engines.speech.weights import Weights

EPSILON = 1e-5


def why_unsupported(config: Any) -> str | None:
    shape = config.subsampling_conv_kernel_size, config.subsampling_conv_stride, config.hidden_act
    if shape != (3, 2, "silu") or config.num_key_value_heads != config.num_attention_heads:
        return "its encoder is not the usual FastConformer"
    if config.hidden_size // config.num_attention_heads % PANEL or config.intermediate_size % PANEL:
        return f"its head size or inner width is not a multiple of {PANEL}"
    return None


def linear(*parts: Weights, scale: float = 1.0) -> Linear:
    """One or more linear layers side by side, in bfloat16: the rounding costs no accuracy that can be measured."""
    biases = [bias for part in parts if (bias := part.bias()) is not None]
    weight = torch.cat([part["weight"].bfloat16() for part in parts]) * scale
    return Linear(weight, torch.cat(biases) * scale if biases else None)


class _Norm:
    def __init__(self, weights: Weights) -> None:
        self._weight, self._bias = weights.array("weight"), weights.array("bias")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return rowwise.layer_norm(x, self._weight, self._bias, EPSILON)


class _FeedForward:
    def __init__(self, layer: Weights, name: str) -> None:
        self._norm = _Norm(layer / f"norm_{name}")
        self._widen, self._narrow = linear(layer / name / "linear1"), linear(layer / name / "linear2", scale=0.5)

    def __call__(self, x: np.ndarray, _bounds: np.ndarray) -> np.ndarray:
        return self._narrow(rowwise.silu(self._widen(self._norm(x))))


class _Attention:
    def __init__(self, layer: Weights, positions: np.ndarray) -> None:
        weights = layer / "self_attn"
        self._norm, self._output = _Norm(layer / "norm_self_att"), linear(weights / "o_proj")
        self._qkv = linear(weights / "q_proj", weights / "k_proj", weights / "v_proj")
        self._biases = weights.array("bias_u"), weights.array("bias_v")
        # The same for every clip, so projected once.
        projected = torch.from_numpy(linear(weights / "relative_k_proj")(positions))
        self._places = np.stack([pack(head) for head in projected.chunk(len(self._biases[0]), dim=1)])

    def __call__(self, x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        attended = np.empty_like(x)
        conformer.relative_attention(self._qkv(self._norm(x)), *self._biases, self._places, bounds, attended)
        return self._output(attended)


class _Convolution:
    def __init__(self, layer: Weights) -> None:
        weights = layer / "conv"
        self._norm = _Norm(layer / "norm_conv")
        self._widen, self._narrow = linear(weights / "pointwise_conv1"), linear(weights / "pointwise_conv2")
        depthwise, batch_norm = weights / "depthwise_conv", weights / "norm"
        gain, bias = batch_norm["weight"] / (batch_norm["running_var"] + EPSILON).sqrt(), depthwise.bias()
        self._taps = (depthwise["weight"][:, 0].T * gain).contiguous().numpy()
        self._bias = (((0 if bias is None else bias) - batch_norm["running_mean"]) * gain + batch_norm["bias"]).numpy()

    def __call__(self, x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        mixed = conformer.gated_convolution(self._widen(self._norm(x)), self._taps, self._bias, bounds)
        return self._narrow(rowwise.silu(mixed))


class _Subsampling:
    def __init__(self, weights: Weights, config: Any) -> None:
        def depthwise(index: int) -> tuple[np.ndarray, np.ndarray]:
            layer = weights / f"layers.{index}"
            return layer["weight"][:, 0].permute(1, 2, 0).contiguous().numpy(), layer.array("bias")

        self._first = depthwise(0)
        self._stages = [
            (depthwise(3 * stage - 1), linear(weights / f"layers.{3 * stage}"))
            for stage in range(1, config.subsampling_factor.bit_length() - 1)
        ]
        self._project = linear(weights / "linear")
        self._scale = np.float32(config.hidden_size**0.5 if config.scale_input else 1)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        x = conformer.halve(features[..., None].copy(), *self._first)
        for depthwise, pointwise in self._stages:
            x = conformer.halve(np.maximum(x, 0, out=x), *depthwise)
            x = np.ascontiguousarray(pointwise(x.reshape(-1, x.shape[2]))).reshape(x.shape)
        return self._project(np.maximum(x, 0).swapaxes(1, 2).reshape(len(x), -1)) * self._scale


class KernelConformer:
    def __init__(self, weights: Weights, config: Any) -> None:
        self._mel = LogMel(config.num_mel_bins, torch.device("cpu"))
        self._subsampling = _Subsampling(weights / "subsampling", config)
        self._most_frames = (LONGEST_SEGMENT // (HOP * config.subsampling_factor) // PANEL + 1) * PANEL
        distances = torch.arange(self._most_frames, -self._most_frames, -1.0)
        angles = distances[:, None] / 10000 ** (torch.arange(0, config.hidden_size, 2) / config.hidden_size)
        positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).numpy()
        self._layers = []
        for layer in (weights / f"layers.{index}" for index in range(config.num_hidden_layers)):
            first, second = _FeedForward(layer, "feed_forward1"), _FeedForward(layer, "feed_forward2")
            blocks: list[Any] = [first, _Attention(layer, positions), _Convolution(layer), second]
            self._layers.append((blocks, _Norm(layer / "norm_out")))

    def encode(self, clips: list[np.ndarray]) -> Pass[tuple[np.ndarray, np.ndarray]]:
        """The frames of all clips end to end, and the bounds between the clips."""
        frames = []
        for clip in clips:
            frames.append(self._subsampling(self._mel([clip])[0][0].numpy()))
            assert len(frames[-1]) <= self._most_frames
            yield
        x, bounds = np.concatenate(frames), np.cumsum([0, *map(len, frames)])
        for blocks, norm in self._layers:
            for block in blocks:
                x += block(x, bounds)
            x = norm(x)
            yield
        return x, bounds
