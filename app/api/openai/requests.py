"""The bodies of OpenAI's requests. They take Parley's own options too."""

from typing import Annotated, Any, Literal, Required, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from parley.app.options.schemas import enforceable
from parley.app.options.text import OptionFields, schema_guide
from parley.app.options.text_refusals import ON_CHATS, ON_COMPLETIONS
from parley.app.options.validation import invalid, parse, refuse_near_misses, shown, spellings
from parley.engines.text.types import Guide
from parley.engines.types import Code, ParleyError

MAX_ALTERNATIVES = 20
MAX_PROMPTS = 2048
MAX_MESSAGES = 4096
MAX_PARTS = 256  # of one message's content, and its tool calls
MAX_TOOLS = 128

# These change neither the reply nor who can learn of it.
WITHOUT_EFFECT = {
    *("user", "metadata", "store", "safety_identifier", "prediction", "request_id", "session_id"),
    *("prompt_cache_retention", "prompt_cache_options", "stream_interval", "best_of"),
}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)


class JsonSchema(StrictModel):
    name: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def guide(self) -> Guide | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return schema_guide({"type": "object"})
        if self.json_schema is None:
            raise invalid("response_format.json_schema: this key is required.")
        return schema_guide(
            enforceable(self.json_schema.schema_, bool(self.json_schema.strict), "response_format.schema")
        )


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class CommonRequest(OptionFields):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prompt_cache_key: str = Field("", max_length=1024, description="Requests with the same one prefer one worker.")


def _kind_of_prompt(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "[text]"
    first = prompt[0] if prompt else None
    if isinstance(first, str):
        return "[texts]"
    return "[lists]" if isinstance(first, list) else "[tokens]"


Tokens = Annotated[list[int], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("[text]")]
    | Annotated[list[str], Field(max_length=MAX_PROMPTS, fail_fast=True), Tag("[texts]")]
    | Annotated[Tokens, Tag("[tokens]")]
    | Annotated[list[Tokens], Field(max_length=MAX_PROMPTS, fail_fast=True), Tag("[lists]")],
    Discriminator(_kind_of_prompt),
]


class CompletionRequest(CommonRequest):
    prompt: Prompt = Field(description="Text or tokens, or a list of either.")
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if single else self.prompt  # type: ignore[assignment]
        return prompts


# A chat may have tens of thousands of these, and mappings are validated several times faster than models.
class Content(TypedDict, total=False):
    type: Required[str]
    text: str | None
    refusal: str | None


class Called(TypedDict, total=False):
    name: Required[str]
    arguments: str | None


class ToolCall(TypedDict, total=False):
    id: str | None
    type: Literal["function"]
    function: Required[Called]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | Annotated[list[Content], Field(max_length=MAX_PARTS, fail_fast=True)] | None
    name: str | None
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_PARTS, fail_fast=True)] | None
    tool_call_id: str | None
    prefix: bool | None
    function_call: SkipJsonSchema[Any]  # these two are read only to be refused
    audio: SkipJsonSchema[Any]


class Function(StrictModel):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | Annotated[Tool | AllowedToolChoice, Field(discriminator="type")]


class ChatRequest(CommonRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="Passed to the chat template.")
    verbosity: str | None = Field(None, description="Passed to the chat template.")
    include_reasoning: bool = Field(True, description="With false, the model's reasoning is left out of the reply.")
    add_generation_prompt: bool = Field(True, description="Whether the template opens the assistant's turn.")
    continue_final_message: bool = Field(False, description="The last message is the start of the reply.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")

    @property
    def continues(self) -> bool:
        return self.continue_final_message or bool(self.messages[-1].get("prefix"))


Body = TypeVar("Body", bound=CommonRequest)


def read(kind: type[Body], data: dict[str, Any]) -> Body:
    unsupported = ON_CHATS if kind is ChatRequest else ON_COMPLETIONS
    data = unsupported.remove(data)
    exclude = data.pop("exclude_input_in_output", None)
    if isinstance(exclude, bool):
        data.setdefault("echo", not exclude)
    if data.get("best_of") not in (None, 1, data.get("n")):
        raise ParleyError(Code.UNSUPPORTED, f"best_of: {shown(data['best_of'])} is not supported; use `beam_width`.")
    refuse_near_misses(data.keys() - WITHOUT_EFFECT, spellings(kind))
    return parse(kind, data, hidden=("str",))
