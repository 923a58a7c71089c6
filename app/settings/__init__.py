"""Parley's part of `serve_config.yaml`: everything under `args`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from parley.app.options.section import Name, Section
from parley.app.options.validation import did_you_mean, explain, invalid, shown
from parley.app.settings.access import MIN_EXPOSED_KEY_LENGTH, ApiKey, ApiKeys, Origin, is_loopback, tenant_of
from parley.app.settings.models import AnyModel, spec_of
from parley.app.settings.server import Grpc, Ingress, Limits, MetricsPort, Pool, PoolName, Realtime, host_and_port
from parley.app.tasks import TASKS
from parley.app.tasks.generate.settings import TextModel
from parley.app.tasks.settings import DEFAULT_POOL, Model
from parley.app.tasks.speak.settings import VoiceModel
from parley.app.tasks.transcribe.settings import SpeechModel
from parley.engines.types import Code, ModelSpec, ParleyError, SetupError

__all__ = [
    "DEFAULT_POOL",
    "MIN_EXPOSED_KEY_LENGTH",
    "TOKENS_MODEL",
    "ApiKey",
    "Limits",
    "Pool",
    "Settings",
    "SpeechModel",
    "TextModel",
    "VoiceModel",
    "host_and_port",
    "is_loopback",
    "tenant_of",
]

# TensorRT-LLM's inner model, which takes and gives tokens. Whatever answers as one of its outer ones is that too.
TOKENS_MODEL = "tensorrt_llm"
OUTER_MODELS = ("ensemble", "tensorrt_llm_bls")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # a model answers to that too, but not to a path on the server


class Settings(Section):
    models: Annotated[dict[Name, AnyModel], Field(min_length=1)]
    workers: Pool = Pool()
    pools: dict[PoolName, Pool] = {}
    realtime: Realtime = Realtime()
    ingress: Ingress = Ingress()
    grpc: Grpc = Grpc()
    limits: Limits = Limits()
    metrics: MetricsPort = MetricsPort()
    api_keys: ApiKeys = []
    allowed_origins: list[Origin] = []
    allow_anonymous: bool = False
    request_log: Literal["text", "json", "none"] = "text"

    @classmethod
    def read(cls, args: Any) -> "Settings":
        try:
            return cls.model_validate(args)
        except ValidationError as error:
            raise SetupError(explain(error, hidden=TASKS.keys(), secret="api_keys")) from None

    def check_exposure(self, section: str, host: str | None) -> None:
        """Of that listener, and of the metrics port."""
        hosts = {section: host} | ({"metrics": self.metrics.host} if self.metrics.port else {})
        exposed = [name for name, each in hosts.items() if not is_loopback(each)]
        if not exposed:
            return
        exposure = f"{exposed[0]}.host is {hosts[exposed[0]]}, which is beyond loopback"
        if not (self.api_keys or self.allow_anonymous):
            raise SetupError(
                f"{exposure}, and anyone who reaches it could use it. "
                "Set `api_keys` or PARLEY_API_KEYS, or else `allow_anonymous: true`."
            )
        for key in self.api_keys:
            if len(key.key.get_secret_value()) < MIN_EXPOSED_KEY_LENGTH:
                raise SetupError(
                    f"{exposure}, and the API key {key.name!r} is short enough to be guessed. "
                    f"It needs {MIN_EXPOSED_KEY_LENGTH} characters or more: `openssl rand -hex 24` makes one."
                )

    @field_validator("api_keys")
    @classmethod
    def _each_once(cls, keys: list[ApiKey]) -> list[ApiKey]:
        names = {key.name for key in keys}
        tenants = {key.tenant for key in keys}
        if len(names) < len(keys) or len(tenants) < len(keys):
            raise ValueError("a name or a key stands twice.")
        return keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if DEFAULT_POOL in self.pools:
            raise ValueError(f"pools: {DEFAULT_POOL!r} is the name of the pool under `workers`.")
        owners: dict[str, str] = {}
        pools = [DEFAULT_POOL, *self.pools]
        for name, model in self.models.items():
            if model.pool not in pools:
                raise ValueError(
                    f"models.{name}.pool: there is no pool {shown(model.pool)}.{did_you_mean(model.pool, pools)}"
                )
            for each in (*dict.fromkeys([name, *model.aliases]), *model.adapter_names):
                if each in owners:
                    raise ValueError(f"models: {each!r} names both {owners[each]} and {name}.")
                owners[each] = name
        for task, named in self.realtime:
            if named and named not in self.names(task):
                hint = did_you_mean(named, self.names(task))
                raise ValueError(f"realtime.{task}: there is no model {shown(named)} with that task.{hint}")
        for key in self.api_keys:
            for named in key.models or ():
                if named not in self.names():
                    hint = did_you_mean(named, self.names())
                    raise ValueError(f"api_keys: there is no model {shown(named)} for the key {key.name!r}.{hint}")
        if empty := self.pools.keys() - self.used_pools.keys():
            raise ValueError(f"pools.{min(empty)}: no model has this `pool`.")
        return self

    @property
    def tenants(self) -> list[str]:
        return [key.tenant for key in self.api_keys]

    @property
    def used_pools(self) -> dict[str, Pool]:
        return {model.pool: self.pools.get(model.pool, self.workers) for model in self.models.values()}

    @property
    def voice_models(self) -> dict[str, VoiceModel]:
        return {name: model for name, model in self.models.items() if isinstance(model, VoiceModel)}

    def specs(self, pool: str | None = None) -> list[ModelSpec]:
        return [spec_of(name, model) for name, model in self.models.items() if pool in (None, model.pool)]

    def names(self, task: str | None = None) -> dict[str, str]:
        """Every name that a request may use, and the one that workers know it by."""
        names: dict[str, str] = {}
        for name, model in self.models.items():
            if task in (None, model.task):
                names |= dict.fromkeys([name, *model.aliases], name)
                names |= {adapter: adapter for adapter in model.adapter_names}
        outer = [names[name] for name in OUTER_MODELS if name in names and self.model(names[name]).task == "generate"]
        if outer:
            names.setdefault(TOKENS_MODEL, outer[0])
        return names

    def models_of(self, tenant: str) -> set[str]:
        """Those that its key may use, by the names that workers know."""
        names = self.names()
        allowed = next((key.models for key in self.api_keys if key.tenant == tenant), None)
        return {names[name] for name in allowed or names}

    def idle_seconds(self, model: SpeechModel) -> float:
        return model.idle_seconds or self.limits.idle_seconds

    def model(self, name: str) -> Model:
        """By a name that workers know. An adapter has the settings of its base model."""
        return self.models.get(name) or next(model for model in self.models.values() if name in model.adapter_names)

    def find(self, asked: str, task: str | None = None) -> str:
        """The name that workers know a model by. Raises ParleyError if there is no such model for the task."""
        names = self.names(task)
        if asked in names:
            return names[asked]
        if asked in self.names():
            raise invalid(f"Model {asked!r} does not {task}.{did_you_mean(asked, names)}")
        for name, model in self.models.items():
            if name in names and asked == model.source and _HUB_NAME.fullmatch(asked):
                return name
        raise ParleyError(Code.UNKNOWN_MODEL, f"Request for unknown model: {shown(asked)}.{did_you_mean(asked, names)}")

    def realtime_model(self, task: str) -> str:
        if named := getattr(self.realtime, task):
            return self.find(named, task)
        names = [name for name, model in self.models.items() if model.task == task]
        if len(names) != 1:
            lack = f"several: name one as `realtime.{task}`" if names else "none"
            raise ParleyError(Code.UNKNOWN_MODEL, f"This needs a model with `task: {task}`, and the server has {lack}.")
        return names[0]

    def text_model(self, asked: str) -> tuple[str, TextModel]:
        name = self.find(asked, "generate")
        model = self.model(name)
        assert isinstance(model, TextModel)
        return name, model

    def speech_model(self, asked: str) -> tuple[str, SpeechModel]:
        name = self.find(asked, "transcribe")
        model = self.model(name)
        assert isinstance(model, SpeechModel)
        return name, model

    def voice_model(self, asked: str) -> tuple[str, VoiceModel]:
        name = self.find(asked, "speak")
        return name, self.voice_models[name]
