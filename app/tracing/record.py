"""What became of one request, stream or conversation. It holds nothing of what was said."""

import collections
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from parley.app.tasks.usage import Amounts, Unit

MAX_WORKERS = 8  # that a line names

current: ContextVar["Record | None"] = ContextVar("record", default=None)


def note_outcome(outcome: str) -> None:
    """Of the request that this task serves: `done`, `cancelled` or an error's code. The first one stands."""
    if record := current.get():
        record.outcome = record.outcome or outcome


def note_tenant(tenant: str) -> None:
    if record := current.get():
        record.tenant = tenant


def note_routine() -> None:
    if record := current.get():
        record.is_routine = True


class Record:
    """It is written once its connection and all of its jobs have released it."""

    def __init__(self, request_id: str, method: str, route: str, write: Callable[["Record"], None]) -> None:
        self.request_id = request_id
        self.method = method
        self.route = route
        self.tenant = ""
        self.outcome: str | None = None
        self.status: int | None = None  # of its HTTP reply
        self.is_routine = False  # so it gets a line only if it fails
        self.span: trace.Span | None = None
        self._write = write
        self._tracer: trace.Tracer | None = None
        self._began = time.monotonic()
        self._first_result: float | None = None
        self._holders = 1
        self._first_job = ""
        self._models: dict[str, None] = {}
        self._workers: dict[str, None] = {}
        self._failovers = 0
        self._used: Amounts = collections.defaultdict(int)

    def trace_in(self, tracer: trace.Tracer, parent: Context) -> None:
        self._tracer = tracer
        self.span = tracer.start_span(f"{self.method} {self.route}", parent, trace.SpanKind.SERVER)

    def child(self) -> "Record":
        """For one of the requests that a stream carries."""
        child = Record(self.request_id, self.method, self.route, self._write)
        child.tenant = self.tenant
        if self._tracer and self.span:
            child.trace_in(self._tracer, trace.set_span_in_context(self.span))
        return child

    @contextmanager
    def as_current(self) -> Iterator["Record"]:
        """Jobs that are started inside it, in whichever task, belong to the record. Leaving it releases the record."""
        token = current.set(self)
        try:
            yield self
        finally:
            current.reset(token)
            self.release()

    def follow(self, task: str, model: str, label: str) -> "JobRecord | None":
        if not self._holders:  # its line is written
            return None
        self.hold()
        self._first_job = self._first_job or label
        self._models[model] = None
        return JobRecord(self, f"{task} {model}")

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        self.outcome = self.outcome or "cancelled"
        if not self.is_routine or self.outcome not in ("done", "cancelled"):
            self._write(self)

    def fields(self, key: str | None) -> dict[str, Any]:
        """Without those that do not apply."""
        fields = {
            "id": self.request_id,
            "key": key,
            "method": self.method,
            "route": self.route,
            "model": ",".join(self._models),
            "job": self._first_job,
            "worker": ",".join(self._workers),
            "failovers": self._failovers,
            **{str(unit): round(amount, 3) for unit, amount in self._used.items() if unit is not Unit.REQUESTS},
            "first_result_seconds": self._first_result and round(self._first_result - self._began, 4),
            "seconds": round(time.monotonic() - self._began, 4),
            "status": self.status,
            "outcome": self.outcome,
        }
        return {name: value for name, value in fields.items() if value}


class JobRecord:
    """One job's part of a record. Its time on each worker is a span."""

    def __init__(self, record: Record, name: str) -> None:
        self._record = record
        self._name = name
        self._span: trace.Span | None = None

    def placed(self, worker: str) -> None:
        record = self._record
        if len(record._workers) < MAX_WORKERS:
            record._workers[worker] = None
        if record._tracer and record.span:
            about = {"parley.id": record.request_id, "parley.worker": worker}
            self._span = record._tracer.start_span(self._name, trace.set_span_in_context(record.span), attributes=about)

    def moved(self, cause: str) -> None:
        self._record._failovers += 1
        self._end_span(cause)

    def gave_result(self) -> None:
        self._record._first_result = self._record._first_result or time.monotonic()

    def ended(self, outcome: str, used: Amounts) -> None:
        self._end_span(outcome)
        for unit, amount in used.items():
            self._record._used[unit] += amount
        self._record.release()

    def _end_span(self, outcome: str) -> None:
        if self._span:
            self._span.set_attribute("parley.outcome", outcome)
            self._span.end()
            self._span = None
