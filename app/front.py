"""Puts the routes and the gRPC service together, and takes them down in order."""

import asyncio
import socket
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import grpc
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Receive, Scope, Send

from parley.app.api import health
from parley.app.api.deepgram import errors as deepgram_errors
from parley.app.api.deepgram import recordings, speak
from parley.app.api.deepgram import websocket as deepgram
from parley.app.api.native import websocket as native
from parley.app.api.openai import replies as openai_replies
from parley.app.api.openai import routes as openai
from parley.app.api.openai import speech, tokens, transcriptions
from parley.app.api.openai.realtime import routes as realtime
from parley.app.api.triton import rest, rpc
from parley.app.api.triton.calls import Calls
from parley.app.api.triton.service import Service
from parley.app.api.triton.trtllm import generate
from parley.app.api.web import page
from parley.app.backend import Workers
from parley.app.conversation.services import Services
from parley.app.directory import Directory
from parley.app.door import Door
from parley.app.http.access import Access
from parley.app.http.allowance import Allowance
from parley.app.http.bodies import Bodies
from parley.app.http.connections import Connections
from parley.app.http.gate import Gate, SourceCheck, route_path, tenant
from parley.app.http.recording import Recording
from parley.app.http.statuses import status_of
from parley.app.http.turns import Turns
from parley.app.jobs.admission import STOPPING, Jobs
from parley.app.metrics.ingress import Metrics
from parley.app.metrics.scrape import Scrape
from parley.app.options.validation import shown
from parley.app.settings import Settings
from parley.app.speech.decoders import Decoders
from parley.app.speech.sequences import Sequences
from parley.app.speech.sockets import Sockets
from parley.app.speech.syntheses import Syntheses
from parley.app.tracing.record import note_outcome
from parley.app.tracing.recorder import Recorder
from parley.engines.types import Code, Failure, ParleyError, SetupError

STOPPING_SECONDS = 15  # Serve waits for 30


class Front:
    def __init__(self, settings: Settings, workers: Workers, directory: Directory, behind_serve: bool = False) -> None:
        self._recorder = Recorder(settings)
        metrics = Metrics()
        for model in settings.models:
            metrics.declare(model)
        self._settings = settings
        self._access = Access(settings, metrics)
        connections = Connections(settings, self._access)
        allowance = Allowance(settings)
        turns = Turns()
        self._calls = Calls(self._access, connections, allowance, turns, settings.limits, self._recorder)
        jobs = Jobs(settings, workers, directory, metrics)
        self._jobs = jobs
        sequences = Sequences(settings, jobs, directory, metrics)
        self._sequences = sequences
        self._syntheses = Syntheses(jobs)
        self._triton = Service(settings, workers, jobs, directory, sequences)
        self._scrape = Scrape(settings, workers, directory, metrics, sequences.measure)
        self._grpc: grpc.aio.Server | None = None
        self._metrics_server: uvicorn.Server | None = None
        self._serving_metrics: asyncio.Task[None] | None = None
        self._draining: asyncio.Task[None] | None = None

        bodies = Bodies(settings.limits, connections, allowance, turns)
        decoders = Decoders(settings)
        sockets = Sockets(sequences, decoders, settings.limits)
        guards = [Middleware(Recording, self._recorder, behind_serve), *_guards(settings, self._access, connections)]
        self.door = Door(settings, jobs, metrics, guards, _refusal)
        self.http = _new_app(guards)
        self.http.include_router(health.routes(settings, workers))
        self.http.include_router(page.routes())
        self.http.include_router(self._scrape.routes(tenant))
        self.http.include_router(generate.routes(settings, bodies, jobs, self._triton.statistics))
        self.http.include_router(openai.routes(settings, bodies, jobs, workers))
        self.http.include_router(tokens.routes(settings, bodies, jobs))
        self.http.include_router(transcriptions.routes(settings, sequences, decoders))
        self.http.include_router(speech.routes(settings, bodies, self._syntheses))
        self.http.include_router(speak.routes(settings, bodies, self._syntheses))
        services = Services(settings, jobs, sequences, self._syntheses, metrics)
        self.http.include_router(realtime.routes(services, bodies, self._access.client_secrets))
        self.http.include_router(native.routes(settings, sockets))
        self.http.include_router(deepgram.routes(settings, sockets))
        self.http.include_router(recordings.routes(settings, sequences, decoders))
        self.http.include_router(rest.routes(self._triton, bodies))

    async def listen(self) -> int:
        """On the ports that are not Serve's. Returns gRPC's."""
        metrics = self._settings.metrics
        if metrics.port:
            family = socket.AF_INET6 if ":" in metrics.host else socket.AF_INET
            try:
                listener = socket.create_server((metrics.host, metrics.port), family=family, reuse_port=True)
            except OSError as error:
                raise SetupError(f"metrics: cannot listen on {metrics.host}:{metrics.port}: {error}.") from None
            app = FastAPI(openapi_url=None)
            app.include_router(self._scrape.routes(lambda _request: None))
            app.add_middleware(SourceCheck, self._access, _refusal)
            config = uvicorn.Config(app, lifespan="off", access_log=False, log_config=None)
            self._metrics_server = uvicorn.Server(config)
            self._serving_metrics = asyncio.create_task(self._metrics_server.serve([listener]))
        self._grpc, port = await rpc.listen(self._triton, self._calls)
        return port

    def drain(self) -> asyncio.Task[None]:
        """Another ingress takes over. The task ends once the connections and sequences that are here have."""
        self._draining = self._draining or asyncio.create_task(self._drain())
        return self._draining

    async def stop(self) -> None:
        """Nobody takes over. Audio so far gets its finals, and text some time to end."""
        self._jobs.stopping = True
        self._sequences.end_all(STOPPING)
        self._syntheses.end_all(STOPPING)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._jobs.at_rest(), STOPPING_SECONDS)
        self._jobs.fail_all(STOPPING)
        if self._grpc:
            await self._grpc.stop(1)
        await self.drain()

    async def leave(self) -> None:
        """The last step of an ingress, however it ends."""
        await self.drain()
        await self._scrape.hand_on_usage()
        await self._recorder.close()

    async def _drain(self) -> None:
        if self._metrics_server:
            self._metrics_server.should_exit = True
        if self._grpc:
            await self._grpc.stop(self._settings.ingress.drain_seconds)
        await self._jobs.at_rest()
        if self._serving_metrics:
            await self._serving_metrics


