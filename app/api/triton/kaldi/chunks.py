"""The inputs and outputs of Kaldi's `kaldi_online`."""

import asyncio
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parley.app.api.triton.kaldi import lattice
from parley.app.api.triton.kaldi.scale import FULL_SCALE
from parley.app.api.triton.kaldi.symbols import Symbols
from parley.app.api.triton.signatures import KALDI_OUTPUTS
from parley.app.api.triton.tensors import Inference
from parley.app.directory import Key
from parley.app.options.speech import SpeechOptions
from parley.app.options.speech_refusals import refuse_ignored
from parley.app.options.validation import MAX_ID_LENGTH, invalid, parse, shown
from parley.app.settings import SpeechModel
from parley.app.speech.wording.bare import bare
from parley.engines.speech.types import LOUDEST, Alternative, Word

# `priority` and `timeout` concern Triton's queue, and a sequence never waits in one here.
_PARAMETERS = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout", *SpeechOptions.model_fields}

Options = dict[str, Any]  # those of a request's parameters that are `SpeechOptions`


@dataclass(slots=True)
class Chunk:
    key: Key
    request_id: str
    start: bool
    end: bool
    outputs: list[str]
    audio: bytes  # pcm_f32le, taking WAV_DATA to have the range of 16-bit samples
    options: Options = field(default_factory=dict)

    def speech_options(self) -> SpeechOptions:
        return parse(SpeechOptions, self.options | {"hotwords": [self.options.get("hotwords", "")]})


def read_chunk(inference: Inference, name: str, model: SpeechModel) -> Chunk:
    correlation_id = inference.parameters.get("sequence_id")
    start = inference.parameters.get("sequence_start", False)
    end = inference.parameters.get("sequence_end", False)
    if not correlation_id:
        raise invalid(f"A request to {shown(inference.model)} must specify a non-zero or non-empty correlation ID.")
    if type(correlation_id) is int and -(2**63) <= correlation_id < 2**64:
        correlation_id = str(correlation_id % 2**64)  # gRPC's clients send a uint64 in a signed field
    if not isinstance(correlation_id, str) or len(correlation_id) > MAX_ID_LENGTH:
        raise invalid(
            f"sequence_id: should be a uint64 or {MAX_ID_LENGTH} characters at most, not {shown(correlation_id)}."
        )
    if not isinstance(start, bool) or not isinstance(end, bool):
        raise invalid("sequence_start and sequence_end should be true or false.")
    refuse_ignored(inference.parameters.items(), _PARAMETERS)
    options = {name: value for name, value in inference.parameters.items() if name in SpeechOptions.model_fields}
    outputs = inference.outputs or list(KALDI_OUTPUTS)
    key = Key(inference.tenant, name, correlation_id)
    return Chunk(key, inference.id, start, end, outputs, _audio(inference, model.chunk_samples), options)


def _audio(inference: Inference, max_samples: int) -> bytes:
    if inference.inputs.keys() != {"WAV_DATA", "WAV_DATA_DIM"}:
        raise invalid(f"The inputs should be WAV_DATA and WAV_DATA_DIM, not {shown(list(inference.inputs))}.")
    samples = inference.inputs["WAV_DATA"]
    valid = inference.inputs["WAV_DATA_DIM"]
    if samples.dtype != np.float32 or valid.dtype.kind not in "iu":
        raise invalid("WAV_DATA should be FP32, and WAV_DATA_DIM INT32.")
    if samples.shape[:-1] not in ((), (1,)) or valid.size != 1:
        raise invalid("A request of a sequence must specify batch-size 1.")
    if samples.size > max_samples:
        raise invalid(f"WAV_DATA has {samples.size} samples, and the model's chunk_samples is {max_samples}.")
    if not 0 <= valid.item() <= samples.size:
        raise invalid(f"WAV_DATA_DIM is {valid.item()}, and WAV_DATA has {samples.size} samples.")
    samples = samples.ravel()[: valid.item()]
    in_range = np.abs(samples) <= LOUDEST * FULL_SCALE  # which NaN is not
    bad = np.flatnonzero(~in_range)
    if len(bad):
        raise invalid(f"WAV_DATA: sample {bad[0]} is {samples[bad[0]]:g}; samples are numbers within ±{FULL_SCALE}.")
    return (samples / np.float32(FULL_SCALE)).tobytes()


def bare_words(words: list[Word]) -> list[Word]:
    """The words without case or punctuation. An alternative that differed only in those is dropped."""
    texts = [bare(word.word) for word in words]
    kept = []
    for index, (word, text) in enumerate(zip(words, texts, strict=True)):
        alternatives: dict[tuple[str, ...], Alternative] = {}
        for alternative in word.alternatives:
            replaced = tuple(filter(None, texts[index : index + alternative.replaces]))
            said = tuple(filter(None, map(bare, alternative.words)))
            if said != replaced:
                alternatives.setdefault(said, Alternative(len(replaced), said, alternative.cost))
        if text:
            kept.append(replace(word, word=text, alternatives=tuple(alternatives.values())))
    return kept


async def final_outputs(chunk: Chunk, words: list[Word], seconds: float, symbols: Symbols) -> dict[str, bytes]:
    outputs = {}
    if "RAW_LATTICE" in chunk.outputs:
        alternatives = {said for word in words for alternative in word.alternatives for said in alternative.words}
        ids = await symbols.ids({word.word for word in words}, alternatives)
        outputs["RAW_LATTICE"] = await asyncio.to_thread(lattice.write, words, seconds, ids)
    if "TEXT" in chunk.outputs:
        outputs["TEXT"] = "".join(f"{word.word} " for word in words).encode()
    if "CTM" in chunk.outputs:
        name = re.sub(r"\s", "_", chunk.key.id)  # or it would make columns and lines of its own
        outputs["CTM"] = "".join(
            f"{name} 0  {word.start:.2f} {word.end - word.start:.2f} {word.word} {word.confidence:.2f}\n"
            for word in words
        ).encode()
    return outputs
