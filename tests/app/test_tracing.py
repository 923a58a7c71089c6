"""A request's ID, its line in the log, and its spans."""

import asyncio
import json
import logging
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from websockets.sync.client import connect

from load_tests.clients import Clients
from load_tests.cluster import eventually
from parley import Client
from parley.app.api.triton.protocol import SERVICE, message
from parley.app.settings import Settings
from parley.app.tracing import spans
from parley.app.tracing.recorder import Recorder
from parley.bench.speech import END
from parley.engines.types import SetupError
from tests.app.conftest import ENDLESS_TOKENS
from tests.app.jobs.test_failover import dying, server  # noqa: F401
from tests.support.models import CLIPS
from tests.support.realtime import Caller

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
DIARY = {"model": "llm", "prompt": "my diary", "max_tokens": 24, "ignore_eos": True}
KEY = {"authorization": "Bearer sesame"}


@pytest.fixture
def lines(monkeypatch):
    written = []
    handler = logging.Handler()
    handler.emit = lambda record: written.append(record.getMessage())
    logger = logging.getLogger("parley.requests")
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    yield written
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def url(server):  # noqa: F811
    with server.ingress(api_keys=[{"name": "support", "key": "sesame"}], request_log="json") as address:
        yield address


def entries(lines, count):
    eventually(lambda: len(lines) >= count)
    assert len(lines) == count
    return [json.loads(line) for line in lines]


def test_an_id_finds_the_line_and_the_spans_across_a_failover(server, lines, dying, monkeypatch):  # noqa: F811
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(spans, "provider_from_environment", lambda: provider)
    headers = KEY | {"x-request-id": "call-7", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    with server.ingress(api_keys=[{"name": "support", "key": "sesame"}], request_log="json") as url:
        dying(after=15)
        reply = server.http.post(f"{url}/v1/completions", json=DIARY | {"temperature": 1, "seed": 1}, headers=headers)
        (line,) = entries(lines, 1)
    assert reply.headers["x-request-id"] == "call-7"
    expected = {"id": "call-7", "key": "support", "route": "/v1/completions", "model": "llm", "job": reply.json()["id"]}
    expected |= {"prompt_tokens": 8, "generated_tokens": 24, "failovers": 1, "outcome": "done", "trace_id": TRACE}
    assert expected.items() <= line.items() and 0 < line["first_result_seconds"] < line["seconds"]

    *attempts, request = [span for span in exporter.get_finished_spans() if span.attributes["parley.id"] == "call-7"]
    assert (request.context.trace_id, request.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    assert all(span.parent.span_id == request.context.span_id for span in attempts)
    workers = line["worker"].split(",")
    told = [(span.attributes["parley.worker"], span.attributes["parley.outcome"]) for span in attempts]
    assert told == [(workers[0], "died"), (workers[1], "done")]
    everything = lines[0] + "".join(span.to_json() for span in exporter.get_finished_spans())
    assert "diary" not in everything and "sesame" not in everything


def test_every_way_to_end_gets_one_line_and_a_probe_none(server, url, lines):  # noqa: F811
    with httpx.Client(base_url=url, headers=KEY, trust_env=False) as http:
        for path in ("/v2/health/ready", "/metrics", "/v2/status"):
            http.get(path)
        refused = http.post("/v1/completions", json=DIARY, headers={"authorization": "Bearer wrong"})
        http.post("/v1/completions", json=DIARY | {"max_tokens": 10**6})
        http.post("/v1/completions", json=DIARY | {"prompt": ["a", "b", "c"]})
        with http.stream("POST", "/v1/completions", json=DIARY | {"max_tokens": ENDLESS_TOKENS, "stream": True}):
            pass
    logged = entries(lines, 4)
    assert [each["outcome"] for each in logged] == ["unauthenticated", "context_length_exceeded", "done", "cancelled"]
    assert logged[0]["id"] == refused.headers["x-request-id"] and logged[2]["generated_tokens"] == 72
    assert logged[3]["prompt_tokens"] == 8


def test_streams_and_conversations_get_a_line_when_they_end(url, lines):
    sockets = url.replace("http", "ws")
    train = CLIPS["train"]
    with connect(f"{sockets}/v2/models/asr/stream?correlation_id=9&prompt=diary", additional_headers=KEY) as socket:
        socket.send(train.samples.tobytes())
        socket.send(END)
        list(socket)
    with connect(f"{sockets}/v2/models/ars/stream", additional_headers=KEY) as refused:
        list(refused)
    entries(lines, 2)
    with connect(f"{sockets}/v1/realtime", additional_headers=KEY) as talking:
        caller = Caller(talking)
        for _ in range(2):
            caller.write("my diary")
            caller.ask(max_output_tokens=4)
    stream, unknown, conversation = entries(lines, 3)
    assert stream["id"] == socket.response.headers["x-request-id"]
    assert (stream["job"], stream["heard_seconds"], stream["outcome"]) == ("9", round(train.seconds, 3), "done")
    assert unknown["outcome"] == "unknown_model"
    assert (set(conversation["model"].split(",")), conversation["outcome"]) == ({"asr", "llm", "tts"}, "done")
    assert "diary" not in "".join(lines)


@pytest.mark.parametrize(("kind", "routes"), [("http_sequence", 1), ("grpc_sequence", 2)])
def test_a_triton_sequence_gets_one_line_for_all_of_its_chunks(server, lines, kind, routes):  # noqa: F811
    with server.ingress(request_log="json") as url:
        asyncio.run(getattr(Clients(url, server.grpc_of[url], pace=0), kind)())
    logged = entries(lines, routes)  # the second is the stream's own
    assert [each.get("heard_seconds") for each in logged if each.get("model")] == [12]
    assert {each["outcome"] for each in logged} == {"done"}


def inference(model="llm", rows=1, max_tokens=4):
    texts = {"name": "text_input", "datatype": "BYTES", "shape": [rows, 1]}
    limit = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1]}
    request = message("ModelInferRequest")(
        model_name=model,
        inputs=[
            texts | {"contents": {"bytes_contents": [b"my diary"] * rows}},
            limit | {"contents": {"int_contents": [max_tokens]}},
        ],
    )
    return request.SerializeToString()


