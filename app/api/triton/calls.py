"""What every gRPC call passes first, and how one ends in an error."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from parley.app import idle
from parley.app.http.access import Access
from parley.app.http.allowance import Allowance
from parley.app.http.connections import Connections, Purpose
from parley.app.http.forwarding import forwarded_from_outside
from parley.app.http.turns import Turns
from parley.app.options.validation import invalid
from parley.app.settings import Limits
from parley.app.tracing.record import Record, note_outcome
from parley.app.tracing.recorder import Recorder
from parley.app.tracing.request_id import REQUEST_ID
from parley.engines.types import Code, Failure, ParleyError, report

MAX_WAITING_PROBES = 64
MAX_PROBE_BYTES = 4096
STATUS = {
    Code.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Code.UNIMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    Code.CORRELATION_ID_IN_USE: grpc.StatusCode.ALREADY_EXISTS,
    Code.DISPLACED: grpc.StatusCode.ABORTED,
    Code.IDLE_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Code.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
}


class Calls:
    """A probe is a call that needs no key. Probes are counted apart, so that no client can make them fail."""

    def __init__(
        self,
        access: Access,
        connections: Connections,
        allowance: Allowance,
        turns: Turns,
        limits: Limits,
        recorder: Recorder,
    ) -> None:
        self.allowance = allowance
        self.connections = connections
        self.turns = turns
        self._access = access
        self._recorder = recorder
        self._idle_seconds = limits.idle_seconds
        self._waiting_probes: dict[asyncio.Timeout, None] = {}  # oldest first

    @asynccontextmanager
    async def admitted(self, context: Any, method: str, purpose: Purpose) -> AsyncIterator[Record]:
        """Checks the key, and counts and records the call. The record has its tenant."""
        metadata = dict(context.invocation_metadata())
        with self._recorder.recording("GRPC", method, metadata) as record:
            record.is_routine = purpose == "query"
            context.set_trailing_metadata([(REQUEST_ID, record.request_id)])
            try:
                record.tenant = self._access.tenant(metadata.get("authorization", ""), self._check_source(context))
                with self.connections.one("grpc", record.tenant, purpose):
                    yield record
            except Exception as error:
                note_outcome(error.failure.code if isinstance(error, ParleyError) else Code.INTERNAL)
                raise
            note_outcome("done")

    async def only_message(self, context: Any) -> bytes:
        try:
            async with idle.timeout(self._idle_seconds):
                data = await context.read()
        except TimeoutError:
            problem = f"The request did not arrive within {self._idle_seconds:g} s."
            raise ParleyError(Code.IDLE_TIMEOUT, problem) from None
        if data is grpc.aio.EOF:
            raise invalid("The call has no message, or one that is too large.")
        return data

    async def probe_message(self, context: Any) -> bytes:
        """A real probe sends its message with its call, so the one that has waited longest makes room."""
        self._check_source(context)
        try:
            async with asyncio.timeout(None) as deadline:
                self._waiting_probes[deadline] = None
                self._limit_probes()
                data = await self.only_message(context)
        except TimeoutError:
            raise ParleyError(Code.OVERLOADED, "The request did not arrive, and newer calls are waiting.") from None
        finally:
            self._waiting_probes.pop(deadline, None)
        if len(data) > MAX_PROBE_BYTES:
            raise invalid(f"The message of a health check may have {MAX_PROBE_BYTES:,} bytes.")
        return data

    def _limit_probes(self) -> None:
        if len(self._waiting_probes) > MAX_WAITING_PROBES:
            oldest = next(iter(self._waiting_probes))
            del self._waiting_probes[oldest]
            # Not at once: in a burst of real probes, its message is about to be read.
            oldest.reschedule(asyncio.get_running_loop().time() + 1)

    def _check_source(self, context: Any) -> bool:
        """Returns whether a proxy forwarded the call from outside. gRPC shows us no host name."""
        from_outside = forwarded_from_outside(context.invocation_metadata())
        self._access.check_source("", from_outside)
        return from_outside


@asynccontextmanager
async def status_on_error(context: Any, method: str) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        await abort(context, report(method, error))


async def abort(context: Any, failure: Failure) -> None:
    await context.abort(STATUS.get(failure.code, grpc.StatusCode.INVALID_ARGUMENT), failure.message)


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"The message is not a valid {kind.DESCRIPTOR.name}.") from None
