"""Models with random weights, for a machine that has torch, transformers and numpy, and no network."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from parley.engines.speech.models.torch_recognisers import Parakeet, TorchRecogniser, Wav2Vec2
from parley.engines.speech.recogniser import Speller

RECOGNISERS = ("parakeet_tdt", "parakeet_ctc", "wav2vec2")


def save_tokenizer(folder: Path) -> None:
    """One token for each byte, so that most characters outside ASCII take several."""
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)


def decoder(tiny: bool) -> Any:
    """The shape of TinyLlama 1.1B."""
    width, inner, layers, heads = (64, 128, 2, 4) if tiny else (2048, 5632, 22, 32)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
        vocab_size=1000 if tiny else 32000,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def speech_model(kind: str, tiny: bool) -> Any:
    """The shape of Parakeet 0.6B, or of wav2vec2-base: transformers' defaults."""
    shape = (
        {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2} if tiny else {}
    )
    encoder = shape | {"subsampling_conv_channels": 8} if tiny else shape
    torch.manual_seed(0)
    if kind == "wav2vec2":
        model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**shape, conv_dim=[32 if tiny else 512] * 7))
    elif kind == "parakeet_ctc":
        model = transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(encoder_config=encoder))
    elif kind == "parakeet_rnnt":
        model = transformers.ParakeetForRNNT(transformers.ParakeetRNNTConfig(encoder_config=encoder))
    else:
        model = transformers.ParakeetForTDT(
            transformers.ParakeetTDTConfig(encoder_config=encoder | {"num_mel_bins": 128})
        )
        model.joint.head.bias.data[-2:] += 10  # skip 3 or 4 frames a step, which is about the pace of real speech
    return model.eval().requires_grad_(False)


def recogniser(model: Any, batched: bool = True) -> TorchRecogniser:
    """Each token is a word: its own number."""
    pieces = [b" %d" % token for token in range(model.config.vocab_size)]
    if model.config.model_type == "wav2vec2":
        return Wav2Vec2(model, Speller(pieces, 320), batched=batched)
    return Parakeet(model, Speller(pieces, 1280), batched=batched)


def save_tiny_recogniser(folder: Path) -> Path:
    """Parakeet CTC in miniature, for loads that a real model would need days for. It says a few words a second."""
    shape: dict[str, float] = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "subsampling_conv_channels": 16,
        "num_mel_bins": 32,
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    model = transformers.ParakeetForCTC(
        transformers.ParakeetCTCConfig(encoder_config=shape, vocab_size=65, pad_token_id=64)
    )
    model.ctc_head.bias.data[64] += 4.5
    for parameter in model.ctc_head.parameters():  # as sure of its words as a real model, or they would be heard again
        parameter.data *= 16
    return save_recogniser(model, folder)


def save_recogniser(model: Any, folder: Path) -> Path:
    """As a published checkpoint is. Each token is a word: "w" and its number."""
    model.save_pretrained(folder)
    words = {f"▁w{number}": number for number in range(model.config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "▁w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder
