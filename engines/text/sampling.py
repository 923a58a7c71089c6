"""From a step's logits to tokens and log-probabilities.

`sample` takes all the rows of a step in one call, with a query for each. A row's answer depends on that row and its
query alone, so the options of different requests cannot clash in a batch.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.text.plan import Plan
from parley.engines.text.reply import Reply
from parley.engines.text.types import Logprob, Options
from parley.engines.types import Code, ParleyError

COLDEST = 1e-5  # a lower temperature is greedy
# Rows between pauses for more urgent work. Under a hard guide, one row takes over 10 ms.
SLICE_ROWS = 8

Candidates = list[tuple[int, float]]  # tokens and their log-probabilities, best first


@dataclass(slots=True)
class TokenQuery:
    """Asks for the next token of a greedy or sampled reply. Its answer is a `Sampled`."""

    plan: Plan
    reply: Reply
    choice: int  # its index in the request, which seeds its draws

    @property
    def draw(self) -> float:
        return uniform(self.plan.options.seed, self.choice, len(self.reply.tokens))


@dataclass(slots=True)
class BeamQuery:
    """Asks for the `count` likeliest next tokens of a beam. Its answer is `Candidates`."""

    plan: Plan
    reply: Reply
    count: int


@dataclass(slots=True)
class PromptQuery:
    """Asks how likely a token of the prompt was. Its answer is a `Logprob`."""

    plan: Plan
    token: int


@dataclass(slots=True)
class Sampled:
    token: int
    logprob: Logprob | None  # if the request asks for them


Query = TokenQuery | BeamQuery | PromptQuery | None  # None: the row is only checked
Answer = Sampled | Candidates | Logprob | None


class Picker:
    """The part of sampling that goes through every logit of every row. This is the plain way, one row at a time."""

    def finite_rows(self, logits: np.ndarray) -> list[bool]:
        return [bool(np.isfinite(row).all()) for row in logits]

    def pick(self, logits: np.ndarray, queries: dict[int, TokenQuery]) -> Pass[list[int | None]]:
        """A token for each of these rows, or None where all are masked."""
        tokens = []
        for count, (row, query) in enumerate(queries.items()):
            yield from _pause_after(count)
            tokens.append(pick(logits[row], query.plan.options, query.draw))
        return tokens


def sample(
    logits: np.ndarray, queries: Sequence[Query], failed: Callable[[int, Exception], None], picker: Picker
) -> Pass[list[Answer]]:
    """Answer one query for each row of `logits`, which are overwritten. No reply is changed.

    If a row fails, `failed` gets its index and the error, its answer is None, and the other rows go on.
    """
    answers: list[Answer] = [None] * len(queries)
    to_pick: dict[int, TokenQuery] = {}
    logprobs: dict[int, np.ndarray] = {}  # the model's own, from before the bias, the penalties and the temperature
    for row, (query, is_finite) in enumerate(zip(queries, picker.finite_rows(logits), strict=True)):
        yield from _pause_after(row)
        try:
            if not is_finite:
                raise ParleyError(Code.INTERNAL, "The model produced logits that are not finite numbers.")
            if isinstance(query, TokenQuery):
                if query.plan.options.logprobs is not None:
                    logprobs[row] = log_softmax(logits[row])
                adjust(logits[row], query.plan, query.reply.tokens)
                mask(logits[row], query.plan, query.reply)
                to_pick[row] = query
            elif isinstance(query, BeamQuery):
                answers[row] = _candidates(logits[row], query)
            elif isinstance(query, PromptQuery):
                answers[row] = describe(query.plan, log_softmax(logits[row]), query.token)
        except Exception as error:
            failed(row, error)

    tokens = yield from picker.pick(logits, to_pick)
    for count, ((row, query), token) in enumerate(zip(to_pick.items(), tokens, strict=True)):
        yield from _pause_after(count)
        try:
            if token is None:
                raise dead_end()
            answers[row] = Sampled(token, describe(query.plan, logprobs[row], token) if row in logprobs else None)
        except Exception as error:
            failed(row, error)
    return answers


def _pause_after(rows: int) -> Pass[None]:
    if rows and rows % SLICE_ROWS == 0:
        yield None


def _candidates(logits: np.ndarray, query: BeamQuery) -> Candidates:
    """Beams are ranked after the bias, the penalties and the temperature."""
    plan = query.plan
    adjust(logits, plan, query.reply.tokens)
    if plan.options.temperature >= COLDEST:
        logits /= np.float32(plan.options.temperature)
    logprobs = log_softmax(logits)
    mask(logprobs, plan, query.reply)
    return [(token, float(logprobs[token])) for token in best(logprobs, query.count)]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def best(scores: np.ndarray, count: int) -> list[int]:
    """The tokens with the highest finite scores, in order; the lower token wins a tie."""
    count = min(count, len(scores))
    if not count:
        return []
    threshold = max(np.partition(scores, -count)[-count], np.finfo(np.float32).min)
    tokens = np.flatnonzero(scores >= threshold)
    order = np.argsort(-scores[tokens], kind="stable")
    return tokens[order[:count]].tolist()


def describe(plan: Plan, logprobs: np.ndarray, token: int) -> Logprob:
    """A token's log-probability, with as many alternatives as the request asks for."""
    piece = plan.vocabulary.piece
    likeliest = best(logprobs, plan.options.logprobs or 0)
    alternatives = tuple(Logprob(other, piece(other), float(logprobs[other])) for other in likeliest)
    return Logprob(token, piece(token), float(logprobs[token]), alternatives)


