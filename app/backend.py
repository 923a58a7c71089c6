"""All that the front knows about the rest of the deployment."""

from typing import Protocol

from engines.speech.types import SpeechEvent, SpeechInput, SpeechRequest
from engines.text.types import Output, TextRequest
from engines.types import Failure, WorkerStatus

Key = tuple[str, str]  # a model and a correlation ID


class Call(Protocol):
    """One admitted request or sequence."""

    async def receive(self) -> Output | SpeechEvent | Failure:
        """The next event. Exactly one of them is an ending, and it is the last."""

    def send(self, message: SpeechInput) -> None: ...

    def close(self) -> None:
        """Cancel the work, unless it has ended. Every call must be closed."""


class Backend(Protocol):
    async def open(self, request: TextRequest | SpeechRequest) -> Call:
        """Raises ParleyError if no worker admits it."""

    async def status(self) -> list[WorkerStatus]:
        """Of every worker that answers and is healthy."""


class Directory(Protocol):
    """Keeps a correlation ID to one ingress at a time."""

    async def claim(self, key: Key) -> bool: ...

    def release(self, key: Key) -> None: ...
