"""`Client`: the methods of `AsyncClient`, as calls that block."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, Self

from parley.client.asynchronous import AsyncClient
from parley.client.audio_files import rewindable
from parley.client.portal import clean_up, iterate, run
from parley.client.types import (
    AudioFormat,
    Done,
    Encoding,
    Final,
    Partial,
    Prompt,
    Recording,
    Reply,
    Segment,
    Status,
    Task,
    Transcript,
    Voice,
)


class Client:
    """A Parley server, by default at PARLEY_URL and with the key PARLEY_API_KEY. Threads may share it.

    `timeout` is the longest wait for the next part of a reply, and `max_wait` the longest for room on a full server.
    Calls fail with `ClientError`. It can be pickled, key included.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float | None = 600, max_wait: float = 60
    ) -> None:
        self._client = AsyncClient(url, api_key, timeout, max_wait)
        self.address = self._client.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        clean_up(self._client.close())

    def generate(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Reply:
        """A string is continued as it stands, and a list of messages is answered."""
        return run(self._client.generate(prompt, max_tokens=max_tokens, model=model, **options))

    def generate_stream(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Generator[str | Reply, None, None]:
        """The pieces of `generate(...).text` as they come, and then the whole `Reply`. Closing it cancels."""
        return iterate(self._client.generate_stream(prompt, max_tokens=max_tokens, model=model, **options))

    def stream(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Generator[str, None, str]:
        """The pieces alone. It returns `finish_reason`."""
        with closing(self.generate_stream(prompt, max_tokens=max_tokens, model=model, **options)) as events:
            while isinstance(event := next(events), str):
                yield event
        return event.finish_reason

    def transcribe(self, audio: Recording, *, model: str | None = None, **options: Any) -> Transcript:
        """A whole recording in any common format."""
        with rewindable(audio) as file:  # on this thread, where Ctrl-C can interrupt a pipe's read
            return run(self._client.transcribe(file, model=model, **options))

    def transcribe_stream(
        self, audio: Recording, *, model: str | None = None, **options: Any
    ) -> Generator[Segment, None, None]:
        """The `segments` of `transcribe(...)` as they come. Closing it cancels."""
        with rewindable(audio) as file:
            yield from iterate(self._client.transcribe_stream(file, model=model, **options))

    def live(
        self,
        audio: Iterable[bytes] | bytes,
        *,
        sample_rate: int | None = None,
        encoding: Encoding = "pcm_s16le",
        channels: int = 1,
        model: str | None = None,
        retries: int = 8,
        buffer_mb: float = 64,
        **options: Any,
    ) -> Generator[Partial | Final | Done, None, None]:
        """Partials and finals while another thread reads `audio`, then `Done`. It resumes if the connection is lost."""
        options |= {"sample_rate": sample_rate, "encoding": encoding, "channels": channels}
        return iterate(self._client.live(audio, model=model, retries=retries, buffer_mb=buffer_mb, **options))

    def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        format: AudioFormat = "wav",
        model: str | None = None,
        **options: Any,
    ) -> bytes:
        """A whole audio file."""
        return run(self._client.speak(text, voice=voice, format=format, model=model, **options))

    def speak_stream(
        self,
        text: str,
        *,
        voice: str | None = None,
        format: AudioFormat = "pcm",
        model: str | None = None,
        **options: Any,
    ) -> Generator[bytes, None, None]:
        """The audio as it is made, and `pcm` in whole samples. Closing it cancels."""
        return iterate(self._client.speak_stream(text, voice=voice, format=format, model=model, **options))

    def voices(self) -> list[Voice]:
        return run(self._client.voices())

    def status(self) -> Status:
        return run(self._client.status())

    def ready(self) -> bool:
        """Whether every model answers."""
        return run(self._client.ready())

    def models(self, task: Task) -> list[str]:
        """Every name that answers for this task, aliases included."""
        return run(self._client.models(task))

    def model(self, task: Task) -> str:
        """The model that calls use by default: `llm`, `asr` or `tts`, or else the server's first for this task."""
        return run(self._client.model(task))
