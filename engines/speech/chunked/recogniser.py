"""Makes a recogniser of a streaming model. Of each clip, it hears only the chunks that its slot has not heard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.chunked.model import ChunkModel, Row
from parley.engines.speech.chunked.slots import Hearing, Slots
from parley.engines.speech.decoding.paths import Decoded, Emission
from parley.engines.speech.recogniser import Hints, Hypothesis, Speller, within
from parley.engines.speech.types import RATE

PASS_SECONDS = 300.0  # a step has one chunk of each clip, so it takes many clips to fill it
SILENCE = np.zeros(RATE // 4, np.float32)  # after speech that stops abruptly, since a token comes later than its sound
SHARE_OF_SLOTS = 4  # a pass takes new ones for its finals only while it holds less than one in so many
AUTO = "auto"


@dataclass(slots=True, eq=False)
class _Job:
    clip: np.ndarray
    hints: Hints
    hearing: Hearing
    samples: int  # of its segment so far
    whole: int  # how many chunks the clip completes
    bias: np.ndarray
    holds_slot: bool = False
    emissions: list[Emission] | None = None  # from when all of it has been heard
    encoded: Any = None  # its frames, if they are to be decoded again
    error: Exception | None = None

    @property
    def has_chunks(self) -> bool:
        """A clip that its segment has outrun or outlived is wanted by nobody."""
        hearing = self.hearing
        if self.emissions is not None or hearing.closed:
            return False
        return hearing.chunks < self.whole if self.hints.skipped is not None else hearing.chunks <= self.whole


class StreamingRecogniser:
    """Passes take turns by whole steps. A result depends on its segment's samples alone, never on the steps."""

    detects_language = False
    context_seconds = 0.0
    window_seconds = 0.0
    pass_seconds = PASS_SECONDS

    def __init__(self, model: ChunkModel, speller: Speller, blank: int, prompts: Mapping[str, int]) -> None:
        """`prompts` has the number of each language, and of `AUTO`. It is empty if the model takes none."""
        self.model = model
        self.path = model.path
        self.chunking = model.chunking
        self.slots = Slots(model.slots, model.wipe)
        self.languages = frozenset(prompts) - {AUTO} or speller.alphabet.languages
        self._speller = speller
        self._blank = blank
        self._prompts = prompts
        self._step: Pass[None] | None = None  # in progress

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        jobs = list(map(self._job, clips, hints, self._speller.biases(hints)))
        results: dict[_Job, Hypothesis] = {}
        try:
            while len(results) < len(jobs):
                yield from self._finish_step()
                waiting = [job for job in jobs if job not in results]
                chosen = self._choose(waiting)
                if chosen:
                    self._step = self._hear(chosen, list(map(self._row, chosen)))
                    yield from self._finish_step()
                elif all(map(self._awaits_a_step, waiting)):
                    yield self.slots.has_room_for_a_final
                for job in waiting:
                    if job.error:
                        raise job.error
                    if not self._awaits_a_step(job):
                        results[job] = yield from self._result(job)
                        self._let_go(job)
                        job.hints.deliver(results[job])
        finally:
            for job in jobs:
                self._let_go(job)
        return [results[job] for job in jobs]

    def _job(self, clip: np.ndarray, hints: Hints, bias: np.ndarray) -> _Job:
        skipped = hints.skipped or 0
        samples = skipped + len(clip)
        if hints.final and hints.cut_end:
            clip = np.concatenate([clip, SILENCE])
        return _Job(clip, hints, hints.hearing or Hearing(), samples, self.chunking.whole(skipped + len(clip)), bias)

    def _awaits_a_step(self, job: _Job) -> bool:
        """A partial does not wait for a slot, and one that has lost its slot lacks the samples to begin again."""
        skipped = job.hints.skipped
        if skipped is None or not job.has_chunks:
            return job.has_chunks
        has_samples = skipped <= max(0, self.chunking.span(job.hearing.chunks)[0])
        return has_samples and (job.hearing.slots is not None or self.slots.in_use < self.slots.count)

    def _choose(self, waiting: list[_Job]) -> list[_Job]:
        """The jobs of the next step, each with a slot. Finals go first, since they may take the slots of the rest."""
        chosen: dict[Hearing, _Job] = {}
        for job in sorted(waiting, key=lambda job: (job.hints.skipped is not None, not job.hearing.slots)):
            if len(chosen) == self.model.max_rows:
                break
            if job.hearing in chosen or not self._awaits_a_step(job):
                continue
            is_final = job.hints.skipped is None
            if is_final and not job.hearing.slots and len(chosen) * SHARE_OF_SLOTS >= self.slots.count:
                continue
            if self.slots.seat(job.hearing, is_final):
                chosen[job.hearing] = job
                if is_final and not job.holds_slot:
                    job.holds_slot = True
                    job.hearing.finals += 1
        return list(chosen.values())

    def _let_go(self, job: _Job) -> None:
        if job.holds_slot:
            job.holds_slot = False
            job.hearing.finals -= 1
        if not job.hints.hearing:
            job.hearing.close()

    def _finish_step(self) -> Pass[None]:
        """Whoever began it. No slot gets a new owner until then."""
        while self._step:
            try:
                pending = next(self._step)
            except StopIteration:
                self._step = None
            else:
                yield pending

    def _row(self, job: _Job) -> Row:
        hearing = job.hearing
        window = self.chunking.window(hearing.chunks, job.clip, job.hints.skipped or 0)
        prompt = self._prompts.get(job.hints.language or AUTO, self._prompts.get(AUTO, 0))
        start = hearing.chunks * self.chunking.frames
        return Row(hearing.slot, start, window, prompt, job.bias, is_whole=hearing.chunks < job.whole)

    def _hear(self, jobs: list[_Job], rows: list[Row]) -> Pass[None]:
        try:
            paths = yield from self.model.hear(rows)
            for job, row, path in zip(jobs, rows, paths, strict=True):
                emitted = [step._replace(frame=row.start + step.frame) for step in path if step.token != self._blank]
                self._record(job, row, emitted)
        except Exception as error:  # it is for the pass that began the step, which may not be the one that runs it
            for job in jobs:
                job.error = error
                job.hearing.forget()

    def _record(self, job: _Job, row: Row, emitted: list[Emission]) -> None:
        hearing = job.hearing
        if hearing.closed:
            return
        if row.is_whole:
            hearing.chunks += 1
            hearing.emissions += emitted
            return
        job.emissions = hearing.emissions + emitted
        if job.hints.alternatives or job.hints.hotwords or job.hints.prompt:
            job.encoded = self.model.encoded(row.slot, row.start + self.chunking.frames)

    def _result(self, job: _Job) -> Pass[Hypothesis]:
        if job.encoded is None:
            emissions = job.hearing.emissions if job.emissions is None else job.emissions
            words = self._speller.words(Decoded(emissions), job.samples, may_loop=True)
        else:
            decoded, scorer = yield from self.model.decode(job.encoded, job.bias, job.hints.alternatives)
            (hypothesis,) = yield from self._speller.finish([decoded], [job.clip], [job.hints], lambda _: scorer)
            words = hypothesis.words
        words = within(words, 0, job.samples / RATE)  # a token can come in the silence after its clip
        offset = (job.hints.skipped or 0) / RATE  # so a partial's earlier words lie before its clip
        return Hypothesis([word.timed(word.start - offset, word.end - offset) for word in words])
