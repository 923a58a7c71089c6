"""Parley's part of `serve_config.yaml`: everything under `args`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from app.options import TritonFields
from app.validation import did_you_mean, explain, shown, spellings
from engines.types import Code, ModelSpec, ParleyError, SetupError, SpeechModelSpec, Task, TextModelSpec

Name = Annotated[str, Field(pattern=r"^[\w.:-]+(/[\w.:-]+)*$", max_length=200)]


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


class Workers(Section):
    replicas: PositiveInt = 1
    device: Literal["auto", "cpu", "gpu"] = "auto"
    threads: PositiveInt | None = None


class Limits(Section):
    requests: PositiveInt = 256
    sequences: PositiveInt = 1024
    body_mb: PositiveFloat = 8
    frame_mb: Annotated[float, Field(gt=0, le=16)] = 8  # uvicorn closes the socket on a larger one
    idle_seconds: PositiveFloat = 60
    backlog_mb: PositiveFloat = 1024
    total_backlog_mb: PositiveFloat = 8192


class Model(Section):
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    aliases: list[Name] = []
    quantization: Literal["auto", "none", "int8"] = "auto"
    kernels: bool = True

    @field_validator("quantization")
    @classmethod
    def _floats_only(cls, value: str) -> str:
        if value == "int8":
            raise ValueError("int8 is not available in this release. Use 'none' or 'auto'.")
        return value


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

    @field_validator("engine")
    @classmethod
    def _builtin_only(cls, value: str) -> str:
        if value == "vllm":
            raise ValueError("vllm is not available in this release. Use 'builtin' or 'auto'.")
        return value

    def spec(self, name: str) -> ModelSpec:
        return TextModelSpec(name=name, **self.model_dump(include=set(TextModelSpec.__dataclass_fields__)))


class SpeechModel(Model):
    task: Literal["transcribe"]

    def spec(self, name: str) -> ModelSpec:
        return SpeechModelSpec(name=name, **self.model_dump(include=set(SpeechModelSpec.__dataclass_fields__)))


def _spot_misspelt_task(data: Any) -> Any:
    if isinstance(data, dict) and "task" not in data:
        _refuse_unknown_keys(data, spellings(TextModel) | spellings(SpeechModel))
    return data


AnyModel = Annotated[TextModel | SpeechModel, Field(discriminator="task"), BeforeValidator(_spot_misspelt_task)]


class Settings(Section):
    models: Annotated[dict[Name, AnyModel], Field(min_length=1)]
    workers: Workers = Workers()
    limits: Limits = Limits()
    api_keys: Any = None

    @classmethod
    def read(cls, args: Any) -> "Settings":
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            raise SetupError(explain(error, hidden=("generate", "transcribe"))) from None

    @field_validator("api_keys")
    @classmethod
    def _no_keys(cls, value: Any) -> Any:
        if value:
            raise ValueError("authentication is not available in this release. Put a proxy that checks keys in front.")
        return value

    @model_validator(mode="after")
    def _unique_names(self) -> Self:
        owners: dict[str, str] = {}
        for name, model in self.models.items():
            for each in (name, *model.aliases):
                if owners.setdefault(each, name) != name:
                    raise ValueError(f"models: {each!r} names both {owners[each]} and {name}.")
        return self

    @property
    def specs(self) -> list[ModelSpec]:
        return [model.spec(name) for name, model in self.models.items()]

    def names(self, task: Task | None = None) -> dict[str, str]:
        """Every name that a request may use, and the model that it means."""
        return {
            each: name
            for name, model in self.models.items()
            if task in (None, model.task)
            for each in (name, *model.aliases)
        }

    def find(self, asked: str, task: Task | None = None) -> str:
        names = self.names(task)
        if asked in names:
            return names[asked]
        if asked in self.names():
            raise ParleyError(Code.INVALID_REQUEST, f"Model {asked!r} does not {task}.{did_you_mean(asked, names)}")
        raise ParleyError(Code.UNKNOWN_MODEL, f"Request for unknown model: {shown(asked)}.{did_you_mean(asked, names)}")

    def text_model(self, asked: str) -> tuple[str, TextModel]:
        model = self.models[name := self.find(asked, "generate")]
        assert isinstance(model, TextModel)
        return name, model
