"""Makes a recogniser of a streaming model. Of each clip, it hears only the chunks that its slot has not heard."""

from collections.abc import Mapping, Sequence

import numpy as np

from parley.engines.runtime.compute import Pass
from parley.engines.speech.chunked.model import ChunkModel
from parley.engines.speech.chunked.slots import Hearing
from parley.engines.speech.chunked.steps import Job, Steps
from parley.engines.speech.decoding.paths import Decoded
from parley.engines.speech.recogniser import Hints, Hypothesis, Speller, within
from parley.engines.speech.types import RATE

PASS_SECONDS = 300.0  # a step has one chunk of each clip, so it takes many clips to fill it
SILENCE = np.zeros(RATE // 4, np.float32)  # after speech that stops abruptly, since a token comes later than its sound
AUTO = "auto"


class StreamingRecogniser:
    """A result depends on its segment's samples alone, never on the steps."""

    detects_language = False
    context_seconds = 0.0
    window_seconds = 0.0
    pass_seconds = PASS_SECONDS

    def __init__(self, model: ChunkModel, speller: Speller, blank: int, prompts: Mapping[str, int]) -> None:
        """`prompts` has the number of each language, and of `AUTO`. It is empty if the model takes none."""
        self.model = model
        self.path = model.path
        self.chunking = model.chunking
        self.steps = Steps(model, blank)
        self.slots = self.steps.slots
        self.languages = frozenset(prompts) - {AUTO} or speller.alphabet.languages
        self._speller = speller
        self._prompts = prompts

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        jobs = list(map(self._job, clips, hints, self._speller.biases(hints)))
        results: dict[Job, Hypothesis] = {}
        try:
            for job in jobs:
                self.steps.add(job)
            while waiting := [job for job in jobs if job not in results]:
                yield from self._wait_for_any(waiting)
                for job in filter(self.steps.is_done, waiting):
                    results[job] = yield from self._result(job)
                    self._let_go(job)
                    job.hints.deliver(results[job])
        finally:
            for job in jobs:
                self._let_go(job)
        return [results[job] for job in jobs]

    def _wait_for_any(self, jobs: list[Job]) -> Pass[None]:
        """The engine runs the steps of live jobs, so that a later pass can join them. A pass runs its others."""
        steps = self.steps
        uploads = [job for job in jobs if not job.hints.live]

        def is_any_done() -> bool:
            return any(map(steps.is_done, jobs))

        while not is_any_done():
            if steps.can_step(uploads):
                yield from steps.step(uploads)
            else:
                yield lambda: is_any_done() or steps.can_step(uploads)

    def _job(self, clip: np.ndarray, hints: Hints, bias: np.ndarray) -> Job:
        skipped = hints.skipped or 0
        samples = skipped + len(clip)
        if hints.final and hints.cut_end:
            clip = np.concatenate([clip, SILENCE])
        whole = self.chunking.whole(skipped + len(clip))
        prompt = self._prompts.get(hints.language or AUTO, self._prompts.get(AUTO, 0))
        return Job(clip, hints, hints.hearing or Hearing(), samples, whole, prompt, bias)

    def _let_go(self, job: Job) -> None:
        self.steps.remove(job)
        if not job.hints.hearing:
            job.hearing.close()

    def _result(self, job: Job) -> Pass[Hypothesis]:
        if job.error:
            raise job.error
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
