"""Parley's part of `serve_config.yaml`: everything under `args`."""

import hashlib
import ipaddress
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from app.options import MOST_CHOICES, OptionFields, TritonFields, invalid
from app.speech_options import Language, Rate, SpeechOptions
from app.validation import did_you_mean, explain, shown, spellings
from engines.types import Code, ModelSpec, ParleyError, SetupError, SpeechModelSpec, Task, TextModelSpec

DEFAULT_POOL = "default"  # the one under `workers`
# TensorRT-LLM's inner model, which takes and gives tokens. Whatever answers as one of its outer ones is that too.
TOKENS_MODEL, OUTER_MODELS = "tensorrt_llm", ("ensemble", "tensorrt_llm_bls")

Fields = TypeVar("Fields", bound=OptionFields)
PoolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=64)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]+(/[\w.:-]+)*$", max_length=200)]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def tenant_of(key: str) -> str:
    """What a key's sequences and caches go by, so that the key itself travels nowhere."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _refuse_unknown_keys(data: dict[Any, Any], known: Collection[str]) -> None:
    for key in data:
        if key not in known:
            raise ValueError(f"unknown key {shown(key)}.{did_you_mean(key, known)}")


class Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        _refuse_unknown_keys(data, spellings(cls))
        return {key: value for key, value in data.items() if value is not None}  # a key with nothing after it


class Defaults(Section, TritonFields):
    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            self.resolve()
        except ParleyError as error:
            raise ValueError(str(error)) from None
        return self


class Autoscale(Section):
    max_replicas: PositiveInt
    target: PositiveFloat  # requests and sequences for each worker
    up_seconds: Annotated[float, Field(ge=0)] = 10
    down_seconds: Annotated[float, Field(ge=0)] = 300


class Pool(Section):
    replicas: PositiveInt = 1
    autoscale: Autoscale | None = None
    surge: bool | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    accelerator_type: str | None = None
    wait_for_gpus: bool = False
    threads: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accelerator_type and self.device == "cpu":
            raise ValueError("accelerator_type cannot go with `device: cpu`.")
        if self.most_replicas < self.replicas:
            raise ValueError("autoscale.max_replicas is below replicas, which is the minimum.")
        return self

    @property
    def most_replicas(self) -> int:
        return self.autoscale.max_replicas if self.autoscale else self.replicas


class Ingress(Section):
    replicas: PositiveInt = 1
    drain_seconds: PositiveFloat = 4 * 3600


class Grpc(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8001
    idle_seconds: PositiveFloat = 3600  # Triton's clients keep a stream open between requests


class MetricsPort(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None


class ApiKey(Section):
    name: Name
    key: SecretStr
    max_concurrent: PositiveInt | None = None

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-+\--~]{1,512}", key.get_secret_value()):
            raise ValueError("should be up to 512 ASCII characters, with no spaces or commas.")
        return key

    @property
    def tenant(self) -> str:
        return tenant_of(self.key.get_secret_value())

    def at_its_limit(self) -> ParleyError:
        limit = f"{self.max_concurrent} requests and sequences at once"
        return ParleyError(Code.OVERLOADED, f"The key {self.name!r} is at its limit of {limit}.")


def _name_keys(keys: Any) -> Any:
    if not isinstance(keys, list):
        return keys
    return [
        {"name": f"key-{number}"} | (each if isinstance(each, dict) else {"key": each})
        for number, each in enumerate(keys, 1)
    ]


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin := text.lower().removesuffix("/")):
        raise ValueError(f"{shown(text)} should be a scheme and a host, such as 'https://example.com:8443', or '*'.")
    return origin


class Limits(Section):
    requests: PositiveInt = 256
    sequences: PositiveInt = 2560
    connections: PositiveInt = 8192
    worker_wait_seconds: PositiveFloat = 300
    body_mb: PositiveFloat = 8
    total_body_mb: PositiveFloat = 512
    frame_mb: Annotated[float, Field(gt=0, le=16)] = 8  # uvicorn closes the socket on a larger one
    idle_seconds: PositiveFloat = 60
    file_mb: PositiveFloat = 2048
    file_hours: PositiveFloat = 12
    decoders: PositiveInt = 512
    backlog_mb: PositiveFloat = 1024
    total_backlog_mb: PositiveFloat = 8192

    def jobs(self, task: Task) -> int:
        return self.requests if task == "generate" else self.sequences


class Model(Section):
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    aliases: list[Name] = []
    quantization: Literal["auto", "none", "int8"] = "auto"
    kernels: bool = True
    pool: str = DEFAULT_POOL


class TextModel(Model):
    task: Literal["generate"]
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    exclude_input_in_output: bool = False
    chat_template: str | None = None
    context_length: Annotated[int, Field(ge=2)] | None = None
    kv_cache_mb: PositiveInt | None = None
    step_tokens: PositiveInt | None = None
    prefix_cache: bool = True
    defaults: Defaults = Defaults()
    max_beam_width: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = MOST_CHOICES
    tensor_parallel_size: PositiveInt = 1
    adapters: dict[Name, Annotated[str, Field(min_length=1)]] = {}
    vllm: dict[str, Any] = {}

    @model_validator(mode="after")
    def _engine_can_do_it(self) -> Self:
        needs = {
            "tensor_parallel_size": self.tensor_parallel_size > 1,
            "adapters": self.adapters,
            "vllm": self.vllm,
            "a source in an object store": "://" in self.source,
        }
        if self.engine == "builtin" and (asked := [name for name, given in needs.items() if given]):
            raise ValueError(f"{asked[0]} needs the vLLM engine, and `engine` is builtin.")
        if (self.defaults.beam_width or 1) > self.max_beam_width:
            raise ValueError("defaults.beam_width is above max_beam_width.")
        return self

    def complete(self, options: Fields) -> Fields:
        """A request's options, with this model's defaults."""
        if (options.beam_width or 1) > self.max_beam_width:
            raise invalid(f"beam_width is {options.beam_width}, and this model's limit is {self.max_beam_width}.")
        options = options.over(self.defaults)
        return options.model_copy(update={"beam_width": min(options.beam_width or 1, self.max_beam_width)})

    def spec(self, name: str) -> ModelSpec:
        return TextModelSpec(name=name, **self.model_dump(include=set(TextModelSpec.__dataclass_fields__)))


class SpeechModel(Model, SpeechOptions):
    task: Literal["transcribe"]
    languages: list[Language] = []
    # For Triton's sequences.
    sample_rate: Rate = 16000
    chunk_samples: Annotated[int, Field(ge=1, le=1 << 20)] = 8160
    idle_seconds: PositiveFloat | None = None
    words: str | None = None

    def spec(self, name: str) -> ModelSpec:
        return SpeechModelSpec(name=name, **self.model_dump(include=set(SpeechModelSpec.__dataclass_fields__)))


def _adapters(model: Model) -> Collection[str]:
    return model.adapters if isinstance(model, TextModel) else ()


def _spot_misspelt_task(data: Any) -> Any:
    if isinstance(data, dict) and "task" not in data:
        _refuse_unknown_keys(data, spellings(TextModel) | spellings(SpeechModel))
    return data


AnyModel = Annotated[TextModel | SpeechModel, Field(discriminator="task"), BeforeValidator(_spot_misspelt_task)]


class Settings(Section):
    models: Annotated[dict[Name, AnyModel], Field(min_length=1)]
    workers: Pool = Pool()
    pools: dict[PoolName, Pool] = {}
    ingress: Ingress = Ingress()
    grpc: Grpc = Grpc()
    limits: Limits = Limits()
    metrics: MetricsPort = MetricsPort()
    api_keys: Annotated[list[ApiKey], BeforeValidator(_name_keys)] = []
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    allow_anonymous: bool = False

    @classmethod
    def read(cls, args: Any) -> "Settings":
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            raise SetupError(explain(error, hidden=("generate", "transcribe"), secret="api_keys")) from None

    def check_exposure(self, section: str, host: str | None) -> None:
        """Of that listener, and of the metrics port."""
        hosts = {section: host} | ({"metrics": self.metrics.host} if self.metrics.port else {})
        exposed = [name for name, each in hosts.items() if not is_loopback(each)]
        if exposed and not (self.api_keys or self.allow_anonymous):
            raise SetupError(
                f"{exposed[0]}.host is {hosts[exposed[0]]}, which is beyond loopback, and anyone who reaches it could "
                "use it. Set `api_keys` or PARLEY_API_KEYS, or else `allow_anonymous: true`."
            )

    @field_validator("api_keys")
    @classmethod
    def _each_once(cls, keys: list[ApiKey]) -> list[ApiKey]:
        if min(len({key.name for key in keys}), len({key.tenant for key in keys})) < len(keys):
            raise ValueError("a name or a key stands twice.")
        return keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if DEFAULT_POOL in self.pools:
            raise ValueError(f"pools: {DEFAULT_POOL!r} is the name of the pool under `workers`.")
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            if model.pool not in (known := [DEFAULT_POOL, *self.pools]):
                raise ValueError(
                    f"models.{name}.pool: there is no pool {shown(model.pool)}.{did_you_mean(model.pool, known)}"
                )
            for each in (*dict.fromkeys([name, *model.aliases]), *_adapters(model)):
                if each in owners:
                    raise ValueError(f"models: {each!r} names both {owners[each]} and {name}.")
                owners[each] = name
        if empty := self.pools.keys() - self.used_pools.keys():
            raise ValueError(f"pools.{min(empty)}: no model has this `pool`.")
        return self

    @property
    def used_pools(self) -> dict[str, Pool]:
        return {model.pool: self.pools.get(model.pool, self.workers) for model in self.models.values()}

    def specs(self, pool: str | None = None) -> list[ModelSpec]:
        return [model.spec(name) for name, model in self.models.items() if pool in (None, model.pool)]

    def names(self, task: Task | None = None) -> dict[str, str]:
        """Every name that a request may use, and the one that workers know it by."""
        names: dict[str, str] = {}
        for name, model in self.models.items():
            if task in (None, model.task):
                names |= dict.fromkeys([name, *model.aliases], name) | {each: each for each in _adapters(model)}
        outer = [names[name] for name in OUTER_MODELS if name in names and self.model(names[name]).task == "generate"]
        return names | {TOKENS_MODEL: outer[0]} if outer and TOKENS_MODEL not in names else names

    def idle_seconds(self, model: SpeechModel) -> float:
        return model.idle_seconds or self.limits.idle_seconds

    def model(self, name: str) -> TextModel | SpeechModel:
        """By a name that workers know. An adapter has the settings of its base model."""
        return self.models.get(name) or next(model for model in self.models.values() if name in _adapters(model))

    def find(self, asked: str, task: Task | None = None) -> str:
        names = self.names(task)
        if asked in names:
            return names[asked]
        if asked in self.names():
            raise ParleyError(Code.INVALID_REQUEST, f"Model {asked!r} does not {task}.{did_you_mean(asked, names)}")
        raise ParleyError(Code.UNKNOWN_MODEL, f"Request for unknown model: {shown(asked)}.{did_you_mean(asked, names)}")

    def text_model(self, asked: str) -> tuple[str, TextModel]:
        model = self.model(name := self.find(asked, "generate"))
        assert isinstance(model, TextModel)
        return name, model

    def speech_model(self, asked: str) -> tuple[str, SpeechModel]:
        model = self.model(name := self.find(asked, "transcribe"))
        assert isinstance(model, SpeechModel)
        return name, model
