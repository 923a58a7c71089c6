"""What every text engine does alike: plan a request off the loop, and account for what it produced."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import replace

from parley.engines.interface import Emit
from parley.engines.text.lanes import Lanes
from parley.engines.text.plan import Plan, Planner
from parley.engines.text.types import Chat, Delta, Output, Progress, TextRequest, Usage
from parley.engines.types import Load, report


class OutputBuilder:
    """Gathers one request's deltas into its events, and keeps its usage."""

    def __init__(self, plan: Plan) -> None:
        self.usage = Usage(len(plan.prompt), arrival_ns=plan.arrival_ns)
        self._stream = plan.request.stream
        opens_reply = isinstance(plan.request.prompt, Chat) and plan.request.prompt.add_generation_prompt
        self._starts_thinking = opens_reply and plan.prompt_text.rstrip().endswith("<think>")
        self._deltas: list[Delta] = []
        self._reports_progress = plan.request.report_progress
        self._withheld_per_step = _withheld_per_step(plan.request)
        self._done = Progress(0, 0, 0)
        self._reported = self._done

    def read_prompt(self, tokens: int, cached_tokens: int) -> None:
        """So many of its tokens are in the cache now. Later choices find them there, which is no hit."""
        if self._done.prompt_tokens < min(tokens, self.usage.prompt_tokens):
            cached_tokens = self._done.cached_tokens if self._done.prompt_tokens else cached_tokens
            self._done = Progress(min(tokens, self.usage.prompt_tokens), cached_tokens, self._done.withheld_tokens)

    def scheduled(self) -> None:
        self.usage.first_scheduled_ns = self.usage.first_scheduled_ns or time.time_ns()

    def produced(self, deltas: list[Delta]) -> None:
        self.usage.last_token_ns = time.time_ns()
        self.usage.first_token_ns = self.usage.first_token_ns or self.usage.last_token_ns
        self.usage.completion_tokens += sum(len(delta.tokens) for delta in deltas)
        self._deltas += deltas
        if self._withheld_per_step:
            self._done = replace(self._done, withheld_tokens=self._done.withheld_tokens + self._withheld_per_step)

    def events(self) -> list[Progress | Output]:
        """Those to send now, for a request that has not ended."""
        events: list[Progress | Output] = []
        if self._reports_progress and self._done is not self._reported:
            self._reported = self._done
            events.append(self._done)
        if self._stream and self._deltas:
            events.append(self._output(None))
        return events

    def ending(self) -> Output:
        return self._output(self.usage)

    def _output(self, usage: Usage | None) -> Output:
        deltas = sorted(self._deltas, key=lambda delta: delta.index)
        self._deltas = []
        return Output(deltas, usage, self._starts_thinking, self.usage.last_token_ns)


def _withheld_per_step(request: TextRequest) -> int:
    """A step of a search lengthens every beam that it will return."""
    if request.options.beam_width > 1:
        return request.options.n or request.options.beam_width
    return 0 if request.stream else 1


class TextEngine(ABC):
    """Plans each request in a thread, and hands the plan to its subclass's `_run`."""

    path: str

    def __init__(self, planner: Planner, emit: Emit) -> None:
        self.planner = planner
        planner.warm_up()
        self._emit = emit
        self._lanes = Lanes()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self, job: str, request: TextRequest) -> None:
        self._tasks[job] = asyncio.create_task(self._plan_and_run(job, request))

    def cancel(self, job: str) -> None:
        if task := self._tasks.pop(job, None):
            task.cancel()

    @property
    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    async def _run(self, job: str, plan: Plan) -> None:
        """See that the request gets its ending, or raise."""

    async def _plan_and_run(self, job: str, request: TextRequest) -> None:
        try:
            if request.read_only:
                prompt = await self._lanes.run(request, lambda: self.planner.read(request))
                self._emit([(job, Output([], Usage(prompt_tokens=0), prompt=prompt))])
                return
            arrival_ns = time.time_ns()
            plan = await self._lanes.run(request, lambda: self.planner.plan(request))
            await self._run(job, replace(plan, arrival_ns=arrival_ns))  # the wait for a lane counts too
        except Exception as error:
            self._emit([(job, report(job, error))])
        finally:
            self._tasks.pop(job, None)
