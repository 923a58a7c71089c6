"""The one request and the events of text generation. Every wire protocol translates to and from these."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]

# For llguidance: one space at most, after a comma or a colon. A small model will otherwise write white space until its
# tokens run out, and a `whitespace_pattern` does not stop that, because it may repeat.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
SMALL_GUIDE = 2048  # characters; a longer one is tried in a process of its own first


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that the model's chat template has yet to render."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continues: bool = False  # the last message is the start of the reply


@dataclass(frozen=True, slots=True)
class ReadOnly:
    """Asks for a prompt's tokens and text, and no reply."""

    add_special_tokens: bool = True
    names: bool = False  # of the tokens too


@dataclass(frozen=True, slots=True)
class ReadPrompt:
    tokens: list[int]
    names: list[str] | None
    text: str
    context_length: int


@dataclass(frozen=True, slots=True)
class Guide:
    """A grammar that the reply must follow."""

    kind: Literal["json_schema", "regex", "grammar"]
    source: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int = 0
    n: int | None = None  # None: one choice, or every beam

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # TensorRT-LLM's presence and frequency penalties count the prompt and follow the temperature. OpenAI's do neither.
    penalty_rule: Literal["tensorrt", "openai"] = "openai"
    logit_bias: dict[int, float] = field(default_factory=dict)
    word_bias: tuple[tuple[str, float], ...] = ()
    bad_words: tuple[str, ...] = ()
    bad_tokens: tuple[tuple[int, ...], ...] = ()
    guide: Guide | None = None

    end_id: int | None = None  # None: the model's own
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[tuple[int, ...], ...] = ()
    keep_stop: bool = False

    beam_width: int = 1
    length_penalty: float = 0.0
    early_stopping: bool = True
    diversity_rate: float = 0.0
    distinct: bool = False

    echo: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    score_prompt: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = ""  # only requests of one tenant with the same salt share a prefix
    cache_key: str = ""  # requests with the same one go to the same worker
    markers: tuple[str, ...] = ()  # special tokens that stay in the text

    priority: int = 100  # the lowest goes first
    background: bool = False  # nobody waits for it, so it leaves places free for those who do
    deadline_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class TextRequest:
    model: str
    prompt: str | list[int] | Chat
    options: Options = field(default_factory=Options)
    stream: bool = False
    # For each choice, the tokens that were already delivered. The reply carries on after them.
    generated: tuple[tuple[int, ...], ...] = ()
    id: str = ""  # for the log
    tenant: str = ""  # whose prefix cache it uses
    # Its ID, if this is a turn of one. Somebody waits for the first clause, and `max_tokens` gives way to the context.
    conversation: str = ""
    read_only: ReadOnly | None = None
    report_progress: bool = False  # send `Progress`


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    piece: bytes
    value: float | None  # None for the first token of a prompt
    alternatives: tuple["Logprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """The next part of one choice. Without streaming, and for a beam, it is the whole."""

    index: int
    text: str
    tokens: list[int]  # an end token is never among them
    logprobs: list[Logprob]
    cumulative_logprob: float
    finish_reason: FinishReason | None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reused_blocks: int = 0
    new_blocks: int = 0
    arrival_ns: int = 0
    first_scheduled_ns: int = 0
    first_token_ns: int = 0
    last_token_ns: int = 0
    guessed_tokens: int = 0  # by the built-in engine's speculation
    accepted_guesses: int = 0


@dataclass(frozen=True, slots=True)
class Progress:
    """Work so far that no `Output` has shown, so that it can be counted if the request never ends."""

    prompt_tokens: int  # that have been read, or found in the cache
    cached_tokens: int
    withheld_tokens: int  # of replies that come whole


@dataclass(frozen=True, slots=True)
class Output:
    """What a step produced for one request. The one that has `usage` is its ending."""

    deltas: list[Delta]
    usage: Usage | None = None
    # The chat template ended inside a `<think>` block, so the reply starts there.
    starts_thinking: bool = False
    made_ns: int = field(default=0, compare=False)  # when the engine made its last token, on the worker's clock
    prompt: ReadPrompt | None = None  # for `read_only`
