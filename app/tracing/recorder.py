"""Opens a record for each request of one ingress, and writes it out when the request is over."""

import asyncio
import json
import logging
import re
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from parley.app.settings import Settings
from parley.app.tracing import spans
from parley.app.tracing.record import Record
from parley.app.tracing.request_id import REQUEST_ID, usable_id

MAX_ROUTE_CHARACTERS = 128
_PLAIN = re.compile(r"[\w./:,@+-]+", re.ASCII)

logger = logging.getLogger("parley.requests")


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self._format = settings.request_log
        self._key_names = {key.tenant: key.name for key in settings.api_keys}
        self._provider = spans.provider_from_environment()
        self._tracer = self._provider.get_tracer("parley") if self._provider else None

    def recording(self, method: str, route: str, headers: Mapping[str, str]) -> AbstractContextManager[Record]:
        request_id = usable_id(headers.get(REQUEST_ID, "")) or str(uuid.uuid4())
        record = Record(request_id, method, route[:MAX_ROUTE_CHARACTERS], self._write)
        if self._tracer:
            caller = TraceContextTextMapPropagator().extract(headers)
            record.trace_in(self._tracer, caller)
        return record.as_current()

    async def close(self) -> None:
        if self._provider:
            await asyncio.to_thread(self._provider.shutdown)

    def _write(self, record: Record) -> None:
        fields = record.fields(self._key_names.get(record.tenant))
        if record.span:
            record.span.set_attributes({f"parley.{name}": value for name, value in fields.items()})
            if record.outcome not in ("done", "cancelled"):
                record.span.set_status(trace.StatusCode.ERROR, record.outcome)
            record.span.end()
            fields["trace_id"] = trace.format_trace_id(record.span.get_span_context().trace_id)
        if self._format == "json":
            line = json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields)
            logger.info("%s", line, extra={"bare": True})
        elif self._format == "text":
            logger.info("%s", " ".join(f"{name}={_as_text(value)}" for name, value in fields.items()))


def _as_text(value: Any) -> str:
    """A client chooses the ID and the route, and must not forge a field or a line with them."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
