"""Continuous batching of chunks. A step takes the next chunk of each job, whichever pass the job is of."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parley.engines.runtime.compute import Pass, isolating
from parley.engines.speech.chunked.model import ChunkModel, Row
from parley.engines.speech.chunked.slots import Hearing, Slots
from parley.engines.speech.decoding.paths import Emission, Path
from parley.engines.speech.recogniser import Hints

UPLOADS_SHARE = 0.25  # of the slots at most. They leave as many free, but may always have one


@dataclass(slots=True, eq=False)
class Job:
    """A clip to hear. All but a partial end with a chunk that is not whole."""

    clip: np.ndarray
    hints: Hints
    hearing: Hearing
    samples: int  # of its segment so far
    whole: int  # how many chunks the clip completes
    prompt: int
    bias: np.ndarray
    holds_slot: bool = False
    emissions: list[Emission] | None = None  # from when its last chunk has been heard
    encoded: Any = None  # its frames, if they are to be decoded again
    error: Exception | None = None

    @property
    def is_partial(self) -> bool:
        return self.hints.skipped is not None


class Steps:
    """One runs at a time, and only between two does a slot get a new owner. Uploads have steps of their own."""

    def __init__(self, model: ChunkModel, blank: int) -> None:
        self.slots = Slots(model.slots, model.wipe)
        self._model = model
        self._blank = blank
        self._live: dict[Job, None] = {}
        self._held_by_uploads = 0
        self._step: Pass[None] | None = None  # in progress

    @property
    def is_full(self) -> bool:
        return self.slots.in_use == self.slots.count and self._held_by_uploads <= 1

    def add(self, job: Job) -> None:
        if job.hints.live:
            self._live[job] = None

    def remove(self, job: Job) -> None:
        self._live.pop(job, None)
        if job.holds_slot:
            job.holds_slot = False
            job.hearing.finals -= 1
            self._held_by_uploads -= not job.hints.live

    def is_done(self, job: Job) -> bool:
        """A clip that its segment has outrun or outlived is wanted by nobody."""
        hearing = job.hearing
        if job.error or job.emissions is not None or hearing.closed:
            return True
        if job.hints.skipped is None:
            return hearing.chunks > job.whole
        # A partial does not wait for a slot, and one that has lost its slot lacks the samples to begin again.
        has_samples = job.hints.skipped <= max(0, self._model.chunking.span(hearing.chunks)[0])
        has_room = hearing.slots is not None or self.slots.in_use < self.slots.count
        return hearing.chunks >= job.whole or not (has_samples and has_room)

    def can_step(self, jobs: Iterable[Job]) -> bool:
        return any(not self.is_done(job) and self._can_seat(job) for job in jobs)

    def has_live_work(self) -> bool:
        return self.can_step(self._live)

    def step_live(self) -> Pass[None]:
        return self.step(self._live)

    def step(self, jobs: Iterable[Job]) -> Pass[None]:
        yield from self._finish_step()
        chosen = self._choose(jobs)
        if chosen:
            self._step = self._hear(chosen)
            yield from self._finish_step()

    def _finish_step(self) -> Pass[None]:
        """Whoever began it."""
        while self._step:
            try:
                pending = next(self._step)
            except StopIteration:
                self._step = None
            else:
                yield pending

    def _can_seat(self, job: Job) -> bool:
        slots = self.slots
        if job.hearing.slots:
            return True
        if job.hints.live or job.is_partial or not self._held_by_uploads:
            return slots.has_room_for_a_final()
        share = UPLOADS_SHARE * slots.count
        return self._held_by_uploads < share < slots.count - slots.in_use

    def _choose(self, jobs: Iterable[Job]) -> list[Job]:
        """Each gets a slot. Finals go first, since they may take the slots of the rest."""
        chosen: dict[Hearing, Job] = {}
        for job in sorted(jobs, key=lambda job: (job.is_partial, not job.hearing.slots)):
            if len(chosen) == self._model.max_rows:
                break
            if job.hearing in chosen or not self.can_step([job]):
                continue
            self.slots.seat(job.hearing)
            chosen[job.hearing] = job
            if not (job.is_partial or job.holds_slot):
                job.holds_slot = True
                job.hearing.finals += 1
                self._held_by_uploads += not job.hints.live
        return list(chosen.values())

    def _row(self, job: Job) -> Row:
        chunking = self._model.chunking
        chunk = job.hearing.chunks
        window = chunking.window(chunk, job.clip, job.hints.skipped or 0)
        return Row(job.hearing.slot, chunk * chunking.frames, window, job.prompt, job.bias, is_whole=chunk < job.whole)

    def _hear(self, jobs: list[Job]) -> Pass[None]:
        def succeeded(part: list[Job], paths: list[Path]) -> None:
            for job, path in zip(part, paths, strict=True):
                self._record(job, rows[job], path)

        def failed(job: Job, error: Exception) -> None:
            job.error = error  # for its own pass to raise

        rows = {job: self._row(job) for job in jobs}
        return isolating(jobs, lambda part: self._model.hear([rows[job] for job in part]), succeeded, failed)

    def _record(self, job: Job, row: Row, path: Path) -> None:
        hearing = job.hearing
        if hearing.closed:
            return
        emitted = [step._replace(frame=row.start + step.frame) for step in path if step.token != self._blank]
        if row.is_whole:
            hearing.chunks += 1
            hearing.emissions += emitted
            return
        job.emissions = hearing.emissions + emitted
        if job.hints.final and (job.hints.alternatives or job.hints.hotwords or job.hints.prompt):
            job.encoded = self._model.encoded(row.slot, row.start + self._model.chunking.frames)
