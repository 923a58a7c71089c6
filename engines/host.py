"""All the engines of one worker, on one device."""

import asyncio
import contextlib
import logging
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from parley.engines.interface import Emit, Engine
from parley.engines.loader import Environment, Loader, check_precision, precision_of
from parley.engines.runtime.compute import ComputeThread
from parley.engines.runtime.outbox import Outbox
from parley.engines.types import ModelSpec, Precision, SetupError

logger = logging.getLogger("parley")


class Host:
    """Events reach `sink` on the event loop, all those of one step in one call."""

    def __init__(self, device: str | torch.device, threads: int) -> None:
        self.device = torch.device(device)
        self.engines: dict[str, Engine] = {}  # an adapter's name leads to its base model's
        self.weights: dict[str, str] = {}  # by the same names: equal on two workers only for the same weights
        self.sink: Emit = lambda events: None
        self._threads = threads
        self.emit: Emit = Outbox(lambda events: self.sink(events)).post
        self.compute = ComputeThread()
        self.compute.call(self._prepare_thread)

    @property
    def blocks_in_use(self) -> int:
        return sum(engine.load.blocks_in_use for engine in set(self.engines.values()))

    async def load(self, specs: Sequence[ModelSpec]) -> None:
        """Every model is checked before the first one loads, so that a mistake shows at once."""
        transformers.logging.disable_progress_bar()
        environment = Environment(self.device, self._threads, self.compute, self.emit, specs)
        loaders: list[Loader[Any]] = [pkgutil.resolve_name(spec.loader)(spec, environment) for spec in specs]
        for loader in loaders:
            await asyncio.to_thread(loader.check_source)
        for loader in loaders:
            with _naming(loader.spec):
                await asyncio.to_thread(loader.check_settings)
        for loader in sorted(loaders, key=lambda loader: loader.takes_free_memory):
            await self._load(loader)

    def check_health(self) -> dict[str, Engine]:
        """The engines that answer now. Raises if one never will again."""
        if not self.compute.alive:
            raise RuntimeError("The compute thread has died; the log has the cause.")
        return {name: engine for name, engine in self.engines.items() if engine.ready}

    async def close(self) -> None:
        for engine in set(self.engines.values()):
            await engine.close()
        await asyncio.to_thread(self.compute.stop)

    async def _load(self, loader: Loader[Any]) -> None:
        spec: ModelSpec = loader.spec
        with _naming(spec):
            if self.device.type != "cpu":
                check_precision(spec, Precision.FLOAT)
            engine = await loader.load()
            check_precision(spec, precision_of(engine))
        # Entered first, so that `close` reaches the engine even if an adapter's files cannot be had.
        self.engines[spec.name] = engine
        weights = await asyncio.to_thread(loader.identify_weights, engine)
        self.weights |= weights
        self.engines |= dict.fromkeys(weights, engine)
        logger.info("%s is ready on %s (%s)", spec.name, self.device, engine.path)

    def _prepare_thread(self) -> None:
        torch.set_grad_enabled(False)
        torch.set_num_threads(self._threads)
        if self.device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # speech's kernels go before others that wait


@contextlib.contextmanager
def _naming(spec: ModelSpec) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"models.{spec.name} cannot be served: {str(error).rstrip('.')}.") from error.__cause__
    except torch.OutOfMemoryError as error:  # its message has the figures
        raise SetupError(f"models.{spec.name} does not fit the GPU: {' '.join(str(error).split())}") from None
