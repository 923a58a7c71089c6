"""All the engines of one worker, on one device."""

import asyncio
import functools
import logging
from collections.abc import Sequence

import torch
import transformers

from engines import kernels, sources
from engines.compute import ComputeThread
from engines.interface import Emit, Engine, Event
from engines.speech.engine import SpeechEngine
from engines.speech.load import load_speech_engine
from engines.text.load import load_text_engine
from engines.types import ModelSpec, SetupError, SpeechModelSpec, TextModelSpec

logger = logging.getLogger("parley")


class Host:
    """Events reach `sink` on the event loop, all those of one step in one call."""

    def __init__(self, device: str, threads: int) -> None:
        self.device = torch.device(device)
        self.engines: dict[str, Engine] = {}
        self.sink: Emit = lambda events: None
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._compute = ComputeThread()

    async def load(self, specs: Sequence[ModelSpec]) -> None:
        transformers.logging.disable_progress_bar()
        for spec in specs:
            await asyncio.to_thread(sources.read_config, spec)
        # Speech first: its needs are fixed, and the text cache is sized from the memory that is left.
        for spec in sorted(specs, key=lambda spec: not isinstance(spec, SpeechModelSpec)):
            loading = self._compute.call(functools.partial(self._load, spec))
            self.engines[spec.name] = engine = await asyncio.wrap_future(loading)
            logger.info("%s is ready on %s (%s)", spec.name, self.device, engine.path)

    def speech(self, model: str) -> SpeechEngine:
        engine = self.engines[model]
        assert isinstance(engine, SpeechEngine)
        return engine

    def check_health(self) -> None:
        if not self._compute.alive:
            raise RuntimeError("The compute thread has died; the log has the cause.")

    async def close(self) -> None:
        await asyncio.to_thread(self._compute.stop)

    def _emit(self, events: list[tuple[str, Event]]) -> None:
        self._loop.call_soon_threadsafe(self.sink, events)

    def _load(self, spec: ModelSpec) -> Engine:
        torch.set_grad_enabled(False)
        torch.set_num_threads(self._threads)
        use_kernels = self._start_kernels(spec)
        folder = sources.fetch(spec)
        with sources.reporting(f"Loading {spec.name}"):
            try:
                if isinstance(spec, TextModelSpec):
                    return load_text_engine(spec, folder, self.device, use_kernels, self._compute, self._emit)
                return load_speech_engine(folder, self.device, use_kernels, self._compute, self._emit)
            except SetupError as error:
                raise SetupError(f"models.{spec.name} cannot be served: {error}.") from None

    def _start_kernels(self, spec: ModelSpec) -> bool:
        if not spec.kernels:
            return False
        if reason := kernels.why_unavailable():
            logger.warning("%s runs on plain torch, without the vector kernels: %s", spec.name, reason)
            return False
        from engines.kernels.target import use_threads

        use_threads(self._threads)
        return True
