"""The loop of the built-in engine: schedule, guess, compute, choose tokens. A failure ends only its own request."""

import bisect
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from parley.engines.interface import Emit, Event
from parley.engines.runtime.compute import Pass, Urgency, isolating
from parley.engines.text import sampling
from parley.engines.text.base import OutputBuilder
from parley.engines.text.beams import BeamSearch
from parley.engines.text.blocks import BLOCK_TOKENS
from parley.engines.text.builtin.groups import Chunk, Group, Sequence
from parley.engines.text.builtin.model import Model
from parley.engines.text.builtin.scheduler import Scheduler
from parley.engines.text.builtin.speculation import MAX_GUESSES, Candidate, Guesser, Speculator
from parley.engines.text.builtin.step_size import StepSizer
from parley.engines.text.choice import Choice
from parley.engines.text.plan import Plan
from parley.engines.text.types import Logprob
from parley.engines.types import report


@dataclass(slots=True, eq=False)
class TextJob:
    """One request. It has a search for each unfinished choice, or one for all its beams."""

    name: str
    plan: Plan
    output: OutputBuilder
    searches: dict[Group["TextJob"], Choice | BeamSearch] = field(default_factory=dict)
    guessers: dict[Group["TextJob"], Guesser] = field(default_factory=lambda: defaultdict(Guesser))


