"""`/v1/realtime` and its client secrets."""

import asyncio
import contextlib
import time
from typing import Any, NoReturn

from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect
from pydantic import BaseModel

from parley.app.api.openai.realtime.events import described_error
from parley.app.api.openai.realtime.options import Setup
from parley.app.api.openai.realtime.outbox import Outbox, encode
from parley.app.api.openai.realtime.requests import SecretRequest
from parley.app.api.openai.realtime.session import Session
from parley.app.api.openai.replies import OpenAIError
from parley.app.conversation.items import new_id
from parley.app.conversation.services import Services
from parley.app.http import openapi
from parley.app.http.bodies import Bodies, parse_json
from parley.app.http.client_secrets import ClientSecrets, Grant
from parley.app.http.frames import MAX_KEYS, close_with_reason, receive_frame
from parley.app.http.gate import NotReadingError, granted_session, tenant
from parley.app.options import bounded_json
from parley.app.options.speech_refusals import unsupported
from parley.app.options.validation import invalid, parse
from parley.app.settings import Limits
from parley.app.tracing.record import note_outcome
from parley.engines.runtime.concurrency import first_of
from parley.engines.types import Code, Failure, ParleyError, report

MAX_WAITING = 64 << 20  # characters of events that wait behind one which takes its time, as a commit does in a failover
EVENT_COST = 64  # in characters, so that empty ones count too


class Secret(BaseModel):
    value: str
    expires_at: int
    session: dict[str, Any]


def routes(services: Services, bodies: Bodies, secrets: ClientSecrets) -> APIRouter:
    router = APIRouter(prefix="/v1/realtime", tags=["OpenAI"])

    @router.post("/client_secrets", **openapi.operation(SecretRequest, {"session": {}}, Secret, OpenAIError))
    async def create_client_secret(http: Request) -> Secret:
        """A short-lived secret that opens `/v1/realtime` and nothing else, for a browser."""
        asked = parse(SecretRequest, parse_json(await bodies.read(http) or b"{}"))
        setup = Setup.of(services.settings, tenant(http), asked.session)
        expires_at = int(time.time()) + asked.expires_after.seconds
        value = secrets.make(Grant(tenant(http), expires_at, asked.session))
        return Secret(value=value, expires_at=expires_at, session=setup.described(new_id("sess"), expires_at))

    @router.websocket("")
    async def converse(websocket: WebSocket) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await websocket.accept()
            outbox = Outbox(websocket)
            try:
                failure = await _attend(websocket, services, outbox)
            except (WebSocketDisconnect, asyncio.CancelledError):  # Serve cancels the task when the client leaves
                note_outcome("done")  # a conversation has no other good ending
                raise
            except NotReadingError:
                raise
            except Exception as error:
                failure = report("a conversation", error)
            note_outcome(failure.code)
            await outbox.flush()
            code = "session_expired" if failure.code == Code.DEADLINE_EXCEEDED else None
            await websocket.send_text(encode("error", error=described_error(failure, code)))
            await close_with_reason(websocket, failure)

    return router


async def _attend(websocket: WebSocket, services: Services, outbox: Outbox) -> Failure:
    """Until the client leaves, or for the reason that is returned."""
    setup = Setup.of(services.settings, tenant(websocket), _opening(websocket))
    limits = services.settings.limits
    model = setup.manners.order.model if setup.manners.order else setup.manners.listening.request.model
    with services.place(setup.tenant, model), contextlib.closing(Session(services, setup, outbox)) as session:
        inbox = _Inbox(websocket, limits)
        return await first_of(_failure(outbox, limits), inbox.fill(), _obey(session, inbox), outbox.send_for_ever())


def _opening(websocket: WebSocket) -> dict[str, Any]:
    """The session's first settings, from its client secret and its URL."""
    query = websocket.query_params
    if "call_id" in query:
        raise unsupported("call_id", "joining a call")
    for key in query.keys() & {"redact", "numerals", "smart_format"}:
        raise invalid(f"{key}: give it in the session, under audio.input.transcription.")
    if query.get("intent", "transcription") != "transcription":
        raise invalid("intent: the only one is `transcription`.")
    asked = {"type": query.get("intent"), "model": query.get("model")}
    return {key: value for key, value in asked.items() if value} | granted_session(websocket)


async def _failure(outbox: Outbox, limits: Limits) -> Failure:
    seconds = limits.conversation_seconds
    await asyncio.wait([outbox.failure], timeout=seconds)
    outbox.fail(Failure(Code.DEADLINE_EXCEEDED, f"The session has lasted its limit of {seconds:g} s."))
    return outbox.failure.result()


class _Inbox:
    """The socket is read at all times, since Serve's own queue has no bound."""

    def __init__(self, websocket: WebSocket, limits: Limits) -> None:
        self._websocket = websocket
        self._max_mb = limits.frame_mb
        self._frames = asyncio.Queue[str | bytes]()
        self._size = 0

    async def fill(self) -> NoReturn:
        while True:
            frame = await receive_frame(self._websocket)
            self._size += len(frame) + EVENT_COST
            if self._size > MAX_WAITING:
                raise ParleyError(Code.TOO_LARGE, f"Over {MAX_WAITING >> 20} MiB of events are waiting their turn.")
            self._frames.put_nowait(frame)

    async def next_event(self) -> dict[str, Any]:
        """Raises ParleyError for a frame that is none."""
        await asyncio.sleep(0)  # or a client that is far ahead would hold up all others
        frame = await self._frames.get()
        self._size -= len(frame) + EVENT_COST
        if isinstance(frame, bytes):
            raise invalid("Events are text frames. Audio goes in `input_audio_buffer.append`, as base64.")
        if len(frame) > self._max_mb * 2**20:
            raise ParleyError(Code.TOO_LARGE, f"An event of {len(frame)} characters is over {self._max_mb:g} MiB.")
        event = bounded_json.loads(frame.encode(), "The event")
        if not isinstance(event, dict) or len(event) > MAX_KEYS:
            raise invalid(f"An event is a JSON object, with {MAX_KEYS} keys at most.")
        return event


async def _obey(session: Session, inbox: _Inbox) -> NoReturn:
    await session.admit()
    while True:
        try:
            event = await inbox.next_event()
        except ParleyError as error:
            session.refuse(error)
        else:
            await session.obey(event)
