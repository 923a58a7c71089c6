"""A text model's entry under `models`."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PositiveInt, model_validator

from parley.app.options.section import Name, Section
from parley.app.options.text import MAX_CHOICES, OptionFields, TritonFields
from parley.app.options.validation import invalid
from parley.app.tasks.settings import Model
from parley.engines.types import ParleyError

Fields = TypeVar("Fields", bound=OptionFields)


class Defaults(Section, TritonFields):
    @model_validator(mode="after")
    def _consistent(self) -> Self:
        try:
            self.resolve()
        except ParleyError as error:
            raise ValueError(str(error)) from None
        return self


class Speculation(Section):
    lookup: bool | None = None
    draft: Annotated[str, Field(min_length=1)] | None = None


class TextModel(Model):
    task: Literal["generate"]
    quantization: Literal["auto", "none", "bfloat16", "int8", "int4"] = "auto"
    speculation: Speculation = Speculation()
    engine: Literal["auto", "builtin", "vllm"] = "auto"
    exclude_input_in_output: bool = False
    triton_backend: Literal["tensorrtllm", "vllm"] = "tensorrtllm"  # whose defaults Triton's routes have
    chat_template: str | None = None
    context_length: Annotated[int, Field(ge=2)] | None = None
    kv_cache_mb: PositiveInt | None = None
    step_tokens: PositiveInt | None = None
    prefix_cache: bool = True
    defaults: Defaults = Defaults()
    max_beam_width: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = MAX_CHOICES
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
        asked = [name for name, given in needs.items() if given]
        if self.engine == "builtin" and asked:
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

    @property
    def adapter_names(self) -> Collection[str]:
        return self.adapters

    @property
    def gpus_per_worker(self) -> int:
        return self.tensor_parallel_size
