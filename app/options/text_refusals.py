"""Options of other servers that would change a text reply, and that Parley refuses by name rather than ignore."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from parley.app.options.validation import shown
from parley.engines.types import Code, ParleyError


class Feature(NamedTuple):
    name: str
    # Clients also send options switched off. These values, and null, ask for nothing.
    off: tuple[Any, ...] = (False, "", [], {})


class Unsupported:
    def __init__(self, features: Mapping[str, Feature]) -> None:
        """`features` maps a pattern of keys to what they ask for. A pattern must have no capturing group."""
        self._features = list(features.values())
        self._keys = re.compile("|".join(f"({pattern})" for pattern in features))

    def remove(self, data: dict[str, Any]) -> dict[str, Any]:
        """The data without the options that are switched off. Raises ParleyError for one that is on."""
        kept = {}
        for key, value in data.items():
            match = self._keys.fullmatch(key[:200])
            if match is None or match.lastindex is None:
                kept[key] = value
                continue
            feature = self._features[match.lastindex - 1]
            if value is not None and value not in feature.off:
                raise ParleyError(Code.UNSUPPORTED, f"{shown(key)}: Parley does not support {feature.name}.")
        return kept


_VLLM = "this option of vLLM"

_ON_EVERY_ROUTE = {
    r"lora_.*": Feature("LoRA weights in a request: name an adapter as the model"),
    r"prompt_(?:embedding_table|vocab_size|table_extra_ids?|embeds)": Feature("p-tuning"),
    r"(?:image|video|mrope|multimodal)(?:_.*)?|mm_(?:processor_kwargs|payload)|media_io_kwargs": Feature("images"),
    r"return_(?:context|generation)_logits": Feature("raw logits"),
    r"decoder_(?:text_input|input_.*)|encoder_.*|cross_attention_mask": Feature("encoder-decoder models"),
    r"num_draft_tokens|use_draft_logits|draft_.*": Feature("draft tokens in a request"),
    r"triton_.*": Feature("parameters reserved for Triton"),
    r"sampling_param_.*": Feature("this spelling: leave out `sampling_param_`"),
    r"no_repeat_ngram_size|prompt_ignore_length|(?:runtime_)?top_p_(?:min|decay|reset_ids)": Feature(
        "this option of TensorRT-LLM"
    ),
    r"guided_(?:json|regex|choice|grammar|whitespace_pattern|decoding)|structured_outputs|structural_tag": Feature(
        "this spelling: use `guided_decoding_guide`"
    ),
    r"stop_token_ids": Feature("this option: use `end_id` or `stop`"),
    r"use_beam_search": Feature("this option: use `beam_width`"),
    r"documents": Feature("this spelling: put them in `chat_template_kwargs`"),
    r"(?:allowed|(?:prompt_)?logprob)_token_ids|truncate_prompt_tokens": Feature(_VLLM),
    r"logits_processors|repetition_detection|watermarking|vllm_xargs|extra_args|(?:kv|ec)_transfer_params": Feature(
        _VLLM
    ),
    r"return_(?:token_ids|tokens_as_token_ids|prompt_text)": Feature(_VLLM),
    r"prompt_logprobs": Feature(f"{_VLLM}: use `echo` and `logprobs` on /v1/completions", off=()),
    r"thinking_token_budget": Feature(_VLLM, off=(-1,)),
    r"skip_reading_prefix_cache": Feature("this option: use a `cache_salt` of your own"),
    r"detokenize": Feature(_VLLM, off=(True,)),
}
_ON_RAW_PROMPTS = {
    r"continue_final_message": Feature("this option without `messages`: a prompt is always continued"),
    r"add_special_tokens": Feature("a text prompt without its special tokens: send tokens instead", off=(True,)),
}
_ON_OPENAI_ROUTES = {
    r"suffix": Feature("filling in the middle"),
    r"audio": Feature("audio output"),
    r"modalities": Feature("audio output", off=([], ["text"])),
    r"moderation": Feature("moderation", off=(False,)),
    r"web_search_options": Feature("web search", off=(False,)),  # `{}` switches it on
    r"functions": Feature("the old `functions`: use `tools`"),
    r"function_call": Feature("the old `function_call`: use `tool_choice`", off=("", "none")),
    r"allowed_tools": Feature("this key here: it goes inside `tool_choice`", off=()),
    r"return_(?:log_probs|num_(?:in|out)put_tokens|perf_metrics|kv_cache_reuse_stats)": Feature(
        "Triton's outputs on this route: use `logprobs` and `usage`"
    ),
    r"sampling_parameters|parameters": Feature("nested options on this route: put them at the top level"),
    r"chat_template": Feature("a chat template in a request: set it in the model's configuration"),
}
_ON_CHATS = {r"add_special_tokens": Feature("special tokens beyond the chat template's")}
_ON_TRITON_ROUTES = {
    r"best_of": Feature("this option: use `beam_width`", off=(0, 1)),
    r"return_logprobs": Feature("this spelling: use `return_log_probs`"),
    r"logprobs": Feature("this spelling: use `return_log_probs`"),
    r"embedding_request": Feature("embeddings"),
}

ON_ANY_MODEL = Unsupported(_ON_EVERY_ROUTE)
ON_TRITON = Unsupported(_ON_EVERY_ROUTE | _ON_RAW_PROMPTS | _ON_TRITON_ROUTES)
ON_COMPLETIONS = Unsupported(_ON_EVERY_ROUTE | _ON_RAW_PROMPTS | _ON_OPENAI_ROUTES)
ON_CHATS = Unsupported(_ON_EVERY_ROUTE | _ON_CHATS | _ON_OPENAI_ROUTES)
