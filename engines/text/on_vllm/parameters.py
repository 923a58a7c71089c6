"""Parley's options as vLLM's sampling parameters, or a refusal that names the one that vLLM cannot honour."""

import json
from collections import Counter, defaultdict
from typing import Any

from vllm import SamplingParams, envs
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from engines.text import sampling
from engines.text.grammar import JSON_STYLE
from engines.text.plan import Plan
from engines.text.types import Guide
from engines.types import Code, ParleyError

MOST_BIASED_TOKENS = 1024  # past this and the limits on bad words, vLLM's GPU runner raises inside the engine core
_TOKENS_ONLY: dict[str, Any] = {"detokenize": False, "output_kind": RequestOutputKind.DELTA, "ignore_eos": True}


def unsupported(what: str) -> ParleyError:
    return ParleyError(Code.UNSUPPORTED, f"On the vLLM engine, Parley does not support {what}.")


def check(plan: Plan) -> None:
    options = plan.options
    if options.beam_width > 1:
        # Each of these would change the whole distribution, of which vLLM returns only the top.
        reshaping = {
            "temperature": options.temperature >= sampling.COLDEST and options.temperature != 1,
            "repetition_penalty": options.repetition_penalty != 1,
            "presence_penalty": options.presence_penalty,
            "frequency_penalty": options.frequency_penalty,
            "logit_bias or embedding_bias_words": plan.bias,
            "a guide": options.guide,
        }
        if given := [name for name, used in reshaping.items() if used]:
            raise unsupported(f"{' or '.join(given)} together with beam_width")
    elif counts_prompt(plan) and (options.guide or options.repetition_penalty != 1):
        raise unsupported("Triton's presence_penalty or frequency_penalty together with repetition_penalty or a guide")
    elif options.guide and plan.end_tokens != plan.vocabulary.end_tokens:
        raise unsupported("end_id together with a guide")


def counts_prompt(plan: Plan) -> bool:
    """vLLM's penalties skip the prompt. Those that count it go in as a bias, with a request for each token."""
    options = plan.options
    return options.penalty_rule == "tensorrt" and bool(options.presence_penalty or options.frequency_penalty)


def for_choice(plan: Plan, index: int, generated: list[int]) -> SamplingParams:
    """For a request whose prompt has `generated` added to it."""
    options, bias, stepwise = plan.options, defaultdict(float, plan.bias), counts_prompt(plan)
    if stepwise:
        for token, count in Counter(plan.prompt + generated).items():
            bias[token] -= (options.presence_penalty + options.frequency_penalty * count) * sampling.penalty_scale(
                options
            )
    if len(bias) > MOST_BIASED_TOKENS:
        what = "Triton's presence_penalty or frequency_penalty" if stepwise else "logit_bias"
        raise unsupported(f"{what} on more than {MOST_BIASED_TOKENS} different tokens")
    max_tokens = 1 if stepwise else max(1, plan.max_tokens - len(generated))
    parameters = SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(max_tokens, max(0, options.min_tokens - len(generated))) if plan.end_tokens else 0,
        temperature=options.temperature if options.temperature >= sampling.COLDEST else 0,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        seed=int(sampling.uniform(options.seed, index, len(generated)) * 2**53),
        repetition_penalty=options.repetition_penalty,
        presence_penalty=0 if stepwise else options.presence_penalty,
        frequency_penalty=0 if stepwise else options.frequency_penalty,
        logit_bias=dict(bias) or None,
        stop_token_ids=list(plan.end_tokens),
        logprobs=options.logprobs,
        prompt_logprobs=options.logprobs if options.score_prompt and not generated else None,
        structured_outputs=options.guide and _structured(options.guide),
        **_TOKENS_ONLY,
    )
    # As tokens, because vLLM would spell the words in fewer ways than the built-in engine does.
    parameters._bad_words_token_ids = _bad_words(plan, generated if stepwise else None) or None
    return parameters


def for_beam(plan: Plan, tokens: int, logprobs: int) -> SamplingParams:
    """A greedy run, which gives the candidates after each of its tokens."""
    ends = list(plan.end_tokens)
    return SamplingParams(max_tokens=tokens, temperature=0, logprobs=logprobs, stop_token_ids=ends, **_TOKENS_ONLY)


def _structured(guide: Guide) -> StructuredOutputsParams:
    if guide.kind == "regex":
        return StructuredOutputsParams(regex=guide.source)
    if guide.kind == "grammar":
        return StructuredOutputsParams(grammar=guide.source)
    schema = json.loads(guide.source)
    return StructuredOutputsParams(json={"x-guidance": JSON_STYLE} | (schema if isinstance(schema, dict) else {}))


def _bad_words(plan: Plan, only_after: list[int] | None) -> list[list[int]]:
    if only_after is not None:
        words = [[token] for token in sampling.forbidden(plan, only_after)]
    else:
        words = [[*start, last] for after in plan.banned.values() for start, lasts in after.items() for last in lasts]
    most, most_tokens = envs.VLLM_MAX_NUM_BAD_WORDS, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if len(words) > most or sum(map(len, words)) > most_tokens:
        raise unsupported(f"more than {most // 2} bad_words, or more than {most_tokens // 2} tokens in them")
    return words
