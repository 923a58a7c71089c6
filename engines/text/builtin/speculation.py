"""Decides which guesses at the next tokens are worth a row of the step.

A guess only lets the model compute a later row early. Every token is still chosen from the model's own logits by the
request's own rules, and the kernels give a row the same bits in any batch. So time may decide here.
"""

import itertools
import logging
import math
from dataclasses import dataclass, field, replace

from parley.engines.runtime.compute import Pass
from parley.engines.text.builtin.draft import Draft
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.lookup import Lookup
from parley.engines.text.builtin.step_cost import StepCost

logger = logging.getLogger("parley")

MAX_GUESSES = 15  # for one reply in one step
MIN_RETURN = 1.5  # on the time that a guess takes: one that only breaks even still slows the other replies
GOOD_CHANCE = 0.75  # where not even such a guess would pay, the batch is full
MAX_SLOWDOWN = 1.1  # of a step that several keys share, since one key's guesses do nothing for another

CATCH_UP_TOKENS = 128  # of prompts, that the draft reads in one step
DRAFT_SAVING = 0.25  # the share of a reply's time that a draft is expected to save, before it has been tried
MIN_EXPECTED_TOKENS = 16  # a reply is expected to go on for this many, or for as many as it has

MIN_LEARNING_RATE = 0.1  # until it falls to this, a hit rate is the mean of all outcomes and of an even start
RECOVERY_RATE = 0.001  # in each step, so that a draft that was given up is tried again
HIT_RATE_MARGIN = 0.02  # from 0 and from 1


@dataclass(slots=True)
class Record:
    """How well one way of guessing has done on one reply lately."""

    hit_rate: float = 0.5
    outcomes: int = 2  # the even start counts as these
    unscored: dict[int, int] = field(default_factory=dict)  # its last guesses by position, computed or not

    def chance(self, confidence: float) -> float:
        """That a guess is right: its odds by its own account, times the odds so far."""
        right = confidence * self.hit_rate
        wrong = (1 - confidence) * (1 - self.hit_rate)
        return right / (right + wrong)

    def score(self, tokens: list[int]) -> None:
        """Against what the reply has become. A guess after a wrong one says nothing."""
        self.hit_rate += RECOVERY_RATE * (0.5 - self.hit_rate)
        for position, guess in self.unscored.items():
            if position >= len(tokens):
                break
            self.note(hit=tokens[position] == guess)
            if tokens[position] != guess:
                break
        self.unscored.clear()

    def note(self, hit: bool) -> None:
        outcome = 1 - HIT_RATE_MARGIN if hit else HIT_RATE_MARGIN
        self.outcomes += 1
        self.hit_rate += max(MIN_LEARNING_RATE, 1 / self.outcomes) * (outcome - self.hit_rate)


@dataclass(slots=True)
class Guesser:
    """What speculation keeps of one reply from step to step."""

    lookup: Lookup = field(default_factory=Lookup)
    lookup_record: Record = field(default_factory=Record)
    draft_record: Record = field(default_factory=Record)


@dataclass(slots=True, eq=False)
class Candidate:
    """A reply whose chunk is just its latest token, and which has room for `limit` guesses after that."""

    chunk: Chunk
    guesser: Guesser
    limit: int
    tokens_left: int  # that the reply may yet have
    guesses: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all its guesses are right

    @property
    def tokens(self) -> list[int]:
        return self.chunk.group.sequences[0].tokens

    @property
    def expected_tokens_left(self) -> int:
        """Most replies end long before their limit."""
        made = len(self.tokens) - self.chunk.group.prompt_length
        return min(self.tokens_left, max(made, MIN_EXPECTED_TOKENS))


@dataclass(slots=True)
class _Budget:
    """The step so far. More work pays if it raises the tokens that are expected for each second."""

    cost: StepCost
    max_rows: int
    max_seconds: float
    rows: int
    expected_tokens: float
    draft_seconds: float = 0.0

    def pays(self, tokens: float, rows: int = 1, draft_seconds: float = 0.0) -> bool:
        seconds = self.cost.seconds(self.rows)
        added_seconds = self.cost.seconds(self.rows + rows) - seconds + draft_seconds
        seconds += self.draft_seconds
        is_faster = tokens * seconds > MIN_RETURN * added_seconds * self.expected_tokens
        return is_faster and self.rows + rows <= self.max_rows and seconds + added_seconds <= self.max_seconds

    def offer(self, candidate: Candidate, token: int, confidence: float, record: Record) -> bool:
        """Add a guess, if it pays. Returns whether another may follow it."""
        record.unscored[len(candidate.tokens) + len(candidate.guesses)] = token
        chance = candidate.chance * record.chance(confidence)
        if not self.pays(chance):
            return False
        self.rows += 1
        self.expected_tokens += chance
        candidate.guesses.append(token)
        candidate.chance = chance
        return len(candidate.guesses) < candidate.limit


