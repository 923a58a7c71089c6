"""The ingress's half of text requests, whatever the protocol."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from app.backend import Backend
from engines.tasks import together
from engines.text.types import Output, TextRequest
from engines.types import Failure, ParleyError


async def generate(backend: Backend, request: TextRequest) -> AsyncGenerator[Output]:
    """A request's outputs, to its ending. Closing the generator cancels it."""
    call = await backend.open(request)
    try:
        while True:
            event = await call.receive()
            if isinstance(event, Failure):
                raise ParleyError(event.code, event.message)
            assert isinstance(event, Output)
            yield event
            if event.usage:
                return
    finally:
        call.close()


async def generate_all(backend: Backend, requests: list[TextRequest]) -> AsyncGenerator[tuple[int, Output]]:
    """The outputs of several requests that run side by side, each with its request's number.

    None is passed on until all have answered, so that a refusal of any one can still set the status.
    """
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(aclosing(generate(backend, request))) for request in requests]
        firsts = await together(anext(stream) for stream in streams)
        for number, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
            yield number, first
            async for output in stream:
                yield number, output
