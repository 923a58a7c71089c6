"""Both model paths against transformers, on tiny random decoders."""

import random

import numpy as np
import pytest
import torch
import transformers

from parley.engines.runtime.compute import finish
from parley.engines.text.blocks import blocks_for
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.load import load_model
from parley.engines.types import Precision, SetupError
from tests.support import tiny
from tests.support.models import CPU

pytestmark = pytest.mark.usefixtures("one_torch_thread")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ON_KERNELS = {
    "llama": {"family": "llama", "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "llama-float16": {"family": "llama", "dtype": torch.float16, "tie_word_embeddings": True},
    "mistral": {"family": "mistral", "sliding_window": 20},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 45, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 64},
    "gemma": {"family": "gemma", "num_key_value_heads": 1},
    "gemma2": {"family": "gemma2", "sliding_window": 20, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0},
    "gemma3": {"family": "gemma3_text", "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"family": "phi3", "dtype": torch.bfloat16, "sliding_window": 70, "partial_rotary_factor": 0.5},
}
# As a share of the logits' own deviation. Random weights are far more sensitive than trained ones.
MAX_ERRORS = {Precision.BFLOAT16: 0.03, Precision.INT8: 0.1, Precision.INT4: 0.5}
ONLY_PLAIN = {
    "mixtral": {"family": "mixtral", "num_local_experts": 4, "sliding_window": 50},
    "phi2": {"family": "phi"},
    "gpt_oss": {"family": "gpt_oss", "num_local_experts": 4, "sliding_window": 20},
    "gelu-llama": {"family": "llama", "hidden_act": "gelu"},
}


def logits_in_pieces(model, sequences, seed):
    """All logits of each sequence, computed in random chunks, in random company, over scattered blocks."""
    rng = random.Random(seed)
    free = rng.sample(range(40), 40)
    tables = [[free.pop() for _ in range(blocks_for(len(tokens)))] for tokens in sequences]
    results = [[] for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if len(results[index]) < len(tokens)]:
        chunks = []
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start = len(results[index])
            tokens = sequences[index][start : start + rng.choice([1, 1, 1, 5, 32, 50])]
            chunks.append(Chunk(None, index, tokens, start, tables[index], logits=len(tokens)))
        rows = iter(finish(model.forward(chunks)))
        for chunk in chunks:
            results[chunk.index] += [next(rows) for _ in chunk.tokens]
    return [np.array(rows) for rows in results]


def check(folder, use_kernels, path):
    model = load_model(folder, CPU, use_kernels, context_length=512)
    assert model.path == path
    model.allocate(40)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    sequences = [random.Random(length).choices(range(258), k=length) for length in (1, 33, 64, 150, 300)]
    results = logits_in_pieces(model, sequences, seed=1)
    for tokens, logits in zip(sequences, results, strict=True):
        np.testing.assert_allclose(logits, plain(torch.tensor([tokens])).logits[0].detach(), atol=1e-3)
    return model, sequences, results


@pytest.mark.parametrize("name", ON_KERNELS)
def test_kernels_equal_transformers_and_repeat_bit_for_bit(name, tmp_path):
    model, sequences, results = check(tiny.save_decoder(tmp_path, **ON_KERNELS[name]), True, "kernels")
    for seed in (2, 3):
        for states in model._cache:
            states[:] = np.nan  # what a failed request may leave in a block
        for again, first in zip(logits_in_pieces(model, sequences, seed), results, strict=True):
            assert np.array_equal(again, first)


@pytest.mark.parametrize("name", ON_KERNELS)
def test_each_width_is_close_to_the_floats_and_repeats_bit_for_bit(name, tmp_path):
    _, sequences, exact = check(tiny.save_decoder(tmp_path, **ON_KERNELS[name]), True, "kernels")
    exact = np.concatenate(exact)
    for precision, error in MAX_ERRORS.items():
        model = load_model(tmp_path, CPU, True, context_length=512, precision=precision)
        assert model.path == f"kernels-{precision}"
        model.allocate(40)
        first = np.concatenate(logits_in_pieces(model, sequences, seed=1))
        for states in model._cache:
            states.view(np.float16)[:] = np.nan
        assert np.array_equal(first, np.concatenate(logits_in_pieces(model, sequences, seed=2)))
        assert 0 < (first - exact).std() < error * exact.std()


@pytest.mark.parametrize("precision", [Precision.FLOAT, Precision.INT8])
def test_a_context_of_4000_tokens(precision, tmp_path):
    tiny.save_decoder(tmp_path, max_position_embeddings=4096)
    tokens = random.Random(0).choices(range(258), k=4000)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([tokens])).logits[0, -1].detach()
    model = load_model(tmp_path, CPU, True, 4096, precision)
    model.allocate(125)
    blocks = random.Random(0).sample(range(125), 125)
    (at_once,) = finish(model.forward([Chunk(None, 0, tokens, 0, blocks, logits=1)]))
    (alone,) = finish(model.forward([Chunk(None, 0, tokens[-1:], 3999, blocks, logits=1)]))
    assert np.array_equal(at_once, alone)
    assert (alone - plain.numpy()).std() < MAX_ERRORS.get(precision, 1e-4) * plain.std()


@pytest.mark.parametrize("name", ON_KERNELS)
def test_torch_equals_transformers(name, tmp_path):
    model, sequences, results = check(tiny.save_decoder(tmp_path, **ON_KERNELS[name]), False, "torch")
    for keys, values in model._cache.values():
        keys[:] = values[:] = torch.nan
    for again, first in zip(logits_in_pieces(model, sequences, 2), results, strict=True):
        np.testing.assert_allclose(again, first, atol=1e-3)


@pytest.mark.parametrize("name", ONLY_PLAIN)
def test_other_decoders_fall_back_to_torch(name, tmp_path):
    check(tiny.save_decoder(tmp_path, **ONLY_PLAIN[name]), True, "torch")


def test_torch_refuses_a_decoder_with_state_beyond_attention(tmp_path):
    config = transformers.MambaConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match="mamba"):
        load_model(tmp_path, CPU, True, 64)
