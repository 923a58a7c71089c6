"""Parakeet's encoder on the vector kernels. Clips share the matrix products and nothing else."""

import math
from typing import Any

import numpy as np
import torch

from parley.engines.kernels import conformer, formats, subsampling
from parley.engines.kernels.formats import Format
from parley.engines.kernels.linear import Linear
from parley.engines.kernels.packing import as_panels, empty_matrices, pack
from parley.engines.kernels.target import PANEL, aligned_zeros
from parley.engines.kernels.team import new_team
from parley.engines.runtime.compute import Pass
from parley.engines.runtime.weights import Weights
from parley.engines.speech.models.mel import HOP, LogMel
from parley.engines.speech.types import MAX_CLIP

NORMS = "norm_feed_forward1", "norm_self_att", "norm_conv", "norm_feed_forward2", "norm_out", "conv.norm"


def why_unsupported(config: Any) -> str | None:
    shape = config.subsampling_conv_kernel_size, config.subsampling_conv_stride, config.hidden_act
    if (
        shape != (3, 2, "silu")
        or config.subsampling_factor < 4
        or config.conv_kernel_size % 2 == 0
        or config.num_key_value_heads != config.num_attention_heads
    ):
        return "its encoder is not the usual FastConformer"
    if config.hidden_size // config.num_attention_heads % PANEL or config.intermediate_size % PANEL:
        return f"its head size or inner width is not a multiple of {PANEL}"
    return None


def linear(weights: Weights, form: Format) -> Linear:
    return Linear(weights["weight"], weights.bias(), form)


def _matrix(form: Format, *parts: Weights) -> np.ndarray:
    """One or more linear layers side by side."""
    weight = torch.cat([part["weight"].flatten(1) for part in parts])
    biases = [part.bias() for part in parts]
    present = [bias for bias in biases if bias is not None]
    return pack(weight, torch.cat(present) if present else None, form)


def _feed_forwards(layer: Weights, name: str, form: Format, scale: float) -> np.ndarray:
    """The linear layer of this name in both feed-forward blocks, times `scale`."""
    parts = [layer / f"feed_forward{number}.{name}" for number in (1, 2)]
    weights = [part["weight"].mul_(scale) for part in parts]
    outputs, inputs = weights[0].shape
    matrices = empty_matrices((2,), outputs, inputs, form)
    for part, weight, matrix in zip(parts, weights, matrices, strict=True):
        bias = part.bias()
        pack(weight, None if bias is None else bias * scale, form, matrix)
    return matrices


