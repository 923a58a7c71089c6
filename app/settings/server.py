"""Replicas, listeners and limits."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, create_model, model_validator

from parley.app.options.section import Name, Section
from parley.app.tasks import TASKS
from parley.app.tasks.task import Task

PoolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=64)]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
    cpus: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None  # that each worker reserves from Ray

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.accelerator_type and self.device == "cpu":
            raise ValueError("accelerator_type cannot go with `device: cpu`.")
        if self.max_replicas < self.replicas:
            raise ValueError("autoscale.max_replicas is below replicas, which is the minimum.")
        return self

    @property
    def max_replicas(self) -> int:
        return self.autoscale.max_replicas if self.autoscale else self.replicas


class Ingress(Section):
    replicas: PositiveInt = 1
    drain_seconds: PositiveFloat = 4 * 3600


class Grpc(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8001
    idle_seconds: PositiveFloat = 3600  # Triton's clients keep a stream open between requests


class Realtime(Section):
    """The models of `/v1/realtime`, by task. One that is not named is its task's only one."""

    transcribe: Name | None = None
    generate: Name | None = None
    speak: Name | None = None


class MetricsPort(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None


# A key for each task, such as `requests`: how many of its jobs one worker admits.
if TYPE_CHECKING:

    class _JobLimits(Section):
        """Those that a protocol reads by name."""

        requests: int = 0
        sequences: int = 0

else:
    _JobLimits = create_model(
        "_JobLimits", __base__=Section, **{task.jobs_name: (PositiveInt, task.default_limit) for task in TASKS.values()}
    )


class Limits(_JobLimits):
    conversations: PositiveInt = 256
    conversation_seconds: PositiveFloat = 3600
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
        return getattr(self, task.jobs_name)
