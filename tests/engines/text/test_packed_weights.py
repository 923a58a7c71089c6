"""From the files that people have to the kernels' arrays, and keeping those on disk."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numba
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from parley.engines.kernels import weight_cache
from parley.engines.runtime.compute import finish
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.load import load_model
from parley.engines.text.builtin.on_kernels import balance, weights
from parley.engines.types import Precision, SetupError
from tests.support import tiny
from tests.support.models import CPU, PROMPTS, SMOL, folder

TOKENS = list(range(2, 40))


def logits_of(source, precision=Precision.FLOAT, tokens=TOKENS):
    model = load_model(source, CPU, True, 512, precision)
    assert model.path.startswith("kernels")
    model.allocate(16)
    return finish(model.forward([Chunk(None, 0, tokens, 0, list(range(16)), len(tokens))]))


def rewrite(source, change):
    path = source / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path, {"format": "pt"})


@pytest.fixture
def source(tmp_path):
    return tiny.save_decoder(tmp_path / "model", tie_word_embeddings=True)


@pytest.fixture
def packing(monkeypatch, tmp_path):
    """Counts how often a model is packed, with a cache that starts empty and takes tiny models too."""
    monkeypatch.setattr(weight_cache, "FOLDER", tmp_path / "cache")
    monkeypatch.setattr(weight_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(weights, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(weights, "_pieces", mock.Mock(wraps=weights._pieces))
    return weights._pieces


def entries():
    return [path for path in weight_cache.FOLDER.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    "how",
    [
        "in shards",
        "pickled",
        "pickled long ago",
        "renamed",
        "without the prefix",
        "as the head alone",
        "among leftovers",
    ],
)
def test_a_checkpoint_gives_the_same_bits_however_it_was_saved(source, tmp_path, how):
    other = shutil.copytree(source, tmp_path / "other")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if how in ("in shards", "pickled", "pickled long ago"):
        (other / "model.safetensors").unlink()
    if how == "in shards":
        model.save_pretrained(other, max_shard_size="100KB")
    elif how.startswith("pickled"):
        torch.save(model.state_dict(), other / "pytorch_model.bin", _use_new_zipfile_serialization=how == "pickled")
    elif how == "renamed":
        (other / "model.safetensors").rename(other / "tuned.safetensors")
    elif how == "without the prefix":
        rewrite(other, lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()})
    elif how == "as the head alone":
        rewrite(other, lambda tensors: {n.replace("model.embed_tokens", "lm_head"): t for n, t in tensors.items()})
    else:
        safetensors.torch.save_file({"model.norm.weight": torch.zeros(72)}, other / "old.safetensors")
    assert np.array_equal(logits_of(other), logits_of(source))


def test_gemma3_with_its_vision_tower_equals_transformers(tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny.save_decoder(tmp_path, "gemma3_text", sliding_window=20))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(logits_of(tmp_path), model(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-3)


@pytest.mark.parametrize("wider", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_mixed_types_and_a_missing_bias_equal_transformers(tmp_path, wider):
    def change(tensors):
        del tensors["model.layers.0.self_attn.o_proj.bias"]
        return tensors | {wider: tensors[wider].float() * 1.003}

    rewrite(tiny.save_decoder(tmp_path, dtype=torch.bfloat16, attention_bias=True), change)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    np.testing.assert_allclose(logits_of(tmp_path), plain(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-3)


def test_a_damaged_checkpoint_is_refused_with_the_cause(source):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"intermediate_size": 200}))
    with pytest.raises(SetupError, match=r"gate_proj.weight is \[100, 72\], and its config.json says \[200, 72\]"):
        logits_of(source)
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with pytest.raises(SetupError, match=r"lack the tensor lm_head\.weight"):
        logits_of(source)
    os.truncate(source / "model.safetensors", 5000)
    with pytest.raises(SetupError, match=r"model\.safetensors cannot be read"):
        logits_of(source)
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "first.safetensors"}}))
    with pytest.raises(SetupError, match=r"lacks first\.safetensors"):
        logits_of(source)


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.INT4])
def test_workers_with_other_numbers_of_cores_pack_the_same_weights(source, precision, request):
    assert numba.get_num_threads() > 1
    with_all_cores = logits_of(source, precision)
    request.getfixturevalue("one_thread")
    assert np.array_equal(logits_of(source, precision), with_all_cores)


def test_a_real_model_keeps_its_predictions_at_every_width_and_balancing_helps(monkeypatch):
    tokens = transformers.AutoTokenizer.from_pretrained(folder(SMOL))(" ".join(PROMPTS)).input_ids[:512]
    exact = torch.from_numpy(logits_of(folder(SMOL), tokens=tokens)).log_softmax(1)

    def divergence(precision):
        """From the floats, in nats a token."""
        logprobs = torch.from_numpy(logits_of(folder(SMOL), precision, tokens)).log_softmax(1)
        return (exact.exp() * (exact - logprobs)).sum(1).mean()

    assert divergence(Precision.BFLOAT16) < 0.0005
    assert divergence(Precision.INT8) < 0.005
    balanced = divergence(Precision.INT4)
    monkeypatch.setattr(weights, "MIN_CACHED_BYTES", 1 << 60)
    monkeypatch.setattr(balance, "factors", lambda energy, _: np.ones_like(energy))
    assert balanced < min(0.25, 0.6 * divergence(Precision.INT4))


@pytest.mark.parametrize("precision", Precision)
def test_a_second_start_maps_what_the_first_packed(source, precision, request):
    uncached = logits_of(source, precision)
    packing = request.getfixturevalue("packing")
    for _ in range(2):
        assert np.array_equal(logits_of(source, precision), uncached)
    assert packing.call_count == 1
    model = load_model(source, CPU, True, 512, precision)
    assert model.mapped_bytes > model._layers.qkv.nbytes and model._layers.qkv.ctypes.data % 64 == 0


def test_a_small_edit_to_the_checkpoint_is_never_served_stale(packing, source):
    before = logits_of(source)

    def edit(tensors):
        tensors["model.embed_tokens.weight"][70, 3] += 1  # where the fingerprint takes no sample
        return tensors

    rewrite(source, edit)
    assert not np.array_equal(logits_of(source), before)
    assert len(entries()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 1024),
        lambda path: os.truncate(path, 1 << 20),
        os.remove,
    ],
)
def test_a_damaged_entry_is_packed_again(packing, source, damage):
    before = logits_of(source)
    damage(entries()[0] / "qkv.npy")
    for _ in range(2):
        assert np.array_equal(logits_of(source), before)
    assert packing.call_count == 2


@pytest.mark.parametrize("trouble", ["a full disk", "no folder"])
def test_a_start_does_without_the_cache(packing, source, monkeypatch, caplog, trouble):
    expected = logits_of(source, Precision.INT8)
    shutil.rmtree(weight_cache.FOLDER)
    if trouble == "a full disk":
        monkeypatch.setattr(weight_cache, "MIN_FREE_BYTES", 1 << 60)
    else:
        weight_cache.FOLDER.touch()
    assert np.array_equal(logits_of(source, Precision.INT8), expected)
    assert "Packed weights cannot be kept" in caplog.text
    assert trouble == "no folder" or not entries()


class Shelf:
    """Models of a thousand bytes, loaded a minute apart."""

    def __init__(self):
        self.packed = []

    def load(self, model, version=""):
        def pack():
            self.packed.append(model)
            yield weight_cache.Piece("array", 1000, np.ones(1000, np.uint8))

        for entry in entries() if self.packed else ():
            os.utime(entry, (0, entry.stat().st_mtime - 60))
        return weight_cache.load(model, version, ["array"], pack)["array"]


@pytest.mark.parametrize("limit", ["of the cache", "of the disk"])
def test_the_models_unused_longest_make_room(packing, monkeypatch, limit):
    if limit == "of the cache":
        monkeypatch.setattr(weight_cache, "MAX_BYTES", 2500)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=3500 - 1000 * len(entries())))
    shelf = Shelf()
    assert all(weight_cache.is_mapped(shelf.load(model)) for model in "abacab")
    assert shelf.packed == ["a", "b", "c", "b"] and len(entries()) == 2


def test_nothing_is_deleted_that_a_worker_uses_or_that_is_not_the_caches_own(packing, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_BYTES", 0)
    shelf = Shelf()
    in_use = shelf.load("a", "old")
    (weight_cache.FOLDER / "my-model").mkdir()
    shelf.load("a", "new")
    assert len(entries()) == 3
    del in_use
    shelf.load("b")
    assert len(entries()) == 2 and (weight_cache.FOLDER / "my-model").exists()


def test_a_worker_that_hangs_as_it_packs_holds_up_no_other_for_ever(packing, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_WAIT_SECONDS", 0.2)
    shelf, meanwhile = Shelf(), []

    def hang():
        meanwhile.extend(weight_cache.is_mapped(shelf.load(model)) for model in "ab")
        yield weight_cache.Piece("array", 1, np.ones(1))

    assert weight_cache.is_mapped(weight_cache.load("a", "", ["array"], hang)["array"])
    assert meanwhile == [False, True]


def test_of_workers_that_start_together_one_packs(packing):
    pack = mock.Mock(side_effect=lambda: [weight_cache.Piece("array", 1 << 22, np.ones(1 << 22, np.uint8))])
    with ThreadPoolExecutor(4) as workers:
        arrays = list(workers.map(lambda _: weight_cache.load("model", "", ["array"], pack), range(4)))
    assert pack.call_count == 1 and all(each["array"].all() for each in arrays)
