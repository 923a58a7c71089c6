"""The real server around engines that compute nothing. `load_tests.hollow:build` is its `import_path`."""

import asyncio
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

from ray import serve

from parley.deployments import graph
from parley.deployments.worker import Worker
from parley.engines.interface import Emit
from parley.engines.speech.types import CREDIT_BYTES, Audio, Credit, Done, End, SpeechInput, SpeechRequest
from parley.engines.text.types import Delta, Output, TextRequest, Usage
from parley.engines.types import Load, ModelSpec, TextModelSpec

STEP_SECONDS = 0.005


class _Hollow:
    path = "hollow"
    ready = True
    load = Load()

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._jobs: dict[str, int] = {}  # the tokens still to give, or the bytes not yet credited

    def cancel(self, job: str) -> None:
        self._jobs.pop(job, None)

    async def close(self) -> None:
        pass


class HollowText(_Hollow):
    """Each step gives every request a token."""

    def start(self, job: str, request: TextRequest) -> None:
        if not self._jobs:
            asyncio.get_running_loop().call_later(STEP_SECONDS, self._step)
        self._jobs[job] = request.options.max_tokens or 1

    def _step(self) -> None:
        token = Delta(0, " word", [1], [], 0.0, None)
        last = Delta(0, " word", [1], [], 0.0, "length")
        self._emit([(job, Output([token]) if n > 1 else Output([last], Usage(1))) for job, n in self._jobs.items()])
        self._jobs = {job: left - 1 for job, left in self._jobs.items() if left > 1}
        if self._jobs:
            asyncio.get_running_loop().call_later(STEP_SECONDS, self._step)


class HollowSpeech(_Hollow):
    def start(self, job: str, request: SpeechRequest) -> None:
        self._jobs[job] = 0

    def send(self, job: str, message: SpeechInput) -> None:
        if isinstance(message, End):
            self.cancel(job)
            self._emit([(job, Done(0.0))])
        elif isinstance(message, Audio):
            self._jobs[job] += len(message.data)
            if self._jobs[job] >= CREDIT_BYTES:
                self._emit([(job, Credit(self._jobs[job]))])
                self._jobs[job] = 0


class HollowWorker(Worker):
    async def __init__(self, *arguments: Any, **keywords: Any) -> None:  # type: ignore[misc]
        from parley.engines.host import Host

        async def load(host: Host, specs: Sequence[ModelSpec]) -> None:
            for spec in specs:
                kind = HollowText if isinstance(spec, TextModelSpec) else HollowSpeech
                host.engines[spec.name] = kind(host.emit)
                host.weights[spec.name] = "none"

        with patch.object(Host, "load", load):
            await super().__init__(*arguments, **keywords)


def build(args: dict[str, Any]) -> serve.Application:
    with patch.object(graph, "Worker", HollowWorker):
        return graph.build(args)