def _guards(settings: Settings, access: Access, connections: Connections) -> list[Middleware]:
    """Outermost first."""
    guards = [Middleware(SourceCheck, access, _refusal)]
    if origins := settings.allowed_origins:
        anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        guards.append(Middleware(CORSMiddleware, origins, allow_private_network=True, **anything))  # type: ignore[arg-type]
    guards.append(Middleware(Gate, access, connections, settings.limits, _refusal, page.FILES))
    return guards


def _new_app(guards: list[Middleware]) -> FastAPI:
    app = FastAPI(
        title="Parley",
        version=version("parley-serve"),
        description="Text generation, speech recognition and text to speech. Live speech is a websocket, "
        "`/v2/models/{model}/stream`, which OpenAPI cannot describe: see `docs/speech.md`.",
        docs_url=None,  # `page` serves it, with no CDN
        redoc_url=None,
        middleware=guards,
    )

    @app.exception_handler(ParleyError)
    async def refused(http: Request, error: ParleyError) -> Response:
        return _refusal(http.scope, error.failure)

    @app.exception_handler(HTTPException)
    async def misrouted(http: HTTPConnection, error: HTTPException) -> Response:
        failure = Failure(Code.INVALID_REQUEST, error.detail)
        return _error(http.scope, failure, error.status_code, dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def left(_http: Request, _error: ClientDisconnect) -> Response:
        note_outcome("cancelled")
        return Response(status_code=499)

    async def not_found(scope: Scope, _receive: Receive, _send: Send) -> None:
        """Starlette would refuse a websocket with 403, which reads as a bad key."""
        kind = "websocket" if scope["type"] == "websocket" else "route"
        raise HTTPException(404, f"Not Found: there is no {kind} at {shown(route_path(scope))}.")

    app.router.default = not_found
    return app


def _refusal(scope: Scope, failure: Failure) -> Response:
    status = status_of(failure)
    retry = {"Retry-After": str(failure.retry_seconds)}
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: retry, 503: retry}
    return _error(scope, failure, status, headers.get(status))


def _error(scope: Scope, failure: Failure, status: int, headers: dict[str, str] | None) -> Response:
    note_outcome(failure.code)
    return JSONResponse(_error_body(route_path(scope), failure), status, headers)


def _error_body(path: str, failure: Failure) -> dict[str, Any]:
    if path in ("/v1/speak", "/v1/listen"):
        return deepgram_errors.error_body(failure)
    is_openais = path.startswith("/v1/") or path in ("/tokenize", "/detokenize")
    return openai_replies.error_body(failure) if is_openais else generate.error_body(failure)
