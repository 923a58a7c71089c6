"""Builds the speech engine for a model and a device."""

import logging
import math
from pathlib import Path

import numpy as np
import torch
import transformers

from parley.engines.interface import Emit
from parley.engines.kernels import kernel_path
from parley.engines.runtime import devices, sources
from parley.engines.runtime.compute import ComputeThread, finish
from parley.engines.runtime.weights import Weights
from parley.engines.speech.chunked.load import STREAMING_KINDS, load_streaming
from parley.engines.speech.chunked.on_torch import TorchNemotron
from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.engine import SpeechEngine
from parley.engines.speech.models import mel
from parley.engines.speech.models.cut_speech import CutSpeech
from parley.engines.speech.models.joined_speech import JoinedSpeech
from parley.engines.speech.models.short_turns import ShortTurns
from parley.engines.speech.models.torch_recognisers import Parakeet, Wav2Vec2
from parley.engines.speech.models.whisper import FRAME as WHISPER_FRAME
from parley.engines.speech.models.whisper import Whisper
from parley.engines.speech.recogniser import Hints, Recogniser, Speller
from parley.engines.speech.streaming.detector import Frontend, TorchDetector
from parley.engines.speech.streaming.resampling import resample
from parley.engines.speech.types import MAX_SEGMENT_SAMPLES, RATE
from parley.engines.types import Precision, SetupError, SpeechModelSpec

logger = logging.getLogger("parley")


def load_speech_engine(
    spec: SpeechModelSpec, folder: Path, device: torch.device, use_kernels: bool, compute: ComputeThread, emit: Emit
) -> SpeechEngine:
    kind = sources.read_config(spec)["model_type"]
    precision = spec.precision(auto=Precision.INT8)
    recogniser = load_recogniser(folder, device, use_kernels, precision, spec.chunk_ms, spec.slots)
    frontend = load_frontend(use_kernels)
    recogniser.languages = frozenset(spec.languages or recogniser.languages)
    if spec.language and spec.language not in recogniser.languages:
        raise SetupError(f"its `language` should be one of {', '.join(sorted(recogniser.languages))}")
    if isinstance(recogniser, Parakeet):
        capture_graphs(recogniser, device)
    if isinstance(recogniser, StreamingRecogniser) and isinstance(recogniser.model, TorchNemotron):
        capture_graphs(recogniser.model, device)
    if kind.startswith("parakeet"):
        recogniser = with_remedies(recogniser)
    # The kernels compile on their first call, which should not be a user's.
    everything = Hints(hotwords=(("the", 4.0),), alternatives=True, final=False)
    finish(recogniser.transcribe([np.zeros(RATE, np.float32)], [everything]))
    if device.type == "cuda" and not isinstance(recogniser, StreamingRecogniser):  # whose largest step is a graph
        reserve_peak(recogniser)
    return SpeechEngine(recogniser, frontend, compute, emit)


def with_remedies(parakeet: Recogniser) -> Recogniser:
    return JoinedSpeech(ShortTurns(CutSpeech(parakeet)))


def capture_graphs(recogniser: Parakeet | TorchNemotron, device: torch.device) -> None:
    """A capture runs its work eagerly first. Replays have a pool of their own, so that memory is given back."""
    with devices.keeping_reserve(device):  # the memory that another speech model has reserved
        recogniser.warm_up()
        torch.cuda.empty_cache()


def reserve_peak(recogniser: Recogniser) -> None:
    """Run the largest pass, padding included. torch keeps the memory, so text cannot take it."""
    clips = math.ceil(2 * recogniser.pass_seconds * RATE / MAX_SEGMENT_SAMPLES)
    finish(recogniser.transcribe([np.zeros(MAX_SEGMENT_SAMPLES, np.float32)] * clips, [Hints()] * clips))


