"""The built-in text engine, as the event loop sees it."""

from parley.engines.interface import Emit
from parley.engines.runtime.compute import ComputeThread
from parley.engines.text.base import TextEngine
from parley.engines.text.builtin.batcher import Batcher
from parley.engines.text.plan import Plan, Planner
from parley.engines.types import Load


class BuiltinEngine(TextEngine):
    ready = True

    def __init__(self, planner: Planner, batcher: Batcher, compute: ComputeThread, emit: Emit) -> None:
        super().__init__(planner, emit)
        self.path = batcher.model.path
        self.batcher = batcher
        self._compute = compute
        compute.add(batcher)

    def cancel(self, job: str) -> None:
        super().cancel(job)
        self._post(job, None)

    @property
    def load(self) -> Load:
        scheduler = self.batcher.scheduler
        return Load(
            scheduler.batch, scheduler.pool.in_use, scheduler.pool.size, context_length=self.planner.context_length
        )

    async def close(self) -> None:
        pass

    async def _run(self, job: str, plan: Plan) -> None:
        self._post(job, plan)

    def _post(self, job: str, plan: Plan | None) -> None:
        self.batcher.inbox.append((job, plan))
        self._compute.wake()
