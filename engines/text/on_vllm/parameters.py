"""Parley's options as vLLM's sampling parameters, or a refusal that names the one that vLLM cannot honour."""

import json
from collections import Counter, defaultdict
from typing import Any

from vllm import SamplingParams, envs
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from parley.engines.text import sampling
from parley.engines.text.grammar import JSON_STYLE
from parley.engines.text.on_vllm import scheduler
from parley.engines.text.on_vllm.course import Course, counts_prompt
from parley.engines.text.plan import Plan
from parley.engines.text.types import Guide
from parley.engines.types import Code, ParleyError

MAX_BIASED_TOKENS = 1024  # past this and the limits on bad words, vLLM's GPU runner raises inside the engine core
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
        given = [name for name, used in reshaping.items() if used]
        if given:
            raise unsupported(f"{' or '.join(given)} together with beam_width")
    elif counts_prompt(plan) and (options.guide or options.repetition_penalty != 1):
        raise unsupported("Triton's presence_penalty or frequency_penalty together with repetition_penalty or a guide")
    elif options.guide and plan.end_tokens != plan.vocabulary.end_tokens:
        raise unsupported("end_id together with a guide")


def for_choice(course: Course, given: list[int]) -> SamplingParams:
    """For a request whose prompt has the reply's first tokens, `given`, added to it."""
    plan = course.plan
    options = plan.options
    as_bias = course.penalties_as_bias
    one_token = as_bias or bool(course.refused)
    max_tokens = 1 if one_token else max(1, plan.max_tokens - len(given))
    bad_words = _not_next(course, given) if one_token else _usual_spellings(plan) + course.spellings
    parameters = SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(max_tokens, max(0, options.min_tokens - len(given))) if plan.end_tokens else 0,
        temperature=options.temperature if options.temperature >= sampling.COLDEST else 0,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        seed=course.seed,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=0 if as_bias else options.presence_penalty,
        frequency_penalty=0 if as_bias else options.frequency_penalty,
        logit_bias=_bias(course, given) or None,
        stop_token_ids=list(plan.end_tokens),
        logprobs=options.logprobs,
        prompt_logprobs=options.logprobs if options.score_prompt and not given else None,
        structured_outputs=options.guide and _structured(options.guide),
        extra_args=scheduler.label(plan.request.tenant, options.priority),
        **_TOKENS_ONLY,
    )
    # A first guess, which spares most second draws: `Course` checks every token.
    parameters._bad_words_token_ids = _within_limits(bad_words) or None
    return parameters


def for_beam(plan: Plan, tokens: int, logprobs: int) -> SamplingParams:
    """A greedy run, which gives the candidates after each of its tokens."""
    return SamplingParams(
        max_tokens=tokens,
        temperature=0,
        logprobs=logprobs,
        stop_token_ids=list(plan.end_tokens),
        extra_args=scheduler.label(plan.request.tenant, plan.options.priority),
        **_TOKENS_ONLY,
    )


def _bias(course: Course, given: list[int]) -> dict[int, float]:
    plan = course.plan
    options = plan.options
    if len(plan.bias) > MAX_BIASED_TOKENS:
        raise unsupported(f"logit_bias on more than {MAX_BIASED_TOKENS} different tokens")
    if not course.penalties_as_bias:
        return dict(plan.bias)
    bias = defaultdict(float, plan.bias)
    scale = sampling.penalty_scale(options)
    counts = Counter(plan.prompt + given if counts_prompt(plan) else given)
    for token, count in counts.most_common():
        if token in bias or len(bias) < MAX_BIASED_TOKENS:
            bias[token] -= (options.presence_penalty + options.frequency_penalty * count) * scale
        elif counts_prompt(plan):  # a reply that was only taken up again spares its rarest tokens instead of failing
            raise unsupported(
                f"Triton's presence_penalty or frequency_penalty on more than {MAX_BIASED_TOKENS} different tokens"
            )
    return dict(bias)


def _structured(guide: Guide) -> StructuredOutputsParams:
    if guide.kind == "regex":
        return StructuredOutputsParams(regex=guide.source)
    if guide.kind == "grammar":
        return StructuredOutputsParams(grammar=guide.source)
    schema = json.loads(guide.source)
    schema = schema if isinstance(schema, dict) else {}
    return StructuredOutputsParams(json=schema | {"x-guidance": JSON_STYLE | schema.get("x-guidance", {})})


def _not_next(course: Course, given: list[int]) -> list[list[int]]:
    """Those that the model has tried, and as many of the others as vLLM takes."""
    tokens = list(dict.fromkeys(course.refused + sampling.forbidden(course.plan, given)))
    return [[token] for token in tokens[: max(len(course.refused), envs.VLLM_MAX_NUM_BAD_WORDS)]]


def _usual_spellings(plan: Plan) -> list[list[int]]:
    return [[*start, last] for after in plan.banned.values() for start, lasts in after.items() for last in lasts]


def _within_limits(words: list[list[int]]) -> list[list[int]]:
    max_words = envs.VLLM_MAX_NUM_BAD_WORDS
    max_tokens = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if len(words) > max_words or sum(map(len, words)) > max_tokens:
        raise unsupported(f"more than {max_words // 2} bad_words, or more than {max_tokens // 2} tokens in them")
    return words