def penalty_scale(options: Options) -> float:
    """A penalty subtracted after dividing by the temperature is this many times one subtracted before."""
    return options.temperature if options.penalty_rule == "tensorrt" and options.temperature >= COLDEST else 1.0


def adjust(logits: np.ndarray, plan: Plan, generated: list[int]) -> None:
    """Apply the bias and the penalties, in place."""
    options = plan.options
    if plan.bias:
        logits[list(plan.bias)] += np.fromiter(plan.bias.values(), np.float32)
    if options.repetition_penalty != 1:
        seen = np.unique(plan.prompt + generated)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / options.repetition_penalty, values * options.repetition_penalty)
    if options.presence_penalty or options.frequency_penalty:
        counted = plan.prompt + generated if options.penalty_rule == "tensorrt" else generated
        seen, counts = np.unique(np.array(counted, np.int64), return_counts=True)
        logits[seen] -= (options.presence_penalty + options.frequency_penalty * counts) * penalty_scale(options)


def forbidden(plan: Plan, generated: list[int]) -> list[int]:
    """The tokens that `min_tokens` and the bad words rule out next."""
    tokens = list(plan.end_tokens) if len(generated) < plan.options.min_tokens else []
    for length, after in plan.banned.items():
        tail = (plan.prompt[-length:] + generated[-length:])[-length:] if length else []
        tokens += after.get(tuple(tail), ())
    if plan.bad_words:
        tokens += plan.bad_words.forbidden(generated)
    return tokens


def mask(scores: np.ndarray, plan: Plan, reply: Reply) -> None:
    """Give what may not come next a score of minus infinity, in place."""
    if reply.grammar:
        scores[~reply.grammar.allowed(plan.end_tokens)] = -np.inf
    if tokens := forbidden(plan, reply.tokens):
        scores[tokens] = -np.inf


def dead_end() -> ParleyError:
    return ParleyError(Code.INVALID_REQUEST, "The guide, bad words and min_tokens together allow no next token.")


def uniform(seed: int, choice: int, position: int) -> float:
    """A draw from [0, 1) that depends on nothing else: not on the batch, nor on earlier draws."""
    digest = hashlib.blake2b(f"{seed}/{choice}/{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def is_greedy(options: Options) -> bool:
    return options.temperature < COLDEST or options.top_k == 1


def pick(logits: np.ndarray, options: Options, draw: float) -> int | None:
    """The greedy token, or the one that `draw` hits of those that `min_p`, `top_k` and `top_p` leave."""
    top = int(logits.argmax())
    if logits[top] == -np.inf:
        return None
    if is_greedy(options):
        return top
    weights = np.exp((logits - logits[top]) / np.float32(options.temperature))
    floor = options.min_p  # the weight of the top token is 1
    if 0 < options.top_k < len(weights):
        floor = max(floor, np.partition(weights, -options.top_k)[-options.top_k])
    tokens = np.flatnonzero((weights >= floor) & (weights > 0))
    if options.top_p < 1:
        ranked = np.sort(weights[tokens])[::-1]
        mass = ranked.cumsum(dtype=np.float64)
        lightest_kept = ranked[np.searchsorted(mass, options.top_p * mass[-1])]
        tokens = tokens[weights[tokens] >= lightest_kept]
    mass = weights[tokens].cumsum(dtype=np.float64)
    return int(tokens[np.searchsorted(mass, draw * mass[-1])])
