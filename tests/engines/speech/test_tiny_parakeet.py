"""The conformer's kernels on random weights, at every awkward length."""

import numpy as np
import pytest
import torch
import transformers

from parley.engines.kernels import formats
from parley.engines.runtime.compute import finish
from parley.engines.runtime.weights import Weights
from parley.engines.speech.models.kernel_conformer import KernelConformer
from parley.engines.speech.models.mel import LogMel
from parley.engines.speech.types import MAX_CLIP
from tests.support.models import CPU


@pytest.mark.parametrize(("name", "error"), [("BFLOAT16", 2e-3), ("INT8_PAIRS", 0.15)])
def test_the_encoder_equals_transformers_and_repeats_bit_for_bit(tmp_path, name, error):
    torch.manual_seed(0)
    config = transformers.ParakeetEncoderConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2, subsampling_conv_channels=8
    )
    model = transformers.ParakeetEncoder(config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_((tensor + 0.1 * torch.randn_like(tensor)).bfloat16())  # so that packing rounds nothing
    model.save_pretrained(tmp_path)
    encoder = KernelConformer(Weights.open(tmp_path), config, getattr(formats, name))

    rng = np.random.default_rng(0)
    clips = [rng.normal(0, 0.1, length).astype(np.float32) for length in (512, 1500, 16001, 41000, MAX_CLIP)]
    together, bounds = finish(encoder.encode(clips))
    for clip, frames in zip(clips, np.split(together, bounds[1:-1]), strict=True):
        np.testing.assert_allclose(frames, model(LogMel(80, CPU)([clip])[0]).last_hidden_state[0], atol=error)
        assert np.array_equal(frames, finish(encoder.encode([clip]))[0])
