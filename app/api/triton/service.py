"""KServe's methods, for both transports. Replies are plain data, in the shape of its JSON."""

from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from parley.app.api.triton import signatures, whisper
from parley.app.api.triton.kaldi import chunks
from parley.app.api.triton.kaldi.utterance import StreamConnection
from parley.app.api.triton.kaldi.utterances import Utterances
from parley.app.api.triton.statistics import Statistics, Timing
from parley.app.api.triton.tensors import Answer, Inference
from parley.app.api.triton.trtllm import batches
from parley.app.backend import Workers, answering, is_ready
from parley.app.directory import Directory
from parley.app.jobs.admission import Jobs
from parley.app.options.text_refusals import ON_ANY_MODEL
from parley.app.options.validation import check_version, did_you_mean, invalid, shown
from parley.app.settings import Settings, SpeechModel
from parley.app.speech.sequences import Sequences
from parley.app.tracing.record import note_routine

EXTENSIONS = "sequence", "binary_tensor_data", "model_configuration", "model_repository", "statistics", "generate"


class Service:
    def __init__(
        self, settings: Settings, workers: Workers, jobs: Jobs, directory: Directory, sequences: Sequences
    ) -> None:
        self.settings = settings
        self._workers = workers
        self._jobs = jobs
        self._sequences = sequences
        self.statistics = Statistics(directory)
        self._utterances = Utterances(settings, sequences, directory)

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "parley", "version": version("parley-serve"), "extensions": list(EXTENSIONS)}

    async def ready(self, asked: str | None = None, version: str | None = None) -> bool:
        if asked is None:
            return await is_ready(self.settings.models.keys(), self._workers)
        return bool(await answering({self._find(asked, version)}, self._workers))

    def model_metadata(self, asked: str, version: str | None) -> dict[str, Any]:
        self._find(asked, version)
        return signatures.metadata(self.settings, asked)

    def model_config(self, asked: str, version: str | None) -> dict[str, Any]:
        self._find(asked, version)
        return signatures.config(self.settings, asked)

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        up = {"state": "READY", "reason": ""}
        down = {"state": "UNAVAILABLE", "reason": "no worker answers for it"}
        ready = await answering(set(self.settings.names().values()), self._workers)
        return [
            {"name": name, "version": "1"} | (up if model in ready else down)
            for name, model in self.settings.names().items()
            if model in ready or not only_ready
        ]

    async def model_statistics(self, asked: str | None, version: str | None) -> dict[str, Any]:
        names = {asked: self._find(asked, version)} if asked else self.settings.names()
        return {"model_stats": await self.statistics.report(names)}

    async def symbol_table(self, asked: str, version: str | None, tenant: str) -> str:
        self._find(asked, version)
        return await self._utterances.symbol_table(tenant, self.settings.find(asked, "transcribe"))

    def infer(self, inference: Inference, connection: StreamConnection | None = None) -> AsyncGenerator[Answer]:
        """Refuses at once what it can. Without a connection to stream on, there is exactly one answer."""
        name = self._find(inference.model, inference.version)
        model = self.settings.model(name)
        work: Callable[[Timing], AsyncGenerator[Answer]]
        if not isinstance(model, SpeechModel):
            _check_outputs(inference, batches.signature_for(inference).outputs)
            _, text_model = self.settings.text_model(inference.model)
            work = partial(
                batches.Batch(inference, name, text_model, can_stream=connection is not None).answers, self._jobs
            )
        elif "WAV" in inference.inputs:
            _check_outputs(inference, signatures.WHISPER.outputs)
            work = partial(whisper.Recordings(inference, name, model).answers, self._sequences)
        else:
            _check_outputs(inference, signatures.KALDI_OUTPUTS)
            ON_ANY_MODEL.remove(inference.parameters)
            chunk = chunks.read_chunk(inference, name, model)
            if not chunk.start:  # the first one's record is that of the whole sequence
                note_routine()
            work = partial(self._transcribe, chunk, connection)
        return self._timed(name, work)

    async def _timed(self, model: str, work: Callable[[Timing], AsyncGenerator[Answer]]) -> AsyncGenerator[Answer]:
        with self.statistics.timing(model) as timing:
            async with aclosing(work(timing)) as answers:
                async for answer in answers:
                    timing.succeeded = answer.last
                    yield answer

    async def _transcribe(
        self, chunk: chunks.Chunk, connection: StreamConnection | None, _timing: Timing
    ) -> AsyncGenerator[Answer]:
        outputs = await self._utterances.submit(chunk, connection)
        yield Answer({name: np.array([[value]], object) for name, value in outputs.items()}, last=True)

    def _find(self, asked: str, version: str | None) -> str:
        name = self.settings.find(asked)
        check_version(asked, version)
        return name


def _check_outputs(inference: Inference, known: Collection[str]) -> None:
    for output in inference.outputs:
        if output not in known:
            raise invalid(f"Model {inference.model!r} has no output {shown(output)}.{did_you_mean(output, known)}")
