"""A speech model's entry under `models`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from parley.app.options.speech import Language, Rate, SpeechOptions
from parley.app.tasks.settings import Model


class SpeechModel(Model, SpeechOptions):
    task: Literal["transcribe"]
    quantization: Literal["auto", "none", "int8"] = "auto"
    languages: list[Language] = []
    # For a model that streams.
    chunk_ms: PositiveInt | None = None
    slots: Annotated[int, Field(ge=4, le=16384)] | None = None
    # For Triton's sequences.
    triton_backend: Literal["kaldi", "whisper"] = "kaldi"  # whose tensors its metadata lists
    sample_rate: Rate = 16000
    chunk_samples: Annotated[int, Field(ge=1, le=1 << 20)] = 8160
    idle_seconds: PositiveFloat | None = None
    words: str | None = None
