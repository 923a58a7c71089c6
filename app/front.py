"""Puts the routes and the gRPC service together."""

from importlib.metadata import version

import grpc
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app import health, stream
from app.backend import Backend, Directory
from app.http import status_of
from app.openai import replies as openai_replies
from app.openai import routes as openai
from app.sequences import Sequences
from app.settings import Settings
from app.triton import generate, rest, rpc
from app.triton.service import Service
from engines.types import Code, Failure, ParleyError


class Front:
    def __init__(self, settings: Settings, backend: Backend, directory: Directory) -> None:
        sequences = Sequences(backend, directory, settings.limits)
        self._settings, self._triton = settings, Service(settings, backend, directory, sequences)
        self._grpc: grpc.aio.Server | None = None
        self.http = _new_app()
        self.http.include_router(health.routes(settings, backend))
        self.http.include_router(generate.routes(settings, backend, self._triton.statistics))
        self.http.include_router(openai.routes(settings, backend))
        self.http.include_router(stream.routes(settings, sequences))
        self.http.include_router(rest.routes(self._triton))

    async def start_grpc(self) -> int:
        """Returns the port."""
        self._grpc, port = await rpc.listen(self._triton, self._settings.grpc.host, self._settings.grpc.port)
        return port

    async def close(self) -> None:
        if self._grpc:
            await self._grpc.stop(None)


def _new_app() -> FastAPI:
    app = FastAPI(
        title="Parley",
        version=version("parley-serve"),
        description="Text generation and streaming speech recognition. Speech is a websocket, "
        "`/v2/models/{model}/stream`, which OpenAPI cannot describe: see `docs/speech.md`.",
        redoc_url=None,
    )

    @app.exception_handler(ParleyError)
    async def refused(http: Request, error: ParleyError) -> Response:
        status = status_of(error.failure)
        return _error(http, error.failure, status, {"Retry-After": "1"} if status in (429, 503) else None)

    @app.exception_handler(HTTPException)
    async def misrouted(http: Request, error: HTTPException) -> Response:
        return _error(http, Failure(Code.INVALID_REQUEST, error.detail), error.status_code, dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def left(_http: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    return app


def _error(http: Request, failure: Failure, status: int, headers: dict[str, str] | None) -> Response:
    protocol = openai_replies if http.scope["path"].startswith("/v1/") else generate
    return JSONResponse(protocol.error_body(failure), status, headers)
