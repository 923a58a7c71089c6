"""The ingress's half of text requests, whatever the protocol."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, closing

from app.jobs import Jobs
from engines.tasks import together
from engines.text.types import Output, TextRequest
from engines.types import Failure, ParleyError


async def generate(jobs: Jobs, request: TextRequest) -> AsyncGenerator[Output]:
    """A request's outputs, to its ending. Closing the generator cancels it."""
    with closing(jobs.new(request)) as job:
        await job.admit()
        while not isinstance(event := await job.receive(), Failure):
            assert isinstance(event, Output)
            yield event
            if event.usage:
                return
        raise ParleyError(event.code, event.message)


async def generate_all(jobs: Jobs, requests: list[TextRequest]) -> AsyncGenerator[tuple[int, Output]]:
    """The outputs of several requests that run side by side, each with its request's number.

    None is passed on until all have answered, so that a refusal of any one can still set the status.
    """
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(aclosing(generate(jobs, request))) for request in requests]
        firsts = await together(anext(stream) for stream in streams)
        for number, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
            yield number, first
            async for output in stream:
                yield number, output