def avoid_cudnn_attention() -> None:
    """For the whole process. torch prefers it on an H100, but it plans anew for each shape, and clips all differ."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_frontend(use_kernels: bool) -> Frontend:
    if not use_kernels:
        return Frontend(TorchDetector(), resample)
    from parley.engines.speech.streaming import kernel_frontend

    return kernel_frontend.load()


def load_recogniser(
    folder: Path,
    device: torch.device,
    use_kernels: bool,
    precision: Precision = Precision.FLOAT,
    chunk_ms: int | None = None,
    slots: int | None = None,
) -> Recogniser:
    """`precision` counts only on the kernels."""
    if device.type == "cuda":
        avoid_cudnn_attention()
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type in STREAMING_KINDS:
        return load_streaming(folder, device, use_kernels, precision, chunk_ms, slots)
    if chunk_ms or slots:
        raise SetupError(f"`{'chunk_ms' if chunk_ms else 'slots'}` is only for {' and '.join(STREAMING_KINDS)} models")
    load = {"wav2vec2": _load_wav2vec2, "whisper": _load_whisper}.get(config.model_type, _load_parakeet)
    return load(folder, config, device, use_kernels and device.type == "cpu", precision)


def _load_wav2vec2(
    folder: Path, config: transformers.PreTrainedConfig, device: torch.device, use_kernels: bool, precision: Precision
) -> Recogniser:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    if "Wav2Vec2ForCTC" not in (config.architectures or ()) or config.add_adapter or extractor.sampling_rate != RATE:
        raise SetupError("a wav2vec2 model must be a plain Wav2Vec2ForCTC for 16 kHz audio")
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = transformers.AutoModelForCTC.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    speller = Speller.load(folder, config.vocab_size, math.prod(config.conv_stride))
    recogniser = Wav2Vec2(model.requires_grad_(False).to(device), speller, extractor.do_normalize)
    return _on_kernels(recogniser, model, precision) if use_kernels else recogniser


def _load_whisper(
    folder: Path, config: transformers.PreTrainedConfig, device: torch.device, use_kernels: bool, precision: Precision
) -> Recogniser:
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    if not hasattr(model.generation_config, "no_timestamps_token_id"):
        raise SetupError("a Whisper model needs its publisher's generation_config.json")
    recogniser = Whisper(
        model.requires_grad_(False).to(device),
        transformers.AutoFeatureExtractor.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        Speller.load(folder, config.vocab_size, WHISPER_FRAME),
    )
    return _on_kernels(recogniser, model, precision) if use_kernels else recogniser


def _on_kernels(recogniser: Recogniser, model: torch.nn.Module, precision: Precision) -> Recogniser:
    from parley.engines.speech.models.kernel_recognisers import move_linears_to_kernels

    move_linears_to_kernels(model, precision)
    recogniser.path = kernel_path(precision)
    return recogniser


def _load_parakeet(
    folder: Path, config: transformers.PreTrainedConfig, device: torch.device, use_kernels: bool, precision: Precision
) -> Recogniser:
    mel.check_features(folder)
    speller = Speller.load(folder, config.vocab_size, mel.HOP * config.encoder_config.subsampling_factor)
    if use_kernels:
        from parley.engines.speech.models.kernel_conformer import why_unsupported
        from parley.engines.speech.models.kernel_recognisers import KernelParakeet

        reason = why_unsupported(config.encoder_config)
        if not reason:
            return KernelParakeet(Weights.open(folder), config, speller, precision)
        logger.info("The model runs on plain torch: %s", reason)
    heads = {"parakeet_ctc": transformers.AutoModelForCTC, "parakeet_rnnt": transformers.AutoModelForRNNT}
    auto = heads.get(config.model_type, transformers.AutoModelForTDT)
    dtype = torch.float32 if device.type == "cpu" else devices.half_precision(config.dtype)
    model = auto.from_pretrained(folder, dtype=dtype)
    return Parakeet(model.requires_grad_(False).to(device), speller)
