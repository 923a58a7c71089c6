"""The options of text generation under all their names, for requests on any route and for a model's defaults."""

import secrets
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from parley.app.options.validation import invalid, shown, spellings
from parley.engines.text.types import Guide, Options
from parley.engines.types import Code, ParleyError

MAX_CHOICES = 32
FLEX_PRIORITY = 1_000_000
MAX_KEYS = 256  # of a request
MAX_ENTRIES = 4096  # of one option's list or mapping
MAX_GUIDE_CHARACTERS = 256 << 10


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _option(description: str, *names: str, **limits: Any) -> Any:
    return Field(None, description=description, validation_alias=AliasChoices(*names) if names else None, **limits)


def _phrases(count: int, characters: int) -> list[Any]:
    """Annotations for a list of at most `count` phrases, with `characters` in all."""

    def check_total(phrases: list[str]) -> list[str]:
        if sum(map(len, phrases)) > characters:
            raise ValueError(f"the entries may have {characters} characters in all.")
        return phrases

    one_or_more = BeforeValidator(_as_list, json_schema_input_type=list[str] | str)
    return [Field(max_length=count, fail_fast=True), AfterValidator(check_total), one_or_more]


def few_entries(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_ENTRIES:
        raise ValueError(f"it may have {MAX_ENTRIES} entries.")
    return value


# Lists fail fast and mappings are counted first, or pydantic would build an error for each of a million bad items.
Phrase = Annotated[str, Field(max_length=256)]
Stops = Annotated[list[Phrase], *_phrases(256, 4096)]
Words = Annotated[list[Phrase], *_phrases(MAX_ENTRIES, 32768)]
Weight = Annotated[float, Field(ge=-1e9, le=1e9)]
Weights = Annotated[list[Weight], Field(max_length=MAX_ENTRIES, fail_fast=True), BeforeValidator(_as_list)]
# YAML reads a token's number as a number, and JSON has it as a string.
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$"), BeforeValidator(str)]
Bias = Annotated[dict[TokenKey, Weight], BeforeValidator(few_entries)]


class OptionFields(BaseModel):
    """Every field is optional: None leaves the choice to the model's defaults, and then to the route's."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    max_tokens: int | None = _option(
        "New tokens at most.", "max_tokens", "max_completion_tokens", "request_output_len", ge=0, lt=2**31
    )
    min_tokens: int | None = _option("No end token before this many.", "min_tokens", "min_length", ge=0, lt=2**31)
    n: int | None = _option("How many replies.", "n", "num_return_sequences", ge=1, le=MAX_CHOICES)

    temperature: float | None = _option("0 is greedy.", ge=0, le=100)
    top_k: int | None = _option("Sample among the k likeliest; 0 is off.", "top_k", "runtime_top_k", ge=-1, lt=2**31)
    top_p: float | None = _option("Sample within this much probability.", "top_p", "runtime_top_p", ge=0, le=1)
    min_p: float | None = _option("Drop tokens less likely than this share of the best.", ge=0, le=1)
    seed: int | None = _option("Random if absent.", "seed", "random_seed", ge=-(2**63), lt=2**64)

    repetition_penalty: float | None = _option("1 is off.", ge=0.001, le=1000)
    presence_penalty: float | None = _option("Subtracted once from a token that was seen.", ge=-100, le=100)
    frequency_penalty: float | None = _option("Subtracted for each time that it was seen.", ge=-100, le=100)
    logit_bias: Bias | None = _option("Added to these tokens' logits.")
    embedding_bias_words: Words | None = _option("Words whose tokens get the matching weight.")
    embedding_bias_weights: Weights | None = _option("One for each of `embedding_bias_words`.")
    bad_words: Words | None = _option("Never produced.")
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] | None = _option(
        "What kind of guide the reply must follow."
    )
    guided_decoding_guide: str | dict[str, Any] | None = _option("The schema, regex or grammar (GBNF or Lark).")

    stop: Stops | None = _option("The reply ends at any of these.", "stop", "stop_words")
    include_stop_str_in_output: bool | None = _option("Keep the stop word in the text.")
    end_id: int | None = _option("The end token, in place of the model's; -1 is none.", ge=-1, lt=2**31)
    pad_id: int | None = _option("Has no effect: nothing is padded.")
    ignore_eos: bool | None = _option("Go on past the end token.")

    beam_width: int | None = _option("Above 1: beam search.", ge=1, le=MAX_CHOICES)
    length_penalty: float | None = _option(
        "A beam's score is its log-probability over length to this power.",
        "length_penalty",
        "len_penalty",
        ge=-10,
        le=10,
    )
    early_stopping: bool | None = _option("Stop once `beam_width` beams have ended.")
    beam_search_diversity_rate: float | None = _option("Times the parent's rank, added when ranking.", ge=-100, le=100)
    distinct: bool | None = _option("Return only beams whose texts differ after trimming.")

    echo: bool | None = _option("Put the prompt before the reply.")
    skip_special_tokens: bool | None = _option("With false, special tokens other than the end token stay in the text.")
    cache_salt: str | None = _option("Only requests with the same salt share a cached prefix.", max_length=1024)
    priority: int | None = _option("The lowest goes first; 0 is the same as none, which is 100.", ge=-(2**31), lt=2**64)
    service_tier: str | None = _option("`flex` gives way to other requests. No other has an effect.", max_length=64)
    deadline_seconds: float | None = _option("The request fails if it takes longer.", gt=0, le=1e6)

    @model_validator(mode="before")
    @classmethod
    def _one_spelling_each(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        first_spellings: dict[str, str] = {}  # by field
        for key, name in spellings(cls).items():
            if data.get(key) is None:
                continue
            first = first_spellings.setdefault(name, key)
            if data[first] != data[key]:
                raise ValueError(f"{first} and {key} are the same option, and were given different values.")
        return {key: value for key, value in data.items() if value is not None}

    def over(self, defaults: BaseModel) -> Self:
        """These options, with the gaps filled from `defaults`. A default gives way where it would clash."""
        gaps = {name: value for name, value in defaults if value is not None and getattr(self, name, True) is None}
        if self.priority == 0:
            gaps["priority"] = getattr(defaults, "priority", None)
        if "min_tokens" in gaps and self.max_tokens is not None:
            gaps["min_tokens"] = min(gaps["min_tokens"], self.max_tokens)
        if "max_tokens" in gaps:
            gaps["max_tokens"] = max(gaps["max_tokens"], self.min_tokens or 0)
        if "n" in gaps and self.beam_width and self.beam_width > 1:
            gaps["n"] = min(gaps["n"], self.beam_width)
        if gaps.get("beam_width", 1) > 1:
            gaps["beam_width"] = max(gaps["beam_width"], self.n or 1)
        if self.guided_decoding_guide_type is not None or self.ignore_eos or self.end_id == -1:
            for name in ("guided_decoding_guide_type", "guided_decoding_guide", "ignore_eos", "end_id"):
                gaps.pop(name, None)
        return self.model_copy(update=gaps)

    def resolve(self, **route: Any) -> Options:
        """The engine's options. `route` has the defaults of a protocol, and the options that only it knows."""
        width = self.beam_width or 1
        if width > 1 and (self.n or 1) > width:
            raise invalid(f"A search of beam_width {width} cannot return {self.n} replies.")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise invalid(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).")
        given: dict[str, Any] = {name: getattr(self, name) for name in _SAME_NAME} | {
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p or None,
            "seed": secrets.randbits(63) if self.seed is None else self.seed,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "word_bias": self._word_bias(),
            "bad_words": tuple(filter(None, self.bad_words or ())),
            "guide": self._guide(),
            "stop": tuple(filter(None, self.stop or ())),
            "keep_stop": self.include_stop_str_in_output,
            "end_id": None if self.end_id == -1 else self.end_id,
            "ignore_eos": self.ignore_eos or self.end_id == -1,
            "priority": min(self.priority, 2**31) if self.priority else None,
            "diversity_rate": self.beam_search_diversity_rate,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if self.service_tier == "flex":
            route |= {"background": True, "priority": FLEX_PRIORITY}
        options = Options(**(route | given))
        if options.score_prompt and width > 1:
            raise ParleyError(Code.UNSUPPORTED, "A beam search cannot return its prompt's log-probabilities.")
        if options.max_tokens == 0 and not options.score_prompt:
            raise invalid("max_tokens: should be at least 1, not 0.")
        if options.guide and options.ignore_eos:
            raise invalid("A guide ends with the end token, so it cannot go with ignore_eos or end_id -1.")
        return options

    def _word_bias(self) -> tuple[tuple[str, float], ...]:
        words = self.embedding_bias_words or []
        weights = self.embedding_bias_weights or []
        if any(words) and len(words) != len(weights):
            raise invalid(f"embedding_bias_words has {len(words)} entries and embedding_bias_weights {len(weights)}.")
        return tuple(zip(words, weights, strict=False))

    def _guide(self) -> Guide | None:
        kind = self.guided_decoding_guide_type
        source = self.guided_decoding_guide
        if kind == "json":
            return schema_guide({"type": "object"})
        has_source = source not in (None, "")
        if bool(kind) != has_source:
            raise invalid("guided_decoding_guide and guided_decoding_guide_type go together.")
        if not kind or source is None:
            return None
        if kind == "json_schema":
            return schema_guide(source)
        if not isinstance(source, str):
            raise invalid(f"guided_decoding_guide: a {kind} is a string, not {shown(source)}.")
        return checked_guide(Guide("regex" if kind == "regex" else "grammar", source))


_SAME_NAME = (
    *("max_tokens", "min_tokens", "n", "temperature", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("beam_width", "length_penalty", "early_stopping", "distinct", "echo", "deadline_seconds"),
    *("skip_special_tokens", "cache_salt"),
)


class TritonFields(OptionFields):
    """With the options that shape the replies of Triton's routes."""

    stream: bool | None = _option("On `generate_stream`, false sends one event.", "stream", "streaming")
    timeout: int | None = _option("`deadline_seconds` in microseconds; 0 is none.", ge=0, lt=2**64)
    exclude_input_in_output: bool | None = _option("The opposite of `echo`.")
    return_log_probs: bool | None = _option("Adds `cum_log_probs` and `output_log_probs`.")
    return_cumulative_logprob: bool | None = _option("Adds `cumulative_logprob`, as the vLLM backend names it.")
    return_num_input_tokens: bool | None = _option("Adds `num_input_tokens`.")
    return_num_output_tokens: bool | None = _option("Adds `num_output_tokens`.")
    return_perf_metrics: bool | None = _option(
        "Adds cache counts and times.", "return_perf_metrics", "return_kv_cache_reuse_stats"
    )

    @property
    def wants_prompt(self) -> bool | None:
        return self.echo if self.exclude_input_in_output is None else not self.exclude_input_in_output


def schema_guide(schema: str | dict[str, Any]) -> Guide:
    source = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return checked_guide(Guide("json_schema", source))


def checked_guide(guide: Guide) -> Guide:
    if len(guide.source) > MAX_GUIDE_CHARACTERS:
        raise invalid(f"The guide has {len(guide.source)} characters, and the limit is {MAX_GUIDE_CHARACTERS}.")
    return guide
