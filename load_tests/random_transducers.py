"""RNN-T models with random weights, whose tokens follow the audio and come at the rate of speech."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from parley.engines.runtime.compute import finish
from parley.engines.speech.chunked.geometry import FRAME, Chunking
from parley.engines.speech.chunked.on_torch import TorchNemotron
from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.models import short_turns
from parley.engines.speech.models.mel import LogMel
from parley.engines.speech.models.torch_transducer import TorchTransducer
from parley.engines.speech.recogniser import Speller
from parley.engines.speech.types import RATE

TOKENS_PER_SECOND = 5  # three words
TINY = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "subsampling_conv_channels": 16,
}
CLASSES = {
    "nemotron_asr_streaming": "NemotronAsrStreamingForRNNT",
    "nemotron3_5_asr": "Nemotron3_5AsrForRNNT",
    "parakeet_rnnt": "ParakeetForRNNT",
}


def sentence() -> np.ndarray:
    with wave.open(str(Path(short_turns.__file__).with_name("primer.wav"))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)


@torch.no_grad()
def transducer(kind: str, tiny: bool, speech: np.ndarray | None = None, look_ahead: int = 6) -> Any:
    """Of the published size, 0.6B, unless it is tiny. Its weights are exact in bfloat16.

    Its rate of tokens is set on `speech`, which is [clip, sample].
    """
    model_class = getattr(transformers, CLASSES[kind])
    encoder = {"num_mel_bins": 128, "scale_input": False} | (TINY if tiny else {})
    decoder = {"vocab_size": 65, "blank_token_id": 64, "decoder_hidden_size": 64} if tiny else {}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(encoder_config=encoder, **decoder)).eval().requires_grad_(False)
    model.generation_config.decoder_start_token_id = model.config.blank_token_id
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            # Each block adds only a little, as in a trained model. Or 24 of them would leave nothing of the audio.
            is_output = not tiny and name.endswith(("linear2.weight", "o_proj.weight", "pointwise_conv2.weight"))
            parameter.normal_(std=parameter[0].numel() ** -0.5 * (0.1 if is_output else 1))
        else:
            parameter += 0.05 * torch.randn_like(parameter)
    _discourage_repeats(model)
    _set_rate(model, np.tile(sentence(), (1, 2)) if speech is None else speech, look_ahead)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model


def _discourage_repeats(model: Any) -> None:
    """A token makes itself less likely, and changes what else is. Or the decoder would stick on one."""
    decoder = model.decoder
    decoder.embedding.weight.normal_(std=4)
    predictions = decoder(torch.arange(model.config.vocab_size)[:, None])[:, 0]
    decoder.decoder_projector.weight /= 2 * predictions.std()
    directions = torch.nn.functional.normalize(predictions - predictions.mean(0))
    head = model.joint.head.weight
    head -= directions
    head -= head.mean(1, keepdim=True)
    head[model.config.blank_token_id] = 0  # or some token would silence it for good


def _set_rate(model: Any, samples: np.ndarray, look_ahead: int) -> None:
    """Spread the frames of this speech around zero, and find the blank's bias by halving."""
    mel = LogMel(model.config.encoder_config.num_mel_bins, model.device)
    if model.config.model_type == "parakeet_rnnt":
        encoded = model.get_audio_features(mel(list(samples))[0]).pooler_output
    else:
        features = mel.unnormalised(torch.from_numpy(samples))
        encoded = model.get_audio_features(features, num_lookahead_tokens=look_ahead).pooler_output
    mean = encoded.flatten(0, 1).mean(0)
    spread = (encoded - mean).std()
    model.encoder_projector.weight /= spread
    model.encoder_projector.bias.sub_(mean).div_(spread)
    encoded = (encoded - mean) / spread

    decoder = TorchTransducer(model)
    blank = model.config.blank_token_id
    no_bias = torch.zeros(len(samples), model.config.vocab_size)
    low, high = 0.0, 16.0
    for _ in range(10):
        model.joint.head.bias[blank] = middle = (low + high) / 2
        paths, _ = finish(decoder.follow(encoded, no_bias, decoder.initial_state(len(samples)), replay=None))
        tokens = sum(step.token != blank for path in paths for step in path)
        is_too_quick = tokens > TOKENS_PER_SECOND * samples.size / RATE
        low, high = (middle, high) if is_too_quick else (low, middle)


def streaming_recogniser(model: Any, frames: int, slots: int, batched: bool = True) -> StreamingRecogniser:
    """On torch. Each token is a word: its own number."""
    speller = Speller([b" %d" % token for token in range(model.config.vocab_size)], FRAME)
    on_torch = TorchNemotron(model, Chunking(frames), slots, batched)
    return StreamingRecogniser(on_torch, speller, model.config.blank_token_id, prompts={})
