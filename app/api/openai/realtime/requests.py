"""What a client sends: a session's settings, items, and the other events."""

from typing import Annotated, Any, Literal

from pydantic import Field

from parley.app.api.openai.requests import MAX_PARTS, MAX_TOOLS
from parley.app.api.openai.speech import VoiceId
from parley.app.options.section import Section
from parley.app.options.speech import Language, Pause, Phrases, Secrets
from parley.app.options.validation import MAX_ID_LENGTH
from parley.app.options.voice import Speed

MAX_TEXT = 500_000  # characters of the instructions, or of one part of an item
MAX_OUTPUT_TOKENS = 4096
MAX_INPUT_ITEMS = 1000

Id = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
LongText = Annotated[str, Field(max_length=MAX_TEXT)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
MaxTokens = Annotated[int, Field(ge=1, le=MAX_OUTPUT_TOKENS)] | Literal["inf"]
# The tags of the unions below, which are no part of an error's path.
TAGS = {"server_vad", "semantic_vad", "message", "function_call", "function_call_output", "item_reference"}
TAGS |= {"str", "constrained-int", "VoiceId", "NamedFunction", "RetentionRatio"}


class AudioFormat(Section):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8000, 24000] | None = None


class Transcription(Section):
    model: str = ""
    numerals: bool | None = None
    smart_format: bool | None = None
    redact: Secrets = Field([])
    language: Language = None
    languages: list[Language] = Field([], fail_fast=True)
    prompt: Annotated[str, Field(max_length=8192)] = ""
    keywords: Phrases = Field([])
    delay: str = ""  # without effect: a turn is always transcribed as soon as it can be


class _Detection(Section):
    create_response: bool = True
    interrupt_response: bool = True


class ServerVad(_Detection):
    type: Literal["server_vad"]
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Pause = 300
    silence_duration_ms: Pause = 500
    idle_timeout_ms: int | None = None


class SemanticVad(_Detection):
    type: Literal["semantic_vad"]
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"


class AudioInput(Section):
    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = None
    turn_detection: Annotated[ServerVad | SemanticVad, Field(discriminator="type")] | None = None
    noise_reduction: dict[str, Any] | None = None


class AudioOutput(Section):
    format: AudioFormat = AudioFormat()
    voice: str | VoiceId | None = None
    speed: Speed = 1


class Audio(Section):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class FunctionTool(Section):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Section):
    type: Literal["function"]
    name: str


class Reasoning(Section):
    effort: str | None = None


class RetentionRatio(Section):
    type: Literal["retention_ratio"]
    retention_ratio: Annotated[float, Field(ge=0, le=1)]


class ReplyOptions(Section):
    """Those that one response can have in place of its session's."""

    instructions: LongText = ""
    output_modalities: Modalities = Field(["audio"])
    max_output_tokens: MaxTokens = "inf"
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    prompt: Any = None
    audio: Audio = Audio()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None  # Parley's own


class SessionOptions(ReplyOptions):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str = ""
    include: list[str] = Field([], fail_fast=True)
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    tracing: Any = None  # without effect: it only feeds OpenAI's dashboard
    # A client may send back what it was told.
    id: str = ""
    object: str = ""
    expires_at: int = 0


class Part(Section):
    type: Literal["input_text", "input_audio", "output_text", "output_audio", "text", "audio"]
    text: LongText = ""
    transcript: LongText = ""
    audio: str = ""


class _Item(Section):
    id: Id | None = None
    object: str = ""
    status: str = ""


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "user", "assistant"]
    content: list[Part] = Field(max_length=MAX_PARTS, fail_fast=True)


class CallItem(_Item):
    type: Literal["function_call"]
    name: Id
    arguments: LongText
    call_id: Id | None = None


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: Id
    output: LongText = ""


class Reference(Section):
    type: Literal["item_reference"]
    id: Id


WireItem = MessageItem | CallItem | ResultItem


class ResponseOptions(Section):
    """Beside the keys of `ReplyOptions`."""

    conversation: Literal["auto", "none"] = "auto"
    metadata: Annotated[dict[Id, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None
    input: (
        Annotated[
            list[Annotated[WireItem | Reference, Field(discriminator="type")]],
            Field(max_length=MAX_INPUT_ITEMS, fail_fast=True),
        ]
        | None
    ) = None


class Update(Section):
    session: dict[str, Any]


class Append(Section):
    audio: str


class CreateItem(Section):
    item: Annotated[WireItem, Field(discriminator="type")]
    previous_item_id: Id | None = None


class AboutItem(Section):
    item_id: Id


class Truncate(AboutItem):
    content_index: Literal[0] = 0
    audio_end_ms: Annotated[float, Field(ge=0)]


class CreateResponse(Section):
    response: dict[str, Any] = Field({})


class Cancel(Section):
    response_id: Id | None = None


class Lifetime(Section):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class SecretRequest(Section):
    expires_after: Lifetime = Lifetime()
    session: dict[str, Any] = Field({}, description="The settings that a session which it opens begins with.")
