"""The Python client. It needs only httpx and websockets, so it can live in a project that has an `app` of its own."""

from parley.client.asynchronous import AsyncClient
from parley.client.blocking import Client
from parley.client.errors import ClientError
from parley.client.types import Done, Final, Message, Partial, Reply, Segment, Status, Transcript, Usage, Word

__all__ = [
    "AsyncClient",
    "Client",
    "ClientError",
    "Done",
    "Final",
    "Message",
    "Partial",
    "Reply",
    "Segment",
    "Status",
    "Transcript",
    "Usage",
    "Word",
]
