"""Builds a streaming recogniser from a checkpoint."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from parley.engines.runtime import devices
from parley.engines.runtime.weights import Weights
from parley.engines.speech.chunked.geometry import FRAME, FRAME_MS, HALVINGS, Chunking
from parley.engines.speech.chunked.model import ChunkModel
from parley.engines.speech.chunked.on_torch import TorchNemotron
from parley.engines.speech.chunked.recogniser import AUTO, StreamingRecogniser
from parley.engines.speech.decoding.languages import SCRIPTS
from parley.engines.speech.models import mel
from parley.engines.speech.recogniser import Speller
from parley.engines.types import Precision, SetupError

logger = logging.getLogger("parley")

STREAMING_KINDS = ("nemotron_asr_streaming", "nemotron3_5_asr")
LOOK_AHEADS = (13, 6, 1, 0)  # as transformers assumes, where a checkpoint does not say
SLOTS = {"cpu": 64, "cuda": 512}


def load_streaming(
    folder: Path,
    device: torch.device,
    use_kernels: bool,
    precision: Precision = Precision.FLOAT,
    chunk_ms: int | None = None,
    slots: int | None = None,
) -> StreamingRecogniser:
    config = transformers.AutoConfig.from_pretrained(folder)
    encoder = config.encoder_config
    shape = encoder.subsampling_conv_kernel_size, encoder.subsampling_conv_stride, encoder.subsampling_factor
    if shape != (3, 2, 1 << HALVINGS) or (encoder.hidden_act, config.hidden_act) != ("silu", "relu"):
        raise SetupError("its encoder is not the usual cache-aware FastConformer")
    mel.check_features(folder)
    path = folder / "processor_config.json"
    processor = json.loads(path.read_bytes()) if path.is_file() else {}
    chunking = _chunking(processor, chunk_ms)
    model = _model(folder, config, device, use_kernels, precision, chunking, slots or SLOTS[device.type])
    megabytes = model.slot_bytes / 1e6
    logger.info("It hears chunks of %d ms, in %d slots of %.1f MB", chunking.frames * FRAME_MS, model.slots, megabytes)
    speller = Speller.load(folder, config.vocab_size, FRAME)
    return StreamingRecogniser(model, speller, config.blank_token_id, _prompts(processor, config))


def _chunking(processor: dict[str, Any], chunk_ms: int | None) -> Chunking:
    look_aheads = processor.get("supported_num_lookahead_tokens") or LOOK_AHEADS
    default = processor.get("default_num_lookahead_tokens")
    if chunk_ms is None:
        return Chunking(1 + (look_aheads[0] if default is None else default))
    trained = sorted((1 + look_ahead) * FRAME_MS for look_ahead in look_aheads)
    if chunk_ms not in trained:
        raise SetupError(f"its `chunk_ms` should be one that it was trained with: {', '.join(map(str, trained))}")
    return Chunking(chunk_ms // FRAME_MS)


def _prompts(processor: dict[str, Any], config: Any) -> dict[str, int]:
    """By the code of a language alone. Where the model names only its regions, the first one stands for it."""
    if not hasattr(config, "num_prompts"):
        return {}
    from transformers.models.nemotron3_5_asr.processing_nemotron3_5_asr import DEFAULT_PROMPT_DICTIONARY

    named = processor.get("prompt_dictionary") or DEFAULT_PROMPT_DICTIONARY
    prompts = {AUTO: config.default_prompt_id}
    for name in sorted(named, key=lambda name: "-" in name):
        language = name.partition("-")[0]
        if language in SCRIPTS:
            prompts.setdefault(language, named[name])
    return prompts


def _model(
    folder: Path,
    config: Any,
    device: torch.device,
    use_kernels: bool,
    precision: Precision,
    chunking: Chunking,
    slots: int,
) -> ChunkModel:
    if use_kernels and device.type == "cpu":
        from parley.engines.speech.chunked.on_kernels import KernelNemotron
        from parley.engines.speech.models.kernel_conformer import why_unsupported

        reason = why_unsupported(config.encoder_config)
        if not reason:
            return KernelNemotron(Weights.open(folder), config, chunking, slots, precision)
        logger.info("The model runs on plain torch: %s", reason)
    dtype = torch.float32 if device.type == "cpu" else devices.half_precision(config.dtype)
    model = transformers.AutoModelForRNNT.from_pretrained(folder, dtype=dtype).requires_grad_(False).to(device)
    try:
        return TorchNemotron(model, chunking, slots)
    except torch.OutOfMemoryError:
        raise SetupError(f"its {slots} `slots` do not fit in the GPU's memory") from None
