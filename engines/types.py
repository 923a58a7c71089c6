"""What all engines share with the front: how work fails, and which models a worker holds."""

import difflib
import logging
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Literal, TypedDict


class Code(StrEnum):
    INVALID_REQUEST = "invalid_request"
    INVALID_AUDIO = "invalid_audio"
    UNKNOWN_MODEL = "unknown_model"
    UNSUPPORTED = "unsupported"
    UNIMPLEMENTED = "unimplemented"
    TOO_LARGE = "too_large"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    CORRELATION_ID_IN_USE = "correlation_id_in_use"
    DISPLACED = "displaced"
    IDLE_TIMEOUT = "idle_timeout"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


@dataclass(frozen=True, slots=True)
class Failure:
    """The ending of a request or sequence that has no result."""

    code: Code
    message: str
    retry_seconds: int = 1  # for a refusal that will not last: how long to wait


class ParleyError(Exception):
    """Raised for a failure whose message is meant for the client."""

    def __init__(self, code: Code, message: str, retry_seconds: int = 1) -> None:
        super().__init__(code, message)
        self.failure = Failure(code, message, retry_seconds)

    def __str__(self) -> str:
        return self.failure.message


class SetupError(Exception):
    """The configuration, or a model that it names, cannot be served. The message is meant for the operator."""


def report(job: str, error: BaseException) -> Failure:
    """The failure to send for an error. One that was not meant for the client goes to the log instead."""
    if isinstance(error, ParleyError):
        return error.failure
    logging.getLogger("parley").error("%r failed", job, exc_info=error)
    return Failure(Code.INTERNAL, f"The server failed on this request ({type(error).__name__}); its log has the cause.")


def nearest(wrong: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid name to suggest for a mistyped one."""
    by_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(wrong[:200].lower(), by_case, n=1, cutoff=cutoff)
    return by_case[matches[0]] if matches else None


class Precision(StrEnum):
    """How the CPU kernels hold a model's weights. The values are those of `quantization`."""

    FLOAT = "none"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"
    INT4 = "int4"


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """What a worker needs to know of a model. Each task has a subclass."""

    loader: ClassVar[str]  # its `Loader`, as "module:Class". It is a name, so that only workers import an engine
    # A function that takes the spec, and raises SetupError if its files cannot be had. It is quick, and needs no torch.
    source_check: ClassVar[str] = "parley.engines.runtime.sources:check"

    name: str
    source: str
    revision: str | None = None
    kernels: bool = True
    quantization: Literal["auto", "none", "bfloat16", "int8", "int4"] = "auto"

    def check_source(self) -> None:
        pkgutil.resolve_name(self.source_check)(self)

    def precision(self, auto: Precision) -> Precision:
        return auto if self.quantization == "auto" else Precision(self.quantization)


class Speculation(TypedDict, total=False):
    lookup: bool | None  # None: wherever it changes no bit of a result, which is on the CPU kernels
    draft: str | None  # the source of a small model with the same tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class TextModelSpec(ModelSpec):
    loader = "parley.engines.text.loader:TextLoader"

    chat_template: str | None = None
    context_length: int | None = None
    kv_cache_mb: int | None = None
    step_tokens: int | None = None
    prefix_cache: bool = True
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    tensor_parallel_size: int = 1
    adapters: dict[str, str] = field(default_factory=dict)  # LoRA sources, by the name that each answers to
    vllm: dict[str, Any] = field(default_factory=dict)
    speculation: Speculation = field(default_factory=lambda: Speculation())

    @property
    def draft(self) -> ModelSpec | None:
        source = self.speculation.get("draft")
        return ModelSpec(name=f"{self.name}.speculation.draft", source=source) if source else None

    @property
    def needs_vllm(self) -> bool:
        return self.engine == "vllm" or self.tensor_parallel_size > 1 or bool(self.adapters) or self.fetched_by_vllm

    @property
    def fetched_by_vllm(self) -> bool:
        """Its files are in an object store, or are not the usual ones."""
        return "://" in self.source or bool(self.vllm.keys() & {"load_format", "trust_remote_code"})


@dataclass(frozen=True, slots=True, kw_only=True)
class SpeechModelSpec(ModelSpec):
    loader = "parley.engines.speech.loader:SpeechLoader"

    language: str | None = None
    languages: list[str] = field(default_factory=list)
    chunk_ms: int | None = None
    slots: int | None = None


@dataclass(frozen=True, slots=True)
class Load:
    """What one engine holds now."""

    batch: int = 0  # sequences that share its next step
    blocks_in_use: int = 0
    blocks: int = 0
    lagging: bool = False  # work that has deadlines keeps missing them
    context_length: int | None = None  # of a text model


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    link_version: int  # first in every version, since Ray pickles fields by their position
    name: str
    device: str
    models: dict[str, str]  # the path that each one runs on
    jobs: dict[str, int]  # how many are open, by what their task calls them
    kv_blocks_in_use: int
    loads: dict[str, Load] = field(default_factory=dict)  # by model
    busy_seconds: float = 0.0  # of its compute thread, so far
    pool: str = "default"
    node: str = ""
    gpus: list[str] = field(default_factory=list)
    fingerprint: str = ""  # of its part of the configuration