def _taps(convolution: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The depthwise convolution's weights and biases, with any batch norm after it folded in."""
    taps = convolution["depthwise_conv.weight"][:, 0].T
    bias = (convolution / "depthwise_conv").bias()
    shift = torch.zeros(taps.shape[1]) if bias is None else bias
    norm = convolution / "norm"
    if norm.has("running_var"):
        gain = norm["weight"] / (norm["running_var"] + conformer.EPSILON).sqrt()
        shift = (shift - norm["running_mean"]) * gain + norm["bias"]
        taps = taps * gain
    return taps.contiguous().numpy(), shift.numpy()


def _layer(layer: Weights, positions: torch.Tensor, form: Format) -> conformer.Layer:
    attention = layer / "self_attn"
    convolution = layer / "conv"
    query_biases = np.stack([attention.array("bias_u"), attention.array("bias_v")], axis=1)
    heads = len(query_biases)
    position_keys = positions @ attention["relative_k_proj.weight"].T  # the same for every clip, so projected once
    taps, taps_bias = _taps(convolution)
    return conformer.Layer(
        norms=np.array([[layer.array(f"{name}.{part}") for part in ("weight", "bias")] for name in NORMS]),
        up=_feed_forwards(layer, "linear1", form, scale=1),
        down=_feed_forwards(layer, "linear2", form, scale=0.5),  # each block adds half of its output
        qkv=_matrix(form, attention / "q_proj", attention / "k_proj", attention / "v_proj"),
        query_biases=query_biases,
        positions=np.stack([as_panels(head) for head in position_keys.chunk(heads, dim=1)]),
        attention_output=_matrix(form, attention / "o_proj"),
        convolution_input=_matrix(form, convolution / "pointwise_conv1"),
        taps=taps,
        taps_bias=taps_bias,
        convolution_output=_matrix(form, convolution / "pointwise_conv2"),
    )


def read_layers(weights: Weights, config: Any, max_frames: int, form: Format) -> list[conformer.Layer]:
    """For attention that reaches so far, which is a multiple of PANEL."""
    distances = torch.arange(max_frames, -max_frames, -1.0)
    angles = distances[:, None] / 10000 ** (torch.arange(0, config.hidden_size, 2) / config.hidden_size)
    positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
    return [_layer(weights / f"layers.{n}", positions, form) for n in range(config.num_hidden_layers)]


def depthwise(layer: Weights) -> subsampling.Convolution:
    return layer["weight"][:, 0].permute(1, 2, 0).contiguous().numpy(), layer.array("bias")


def read_projection(weights: Weights, config: Any, form: Format) -> Linear:
    """The subsampling's last layer, for rows that are ordered by band."""
    by_band = weights["linear.weight"].unflatten(1, (config.subsampling_conv_channels, -1)).mT
    return Linear(by_band, weights["linear.bias"], form)


class _Subsampling:
    """From a clip's features to the frames that the layers take."""

    def __init__(self, weights: Weights, config: Any, form: Format) -> None:
        stages = range(1, config.subsampling_factor.bit_length() - 1)  # each halving after the first
        self._depthwise = [depthwise(weights / f"layers.{n}") for n in (0, *(3 * stage - 1 for stage in stages))]
        self._pointwise = [linear(weights / f"layers.{3 * stage}", form) for stage in stages]
        self._project = read_projection(weights, config, form)
        self._scale = np.float32(config.hidden_size**0.5 if config.scale_input else 1)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        x = subsampling.quarter(features[..., None].copy(), *self._depthwise[0], *self._depthwise[1])
        for stage, pointwise in enumerate(self._pointwise):
            if stage:  # `quarter` has done the first stage's depthwise convolution
                x = subsampling.halve(x, *self._depthwise[stage + 1])
            mixed = pointwise(x.reshape(-1, x.shape[2]))
            x = np.maximum(mixed, 0).reshape(x.shape)
        return self._project(x.reshape(len(x), -1)) * self._scale


class KernelConformer:
    def __init__(self, weights: Weights, config: Any, form: Format) -> None:
        self._mel = LogMel(config.num_mel_bins, torch.device("cpu"))
        self._subsampling = _Subsampling(weights / "subsampling", config, formats.with_finer_inputs(form))
        self._max_frames = math.ceil(MAX_CLIP / (HOP * config.subsampling_factor * PANEL)) * PANEL
        self._layers = read_layers(weights, config, self._max_frames, form)

    def encode(self, clips: list[np.ndarray]) -> Pass[tuple[np.ndarray, np.ndarray]]:
        """The frames of all clips end to end, and the bounds between the clips."""
        frames = []
        for clip in clips:
            features, _ = self._mel([clip])
            frames.append(self._subsampling(features[0].numpy()))
            assert len(frames[-1]) <= self._max_frames
            yield None
        lengths = list(map(len, frames))
        bounds = np.cumsum([0, *lengths])
        segments = np.repeat(np.arange(len(clips)), lengths)
        x = aligned_zeros((bounds[-1], frames[0].shape[1]))
        np.concatenate(frames, out=x)
        team = new_team()
        scratch = conformer.scratch_for(team, x, self._layers[0])
        for layer in self._layers:
            conformer.run_layer(team, x, layer, bounds, segments, scratch)
            yield None
        return x, bounds
