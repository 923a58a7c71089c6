"""Text generation, streaming speech recognition and text to speech on the same accelerators, with Ray Serve."""

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from parley.client import (
        AsyncClient,
        Client,
        ClientError,
        Done,
        Final,
        Message,
        Partial,
        Reply,
        Segment,
        Status,
        Transcript,
        Usage,
        Word,
    )
else:

    def __getattr__(name: str) -> object:
        """On first use, because `parley --help` and every process of Ray's import this package too."""
        if name not in __all__:
            raise AttributeError(f"module 'parley' has no attribute {name!r}")
        return getattr(import_module("parley.client"), name)