class Speculator:
    def __init__(self, cost: StepCost, lookup: bool, draft: Draft | None = None) -> None:
        self._cost = cost
        self._lookup = lookup
        self._draft = draft
        self._has_failed = False

    def has_room(self, chunks: list[Chunk], max_rows: int) -> bool:
        """Whether the step that is made of these chunks could gain by a guess."""
        return self._budget(chunks, max_rows).pays(GOOD_CHANCE)

    def guess(self, chunks: list[Chunk], candidates: list[Candidate], max_rows: int) -> Pass[None]:
        """Fill in the candidates' guesses. Call this for every step, with all its chunks."""
        if self._draft:
            for chunk in chunks:
                self._draft.forget(chunk)
        for candidate in candidates:
            candidate.guesser.lookup_record.score(candidate.tokens)
            candidate.guesser.draft_record.score(candidate.tokens)
        budget = self._budget(chunks, max_rows)
        try:
            if self._lookup:
                self._look_up(candidates, budget)
            if self._draft:
                yield from _ask_draft(self._draft, [each for each in candidates if not each.guesses], budget)
        except Exception as error:  # no request needs guesses, so none fails with them
            if not self._has_failed:
                logger.warning("Speculation failed, and such steps go without it", exc_info=error)
            self._has_failed = True
            for candidate in candidates:
                candidate.guesser.draft_record.note(hit=False)

    def _budget(self, chunks: list[Chunk], max_rows: int) -> _Budget:
        rows = sum(len(chunk.tokens) for chunk in chunks)
        is_shared = len({chunk.group.tenant for chunk in chunks}) > 1
        max_seconds = MAX_SLOWDOWN * self._cost.seconds(rows) if is_shared else math.inf
        return _Budget(self._cost, max_rows, max_seconds, rows, expected_tokens=rows)

    def _look_up(self, candidates: list[Candidate], budget: _Budget) -> None:
        """Each reply gets its first guess before any gets its second."""
        sources = {}
        for candidate in candidates:
            guesser = candidate.guesser
            guesses = guesser.lookup.guesses(candidate.tokens)
            first = next(guesses, None)
            if not first:
                continue
            token, confidence = first
            guesser.lookup_record.unscored[len(candidate.tokens)] = token  # so that it can win its place back
            if not self._draft or guesser.lookup_record.chance(confidence) > guesser.draft_record.hit_rate:
                sources[candidate] = itertools.chain([first], guesses)
        while sources:
            for candidate, source in list(sources.items()):
                if not budget.offer(candidate, *next(source), candidate.guesser.lookup_record):
                    del sources[candidate]


def _ask_draft(draft: Draft, candidates: list[Candidate], budget: _Budget) -> Pass[None]:
    """One step of the draft for each token, for as long as the next is expected to pay."""
    for candidate in candidates:
        candidate.limit = min(candidate.limit, draft.context_length - len(candidate.tokens))
    hopeful = [each for each in candidates if each.limit > 0 and budget.pays(_hope(each))]
    chunks = _unread(draft, hopeful, budget.cost)
    while chunks and budget.pays(sum(map(_hope, chunks)), len(chunks), draft.cost.seconds(len(chunks))):
        budget.draft_seconds += draft.cost.seconds(len(chunks))
        answers = yield from draft.read(list(chunks.values()))
        yield None
        answered = {candidate: chunk for candidate, chunk in chunks.items() if chunk.logits}
        chunks = {}
        for (candidate, chunk), (token, probability) in zip(answered.items(), answers, strict=True):
            if budget.offer(candidate, token, probability, candidate.guesser.draft_record):
                chunks[candidate] = replace(chunk, tokens=[token], start=chunk.end)


def _hope(candidate: Candidate) -> float:
    """The tokens that one more guess by the draft is expected to add."""
    return candidate.chance * candidate.guesser.draft_record.hit_rate


def _unread(draft: Draft, candidates: list[Candidate], cost: StepCost) -> dict[Candidate, Chunk]:
    """What the draft has yet to read of each reply. Only a chunk that reaches the reply's end asks for logits."""
    chunks = {}
    allowance = CATCH_UP_TOKENS
    for candidate in candidates:
        start = draft.tokens_read(candidate.chunk.blocks)
        behind = len(candidate.tokens) - 1 - start
        if behind * draft.cost.row_seconds > DRAFT_SAVING * candidate.expected_tokens_left * cost.reading_seconds:
            continue  # the reply is not yet long enough to repay reading its prompt
        catches_up = behind <= allowance
        tokens = candidate.tokens[start : start + allowance + catches_up]
        allowance -= min(behind, allowance)
        if tokens:
            chunks[candidate] = replace(candidate.chunk, tokens=tokens, start=start, logits=int(catches_up), copy=None)
    return chunks
