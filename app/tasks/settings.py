"""What the entries under `models` have in common, whatever their task."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from parley.app.options.section import Name, Section

DEFAULT_POOL = "default"  # the one under `workers`


class Model(Section):
    task: str  # each task's subclass narrows it to that task's name
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    aliases: list[Name] = []
    quantization: str = "auto"  # each task's subclass narrows it to the widths that its engines have
    kernels: bool = True
    pool: str = DEFAULT_POOL

    @property
    def adapter_names(self) -> Collection[str]:
        """Further models that its engine serves, which share its settings."""
        return ()

    @property
    def gpus_per_worker(self) -> int:
        """How many it is spread over, where it runs on GPUs."""
        return 1