class Batcher:
    """A `Stepper` of the compute thread. Other threads only append to its `inbox`."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler[TextJob],
        emit: Emit,
        picker: sampling.Picker,
        speculator: Speculator | None = None,
        step_sizer: StepSizer | None = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.inbox: deque[tuple[str, Plan | None]] = deque()  # None cancels
        self._emit = emit
        self._picker = picker
        self._speculator = speculator
        self._jobs: dict[str, TextJob] = {}
        self._events: list[tuple[str, Event]] = []
        self._step: Pass[None] | None = None
        self._step_sizer = step_sizer or StepSizer()
        self._slice_rows = 0

    def poll(self) -> Urgency:
        has_new_turn = any(plan and plan.request.conversation for _, plan in tuple(self.inbox))
        if has_new_turn or self.scheduler.is_awaited:
            return Urgency.DEADLINE
        return Urgency.PATIENT if self._step or self.inbox or not self.scheduler.idle else Urgency.IDLE

    def advance(self) -> None:
        self._step = self._step or self._run_step()
        self._slice_rows = 0
        try:
            with self._step_sizer.timing():
                next(self._step)
        except StopIteration:
            self._step = None
            if self._events:
                events = self._events
                self._events = []
                self._emit(events)

    def _run_step(self) -> Pass[None]:
        self._read_inbox()
        max_tokens = min(self._step_sizer.next_step(self.scheduler.batch), self.scheduler.step_tokens)
        chunks = self.scheduler.schedule(max_tokens)
        for chunk in chunks:
            chunk.group.owner.output.scheduled()
        candidates = []
        if self._speculator:
            candidates = self._candidates(chunks) if self._speculator.has_room(chunks, max_tokens) else []
            yield from self._speculator.guess(chunks, candidates, max_tokens)
            guesses = {each.chunk.group: each.guesses for each in candidates if each.guesses}
            chunks = [chunk.with_guesses(guesses[chunk.group]) if chunk.group in guesses else chunk for chunk in chunks]
        self._step_sizer.scheduled(sum(len(chunk.tokens) for chunk in chunks))
        yield from self._compute(chunks)
        for candidate in candidates:
            self.scheduler.take_back(candidate.chunk.group)

    def _candidates(self, chunks: list[Chunk[TextJob]]) -> list[Candidate]:
        """The replies that are past their first token, which must not wait for guesses, and not at their last."""
        candidates = []
        for chunk in chunks:
            job = chunk.group.owner
            search = job.searches[chunk.group]
            is_latest_token = chunk.start == len(chunk.group.sequences[chunk.index].tokens) - 1
            if isinstance(search, Choice) and search.reply.tokens and is_latest_token:
                tokens_left = job.plan.max_tokens - len(search.reply.tokens)
                if limit := self.scheduler.lend(chunk, min(MAX_GUESSES, tokens_left - 1)):
                    candidates.append(Candidate(chunk, job.guessers[chunk.group], limit, tokens_left))
        return candidates

    def _compute(self, chunks: list[Chunk[TextJob]]) -> Pass[None]:
        work = _by_job(chunks)

        def forward(jobs: list[TextJob]) -> Pass[np.ndarray]:
            batch = [chunk for job in jobs for chunk in work[job]]
            if copies := [chunk.copy for chunk in batch if chunk.copy]:
                self.model.copy_blocks([source for source, _ in copies], [target for _, target in copies])
            return self.model.forward(batch)

        computed: list[tuple[list[TextJob], np.ndarray]] = []
        if work:
            yield from isolating(list(work), forward, lambda *result: computed.append(result), self._fail)
        for jobs, logits in computed:  # just once, unless the batch failed and was halved
            try:
                yield from self._use_logits([chunk for job in jobs for chunk in work[job]], logits)
            except Exception as error:  # no one request's fault, such as a lack of memory
                for job in jobs:
                    if job.searches:
                        self._fail(job, error)

    def _use_logits(self, chunks: list[Chunk[TextJob]], logits: np.ndarray) -> Pass[None]:
        """Choose each sequence's next token. Where that is the guessed one, the next row is a step already taken."""
        first_rows = itertools.accumulate((chunk.logits for chunk in chunks), initial=0)
        due = list(zip(chunks, first_rows, strict=False))
        for chunk in chunks:
            chunk.group.owner.output.usage.guessed_tokens += chunk.guesses
        while due:
            certain = [(chunk.without_guesses(), first) for chunk, first in due]
            rows = [first + row for chunk, first in certain for row in range(chunk.logits)]
            work = _by_job([chunk for chunk, _ in certain])
            yield from self._choose_tokens(work, logits if len(rows) == len(logits) else logits[rows])
            due = [(chunk.from_first_guess(), first + 1) for chunk, first in due if self._guess_holds(chunk)]

    def _guess_holds(self, chunk: Chunk[TextJob]) -> bool:
        group = chunk.group
        job = group.owner
        if not chunk.guesses or group not in job.searches:
            return False
        hit = group.sequences[0].tokens[-1] == chunk.tokens[1]
        job.output.usage.accepted_guesses += hit
        return hit

    def _choose_tokens(self, work: dict[TextJob, list[Chunk[TextJob]]], logits: np.ndarray) -> Pass[None]:
        """Sample all the rows in one call, and give each job the answers for its own."""
        jobs = list(work)
        queries: list[sampling.Query] = []
        first_rows = []
        for job in jobs:
            first_rows.append(len(queries))
            for chunk in work[job]:
                queries += _queries(job, chunk)
        failed_jobs = set()

        def row_failed(row: int, error: Exception) -> None:
            job = jobs[bisect.bisect_right(first_rows, row) - 1]
            if job not in failed_jobs:
                failed_jobs.add(job)
                self._fail(job, error)

        answers = yield from sampling.sample(logits, queries, row_failed, self._picker)
        for job, (first, end) in zip(jobs, itertools.pairwise([*first_rows, len(queries)]), strict=True):
            if job in failed_jobs:  # its chunks may hold NaN, so they must not reach the prefix cache
                continue
            try:
                yield from self._apply_answers(job, work[job], answers[first:end])
            except Exception as error:
                self._fail(job, error)

    def _apply_answers(self, job: TextJob, chunks: list[Chunk[TextJob]], answers: list[sampling.Answer]) -> Pass[None]:
        remaining = iter(answers)
        for chunk in chunks:
            self.scheduler.commit(chunk)
            job.output.read_prompt(chunk.end, chunk.group.reused_blocks * BLOCK_TOKENS)
            for answer in itertools.islice(remaining, chunk.logits):
                if self._slice_rows == sampling.SLICE_ROWS:  # decoding and guides take time too
                    yield None
                self._slice_rows += 1
                _apply(answer, job.searches[chunk.group], chunk.index)
        for group in dict.fromkeys(chunk.group for chunk in chunks):
            if not any(sequence.pending for sequence in group.sequences):
                self._advance_search(job, group)
        self._report(job)

    def _advance_search(self, job: TextJob, group: Group[TextJob]) -> None:
        search = job.searches[group]
        steps = search.advance()
        job.output.produced(search.deltas())
        group.needs_all_logits = False
        if steps:
            self.scheduler.extend(group, steps)
            return
        self.scheduler.take_back(group)
        usage = job.output.usage
        # The least, because a later choice also finds what an earlier one has just computed.
        usage.reused_blocks = min(usage.reused_blocks, group.reused_blocks) if usage.new_blocks else group.reused_blocks
        usage.cached_tokens = usage.reused_blocks * BLOCK_TOKENS
        usage.new_blocks += group.new_blocks
        self.scheduler.remove(group)
        del job.searches[group]

    def _report(self, job: TextJob) -> None:
        if not job.searches:
            self._events.append((job.name, job.output.ending()))
            del self._jobs[job.name]
        else:
            self._events += [(job.name, event) for event in job.output.events()]

    def _read_inbox(self) -> None:
        while self.inbox:
            name, plan = self.inbox.popleft()
            if plan is None:
                if name in self._jobs:
                    self._drop(self._jobs[name])
                continue
            job = TextJob(name, plan, OutputBuilder(plan))
            self._jobs[name] = job
            try:
                self._enqueue(job)
            except Exception as error:
                self._fail(job, error)

    def _enqueue(self, job: TextJob) -> None:
        plan = job.plan
        options = plan.options

        def new_group(generated: list[int]) -> Group[TextJob]:
            sequence = Sequence(plan.prompt + generated, scope=plan.cache_scope)
            return Group(
                job,
                [sequence],
                len(plan.prompt),
                width=options.beam_width,
                needs_all_logits=options.score_prompt,
                priority=options.priority,
                live=bool(job.plan.request.conversation),
                tenant=plan.request.tenant,
            )

        if options.beam_width > 1:
            job.searches[new_group([])] = BeamSearch(plan)
        else:
            for index in range(options.n or 1):
                choice = Choice(plan, index)
                if options.score_prompt:
                    choice.start_scoring_prompt()
                if not choice.finished:  # it may have ended on another worker
                    job.searches[new_group(choice.reply.tokens)] = choice
        for group in job.searches:
            self.scheduler.add(group)
        self._report(job)

    def _fail(self, job: TextJob, error: Exception) -> None:
        self._drop(job)
        self._events.append((job.name, report(job.name, error)))

    def _drop(self, job: TextJob) -> None:
        for group in job.searches:
            self.scheduler.remove(group)
        job.searches.clear()
        del self._jobs[job.name]


