"""The inputs and the output of TensorRT-LLM's `whisper_bls`: each row is a whole recording."""

import re
import uuid
from collections.abc import AsyncGenerator

import numpy as np

from parley.app.api.triton.signatures import MAX_ROWS, WHISPER
from parley.app.api.triton.statistics import Timing
from parley.app.api.triton.tensors import Answer, Inference
from parley.app.options.speech import SpeechOptions
from parley.app.options.speech_refusals import refuse_ignored, unsupported
from parley.app.options.validation import invalid, parse, shown
from parley.app.settings import SpeechModel
from parley.app.speech import files
from parley.app.speech.sequences import Sequences
from parley.engines.speech.types import LOUDEST, SpeechRequest

_PREFIX = re.compile(
    r"(?:<\|startofprev\|>(?P<prompt>[^<]*))?(?:<\|startoftranscript\|>)?(?:<\|(?P<language>[a-z]{2,3})\|>)?"
    r"(?:<\|transcribe\|>)?(?:<\|notimestamps\|>)?"
)


class Recordings:
    def __init__(self, inference: Inference, name: str, model: SpeechModel) -> None:
        """Raises ParleyError."""
        inputs = inference.inputs
        for unknown in inputs.keys() - WHISPER.required.keys() - WHISPER.optional.keys():
            raise unsupported(unknown, "this input")
        refuse_ignored(inference.parameters.items(), {"priority", "timeout", *SpeechOptions.model_fields})
        options = {key: value for key, value in inference.parameters.items() if key in SpeechOptions.model_fields}
        options["hotwords"] = [options.get("hotwords", "")]
        self._rows = _rows(inputs["WAV"], inputs.get("WAV_LENS"))
        self._requests: list[SpeechRequest] = []
        fields = {"tenant": inference.tenant, "encoding": "pcm_f32le", "sample_rate": model.sample_rate}
        for prefix in _for_each_row(inputs.get("TEXT_PREFIX", np.array([b""], object)), "TEXT_PREFIX", len(self._rows)):
            asked = parse(SpeechOptions, options | _options_in(prefix))
            self._requests.append(asked.request(name, model, correlation_id=uuid.uuid4().hex, **fields))

    async def answers(self, sequences: Sequences, timing: Timing) -> AsyncGenerator[Answer]:
        timing.rows = len(self._rows)
        texts = []
        for request, row in zip(self._requests, self._rows, strict=True):
            texts.append((await files.text_of_samples(row.tobytes(), sequences, request)).encode())
        yield Answer({"TRANSCRIPTS": np.array(texts, object)}, last=True)


def _rows(samples: np.ndarray, lengths: np.ndarray | None) -> list[np.ndarray]:
    """Without their padding."""
    samples = np.atleast_2d(samples)
    if samples.dtype != np.float32 or samples.ndim > 2 or not 1 <= len(samples) <= MAX_ROWS:
        raise invalid(f"WAV should be FP32, with 1 to {MAX_ROWS} rows of samples.")
    if not (np.abs(samples) <= LOUDEST).all():
        raise invalid("WAV: samples are numbers from -1 to 1.")
    if lengths is None:
        return list(samples)
    if lengths.dtype.kind not in "iu" or not ((lengths >= 0) & (lengths <= samples.shape[1])).all():
        raise invalid(f"WAV_LENS should be whole numbers from 0 to the {samples.shape[1]} samples of a row of WAV.")
    return [row[:length] for row, length in zip(samples, _for_each_row(lengths, "WAV_LENS", len(samples)), strict=True)]


def _for_each_row(tensor: np.ndarray, name: str, rows: int) -> np.ndarray:
    if tensor.size not in (1, rows):
        raise invalid(f"{name} has {tensor.size} elements, and WAV has {rows} rows.")
    return np.broadcast_to(tensor.ravel(), rows)


def _options_in(prefix: object) -> dict[str, str]:
    text = prefix.decode(errors="replace") if isinstance(prefix, bytes) else str(prefix)
    parts = _PREFIX.fullmatch(text.strip())
    if not parts:
        raise unsupported("TEXT_PREFIX", f"{shown(text)}: it may name a language and hold a prompt, and no more")
    return {key: value for key, value in parts.groupdict().items() if value}
