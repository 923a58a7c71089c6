"""The bodies of OpenAI's requests. They take Parley's own options too."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from app.options import MOST_CHOICES, OptionFields, schema_guide, without_unsupported
from app.validation import invalid, parse, refuse_near_misses, shown, spellings
from engines.text.types import Guide
from engines.types import Code, ParleyError

MOST_ALTERNATIVES = 20
MOST_MESSAGES, MOST_PARTS, MOST_TOOLS = 4096, 256, 128

_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "modalities", "best_of"),
}
_UNSUPPORTED = {
    "suffix": "filling in the middle",
    "audio": "audio output",
    "web_search_options": "web search",
    "functions": "the old `functions`: use `tools`",
    "function_call": "the old `function_call`: use `tool_choice`",
    "return_log_probs": "Triton's outputs on this route: use `logprobs`",
    "chat_template": "a chat template in a request: set it in the model's configuration",
}


class Part(BaseModel):
    model_config = ConfigDict(strict=True)


class JsonSchema(Part):
    name: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def guide(self) -> Guide | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return schema_guide({"type": "object"})
        if self.json_schema is None:
            raise invalid("response_format.json_schema: this key is required.")
        return schema_guide(self.json_schema.schema_)


class StreamOptions(Part):
    include_usage: bool | None = None


class Common(OptionFields):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None


def _kind_of_prompt(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "[text]"
    first = prompt[0] if prompt else None
    return "[texts]" if isinstance(first, str) else "[lists]" if isinstance(first, list) else "[tokens]"


Tokens = Annotated[list[int], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("[text]")]
    | Annotated[list[str], Field(fail_fast=True), Tag("[texts]")]
    | Annotated[Tokens, Tag("[tokens]")]
    | Annotated[list[Tokens], Field(fail_fast=True), Tag("[lists]")],
    Discriminator(_kind_of_prompt),
]


class CompletionRequest(Common):
    prompt: Prompt = Field(description="Text or tokens, or a list of either.")
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        if len(prompts) > MOST_CHOICES:
            raise invalid(f"prompt: the list has {len(prompts)} prompts, and the limit is {MOST_CHOICES}.")
        return prompts


class Content(Part):
    type: str
    text: str | None = None
    refusal: str | None = None


class Called(Part):
    name: str
    arguments: str | None = None


class ToolCall(Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Content], Field(max_length=MOST_PARTS, fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MOST_PARTS, fail_fast=True)] | None = None
    tool_call_id: str | None = None


class Function(Part):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class ChatRequest(Common):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="Passed to the chat template.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")


Body = TypeVar("Body", bound=Common)


def read(kind: type[Body], data: dict[str, Any]) -> Body:
    data = without_unsupported(data, _UNSUPPORTED)
    if isinstance(exclude := data.pop("exclude_input_in_output", None), bool):
        data.setdefault("echo", not exclude)
    if data.get("best_of") not in (None, 1, data.get("n")):
        raise ParleyError(Code.UNSUPPORTED, f"best_of: {shown(data['best_of'])} is not supported; use `beam_width`.")
    refuse_near_misses(data.keys() - _WITHOUT_EFFECT, spellings(kind))
    return parse(kind, data, hidden=("str", "Tool"))
