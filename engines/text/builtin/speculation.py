"""Decides which guesses at the next tokens are worth a row of the step.

A guess only lets the model compute a later row early. Every token is still chosen from the model's own logits by the
request's own rules, so guesses change how soon a reply comes and never what it is. That is why time may decide here.
"""

import itertools
import logging
from dataclasses import dataclass, field, replace

from parley.engines.runtime.compute import Pass
from parley.engines.text.builtin.draft import Draft
from parley.engines.text.builtin.groups import Chunk
from parley.engines.text.builtin.lookup import Lookup
from parley.engines.text.builtin.step_cost import StepCost

logger = logging.getLogger("parley")

MAX_GUESSES = 15  # for one reply in one step
CATCH_UP_TOKENS = 128  # of prompts, that the draft reads in one step
DRAFT_SAVING = 0.25  # the share of a reply's time that a draft is expected to save, before it has been tried

LEARNING_RATE = 0.1
RECOVERY_RATE = 0.001  # for each step without a guess, so that guessing is tried again
HIT_RATE_MARGIN = 0.02  # from 0 and from 1


@dataclass(slots=True)
class Record:
    """How well one way of guessing has done on one reply lately."""

    hit_rate: float = 0.5

    def chance(self, confidence: float) -> float:
        """That a guess is right: its odds by its own account, times the odds so far."""
        right = confidence * self.hit_rate
        wrong = (1 - confidence) * (1 - self.hit_rate)
        return right / (right + wrong)

    def note(self, hit: bool) -> None:
        outcome = 1 - HIT_RATE_MARGIN if hit else HIT_RATE_MARGIN
        self.hit_rate += LEARNING_RATE * (outcome - self.hit_rate)

    def rest(self) -> None:
        self.hit_rate += RECOVERY_RATE * (0.5 - self.hit_rate)


@dataclass(slots=True)
class Guesser:
    """What speculation keeps of one reply from step to step."""

    lookup: Lookup = field(default_factory=Lookup)
    lookup_record: Record = field(default_factory=Record)
    draft_record: Record = field(default_factory=Record)
    last_used: Record | None = None

    def note(self, hit: bool) -> None:
        """Whether the next of this step's guesses was right."""
        assert self.last_used
        self.last_used.note(hit)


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


@dataclass(slots=True)
class _Budget:
    """The step so far. More work pays if it raises the tokens that are expected for each second."""

    cost: StepCost
    max_rows: int
    rows: int
    expected_tokens: float
    draft_seconds: float = 0.0

    def pays(self, tokens: float, rows: int = 1, draft_seconds: float = 0.0) -> bool:
        seconds = self.cost.seconds(self.rows)
        added_seconds = self.cost.seconds(self.rows + rows) - seconds + draft_seconds
        is_faster = tokens * (seconds + self.draft_seconds) > added_seconds * self.expected_tokens
        return is_faster and self.rows + rows <= self.max_rows

    def offer(self, candidate: Candidate, token: int, confidence: float, record: Record) -> bool:
        """Add a guess, if it pays. Returns whether another may follow it."""
        chance = candidate.chance * record.chance(confidence)
        if not self.pays(chance):
            return False
        self.rows += 1
        self.expected_tokens += chance
        candidate.guesses.append(token)
        candidate.chance = chance
        candidate.guesser.last_used = record
        return len(candidate.guesses) < candidate.limit


class Speculator:
    def __init__(self, cost: StepCost, lookup: bool, draft: Draft | None = None) -> None:
        self._cost = cost
        self._lookup = lookup
        self._draft = draft
        self._draft_has_failed = False

    def guess(self, chunks: list[Chunk], candidates: list[Candidate], max_rows: int) -> Pass[None]:
        """Fill in the candidates' guesses. `chunks` are all those of the step."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        budget = _Budget(self._cost, max_rows, rows, expected_tokens=rows)
        if self._draft:
            for chunk in chunks:
                self._draft.forget(chunk)
        if not budget.pays(1.0):
            return
        if self._lookup:
            self._look_up(candidates, budget)
        if self._draft:
            try:
                yield from _ask_draft(self._draft, [each for each in candidates if not each.guesses], budget)
            except Exception as error:  # no request needs the draft, so none fails with it
                if not self._draft_has_failed:
                    logger.warning("The draft model failed, and such steps go without it", exc_info=error)
                self._draft_has_failed = True

    def _look_up(self, candidates: list[Candidate], budget: _Budget) -> None:
        """Each reply gets its first guess before any gets its second."""
        sources = {}
        for candidate in candidates:
            guesser = candidate.guesser
            guesses = guesser.lookup.guesses(candidate.tokens)
            first = next(guesses, None)
            to_beat = guesser.draft_record.hit_rate if self._draft else 0
            if first and guesser.lookup_record.chance(first[1]) > to_beat:
                sources[candidate] = itertools.chain([first], guesses)
        while sources:
            for candidate, source in list(sources.items()):
                if not budget.offer(candidate, *next(source), candidate.guesser.lookup_record):
                    del sources[candidate]


def _ask_draft(draft: Draft, candidates: list[Candidate], budget: _Budget) -> Pass[None]:
    """One step of the draft for each token, for as long as the next is expected to pay."""
    for candidate in candidates:
        candidate.guesser.draft_record.rest()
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
        if behind * draft.cost.row_seconds > DRAFT_SAVING * candidate.tokens_left * cost.reading_seconds:
            continue  # the reply is too short to repay reading its prompt
        catches_up = behind <= allowance
        tokens = candidate.tokens[start : start + allowance + catches_up]
        allowance -= min(behind, allowance)
        if tokens:
            chunks[candidate] = replace(candidate.chunk, tokens=tokens, start=start, logits=int(catches_up), copy=None)
    return chunks