@pytest.mark.parametrize("streams", [False, True])
def test_a_triton_inference_gets_one_line_however_it_ends(server, lines, streams):  # noqa: F811
    requests = inference(rows=3), inference(max_tokens=10**6), inference(model="lmm")
    with server.ingress(request_log="json") as url, grpc.insecure_channel(server.grpc_of[url]) as channel:
        if streams:
            list(channel.stream_stream(f"/{SERVICE.full_name}/ModelStreamInfer")(iter(requests)))
        else:
            for request in requests:
                with suppress(grpc.RpcError):
                    channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")(request)
    outcomes = [(each["outcome"], each.get("prompt_tokens")) for each in entries(lines, 3 + streams)]
    expected = [("done", 24), ("context_length_exceeded", None), ("unknown_model", None)]
    assert Counter(outcomes) == Counter(expected + [("done", None)] * streams)


def test_a_triton_sequence_that_expires_says_so(server, lines):  # noqa: F811
    inputs = [
        {"name": "WAV_DATA", "datatype": "FP32", "shape": [1, 160], "data": [0.0] * 160},
        {"name": "WAV_DATA_DIM", "datatype": "INT32", "shape": [1, 1], "data": [160]},
    ]
    start = {"parameters": {"sequence_id": 7, "sequence_start": True}, "inputs": inputs}
    with server.ingress(request_log="json", limits={"idle_seconds": 1}) as url:
        server.http.post(f"{url}/v2/models/asr/infer", json=start).raise_for_status()
        (line,) = entries(lines, 1)
    assert (line["job"], line["outcome"]) == ("7", "idle_timeout")


def test_a_client_cannot_forge_a_field_or_a_line(server, lines):  # noqa: F811
    server.http.post("/a%0Ab", headers={"x-request-id": 'a outcome="done' + "x" * 5000})
    (line,) = eventually(lambda: lines)
    assert line.startswith(r'id="a outcome=\"donex') and r'route="/a\nb"' in line and len(line) < 300


def test_the_usual_variables_send_spans_to_a_collector(server, monkeypatch):  # noqa: F811
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "voices")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with server.ingress() as url, Client(url) as client:
            client.speak("Hi.")
        collector.shutdown()
    (batch,) = received[0].resource_spans
    assert [span.name for span in batch.scope_spans[0].spans] == ["speak tts", "POST /v1/audio/speech"]
    assert "voices" in str(batch.resource)


def test_spans_are_off_by_default_and_an_unknown_exporter_is_named(monkeypatch):
    assert spans.provider_from_environment() is None
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(SetupError, match="zipkin"):
        spans.provider_from_environment()


@pytest.mark.parametrize(
    ("given", "taken"), [("café", "caf%C3%A9"), ("a\x01b", "a%01b"), ("x" * 127 + " y", "x" * 127)]
)
def test_an_id_is_made_fit_for_a_header_and_for_a_trailer(lines, given, taken):
    recorder = Recorder(Settings.read({"models": {"llm": {"task": "generate", "source": "a/b"}}}))
    with recorder.recording("GRPC", "ModelInfer", {"x-request-id": given}) as record:
        assert record.request_id == taken


def test_an_error_of_the_servers_own_is_logged_with_its_status(server, lines, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Settings, "text_model", lambda *_: 1 / 0)
    with server.ingress(request_log="json") as url:
        reply = httpx.post(f"{url}/v1/completions", json=DIARY, trust_env=False)
        (line,) = entries(lines, 1)
    assert (reply.status_code, line.get("status"), line["outcome"]) == (500, 500, "internal")
