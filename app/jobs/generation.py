"""The ingress's half of text requests, whatever the protocol."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from dataclasses import replace

from parley.app.jobs.accounts import Bill
from parley.app.jobs.admission import Jobs
from parley.engines.text.types import Output, TextRequest
from parley.engines.types import Code, Failure, ParleyError

MAX_WINDOW = 64  # prompts of one request that run at once
RETRY_SECONDS = 0.25  # after a refusal for want of room
MAX_WAIT_SECONDS = 300  # for room, once a part of the request has been served


async def generate(jobs: Jobs, request: TextRequest, bill: Bill | None = None) -> AsyncGenerator[Output]:
    """A request's outputs, to its ending. Closing the generator cancels it."""
    with closing(jobs.new(request, bill)) as job:
        await job.admit()
        while True:
            event: Output | Failure = await job.receive()
            if isinstance(event, Failure):
                raise ParleyError(event.code, event.message)
            yield event
            if event.usage:
                return


class Window:
    """Runs the parts of one client's request side by side, as many at a time as its key and the server have room for.

    The client is refused for want of room only if no part gets in. After that, the parts wait their turn.
    """

    def __init__(self, jobs: Jobs, accepted_at: float | None = None, bill: Bill | None = None) -> None:
        """With these two, its one part is further work for a request that got in at that `time.monotonic()`."""
        self._bill = bill
        self._jobs = jobs
        self._accepted = accepted_at is not None
        self._began = accepted_at or time.monotonic()
        self._size = MAX_WINDOW
        self._waiting: deque[int] = deque()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._answered: set[int] = set()
        self._events: asyncio.Queue[tuple[int, Output | Exception]] = asyncio.Queue()
        self._last_output_at = time.monotonic()
        self._refused_at = 0.0

    async def outputs(self, requests: list[TextRequest]) -> AsyncGenerator[tuple[int, Output]]:
        """As they come, each with its request's number. Closing the generator cancels the rest.

        None is passed on until the first window's have all answered, so that a refusal of one can still set the status.
        """
        await self._try_shared_guide(requests)
        self._waiting.extend(range(len(requests)))
        unanswered = set(range(min(len(requests), self._size)))
        held: deque[tuple[int, Output]] = deque()
        try:
            while self._waiting or self._running:
                self._fill(requests)
                number, event = await self._events.get()
                unanswered.discard(number)
                if isinstance(event, Output):
                    self._record_output(number, event)
                    held.append((number, event))
                else:
                    await self._failed(number, requests[number], event)
                while held and not unanswered:
                    yield held.popleft()
        finally:
            for task in self._running.values():
                task.cancel()

    async def _try_shared_guide(self, requests: list[TextRequest]) -> None:
        """Finding a guide's fault can take seconds, so one token of one prompt does that for all."""
        first = requests[0]
        if len(requests) == 1 or not first.options.guide:
            return
        options = replace(first.options, max_tokens=1, min_tokens=0, n=1, logprobs=None, score_prompt=False)
        trial = replace(first, options=options, stream=False)
        if account := self._jobs.accounts.bill(first).account:
            await account.check_rates()
        async with aclosing(generate(self._jobs, trial, Bill())) as outputs:
            await anext(outputs)
        self._accepted = True

    def _fill(self, requests: list[TextRequest]) -> None:
        while self._waiting and len(self._running) < self._size:
            number = self._waiting.popleft()
            self._running[number] = asyncio.create_task(self._run(number, requests[number]))

    async def _run(self, number: int, request: TextRequest) -> None:
        bill = self._bill or self._jobs.accounts.bill(request)
        bill.is_let_in = self._accepted
        try:
            async with aclosing(generate(self._jobs, self._with_time_left(request), bill)) as outputs:
                async for output in outputs:
                    self._events.put_nowait((number, output))
        except Exception as error:
            self._events.put_nowait((number, error))

    def _with_time_left(self, request: TextRequest) -> TextRequest:
        seconds = request.options.deadline_seconds
        if not seconds:
            return request
        left = self._began + seconds - time.monotonic()
        if left <= 0:
            raise _late(request)
        return replace(request, options=replace(request.options, deadline_seconds=left))

    def _record_output(self, number: int, output: Output) -> None:
        self._accepted = True
        self._answered.add(number)
        self._last_output_at = time.monotonic()
        if output.usage:
            del self._running[number]
            if self._last_output_at > self._refused_at + RETRY_SECONDS:
                self._size = min(self._size + 1, MAX_WINDOW)

    async def _failed(self, number: int, request: TextRequest, error: Exception) -> None:
        """Raises the error, unless the part can wait for room."""
        del self._running[number]
        code = error.failure.code if isinstance(error, ParleyError) else None
        if code == Code.DEADLINE_EXCEEDED:  # its own message has only the time that was left
            raise _late(request)
        if code != Code.OVERLOADED or number in self._answered:
            raise error
        self._waiting.appendleft(number)
        self._size = max(1, len(self._running))
        self._refused_at = time.monotonic()
        if not self._running:
            if not self._accepted or self._refused_at > self._last_output_at + MAX_WAIT_SECONDS:
                raise error
            await asyncio.sleep(RETRY_SECONDS)


def _late(request: TextRequest) -> ParleyError:
    seconds = request.options.deadline_seconds
    return ParleyError(Code.DEADLINE_EXCEEDED, f"The request did not end within its {seconds:g} s.")


async def generate_all(jobs: Jobs, requests: list[TextRequest]) -> AsyncGenerator[tuple[int, Output]]:
    """The outputs of a request's prompts, each with its prompt's number."""
    if len(requests) == 1:  # the usual case, which needs no task or queue
        async with aclosing(generate(jobs, requests[0])) as outputs:
            async for output in outputs:
                yield 0, output
    else:
        async with aclosing(Window(jobs).outputs(requests)) as numbered:
            async for each in numbered:
                yield each