def _by_job(chunks: list[Chunk[TextJob]]) -> dict[TextJob, list[Chunk[TextJob]]]:
    work = defaultdict(list)
    for chunk in chunks:
        work[chunk.group.owner].append(chunk)
    return work


def _queries(job: TextJob, chunk: Chunk[TextJob]) -> list[sampling.Query]:
    """One for each of a chunk's rows of logits."""
    plan = job.plan
    search = job.searches[chunk.group]
    sequence = chunk.group.sequences[chunk.index]
    queries: list[sampling.Query] = []
    for row in range(chunk.end - chunk.logits, chunk.end):
        predicted = row + 1  # the position of the token that this row scores
        is_next_token = predicted == len(sequence.tokens)
        query: sampling.Query = None
        if isinstance(search, BeamSearch):
            if is_next_token:
                query = sampling.BeamQuery(plan, search.beams[chunk.index], search.candidate_count)
        elif is_next_token:
            if plan.max_tokens:
                query = sampling.TokenQuery(plan, search.reply, search.index)
        elif search.lacks_score(predicted):
            query = sampling.PromptQuery(plan, plan.prompt[predicted])
        queries.append(query)
    return queries


def _apply(answer: sampling.Answer, search: Choice | BeamSearch, beam: int) -> None:
    if isinstance(search, BeamSearch):
        if isinstance(answer, list):
            search.offer(beam, answer)
    elif isinstance(answer, sampling.Sampled):
        search.reply.push(answer.token, answer.logprob)
    elif isinstance(answer, Logprob):
        search.reply.prompt_logprobs.append(answer)
