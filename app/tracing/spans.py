"""OpenTelemetry's tracer, if the usual variables ask for one."""

import os
import pkgutil
from typing import TYPE_CHECKING

from parley.engines.types import SetupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter:OTLPSpanExporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter",
}


def provider_from_environment() -> "TracerProvider | None":
    """It is Parley's own, and not the process's global one, which Ray may use."""
    exporter = _exporter()
    if exporter is None:
        return None
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "parley"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(pkgutil.resolve_name(exporter)()))
    return provider


def _exporter() -> str | None:
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if kind == "console":
        return "opentelemetry.sdk.trace.export:ConsoleSpanExporter"
    if kind != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER is {kind!r}, and Parley takes otlp, console and none.")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in _EXPORTERS:
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, and Parley takes {' and '.join(_EXPORTERS)}.")
    return _EXPORTERS[protocol]


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
