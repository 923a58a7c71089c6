"""The Python client. It needs only httpx and websockets, so it can live in a project that has an `app` of its own."""

from parley.client.client import Client
from parley.client.errors import ClientError
from parley.client.types import Done, Final, Message, Partial, Reply, Segment, Status, Transcript, Word

__all__ = [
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
    "Word",
]
