"""`AsyncClient`, with a method for each thing that a server does."""

import json
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Self

import httpx

from parley.client import audio_files
from parley.client.address import Address, model_path
from parley.client.connection import Connection
from parley.client.errors import ClientError
from parley.client.events import events_of
from parley.client.live import LiveStream
from parley.client.replay_buffer import ReplayBuffer
from parley.client.replies import ReplyReader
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
    Word,
    usual_rate,
)

USUAL_NAMES: dict[Task, str] = {"generate": "llm", "transcribe": "asr", "speak": "tts"}
SAMPLE_BYTES: dict[Encoding, int] = {"pcm_s16le": 2, "pcm_f32le": 4, "mulaw": 1, "alaw": 1}
TRANSCRIPTIONS = "/v1/audio/transcriptions"


class AsyncClient:
    """A Parley server, by default at PARLEY_URL and with the key PARLEY_API_KEY. It can be pickled, key included.

    `timeout` is the longest wait for the next part of a reply, and `max_wait` the longest for room on a full server.
    Calls fail with `ClientError`.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float | None = 600, max_wait: float = 60
    ) -> None:
        self._attach(Connection(Address.read(url, api_key), timeout, max_wait))

    @classmethod
    def over(cls, connection: Connection) -> Self:
        client = cls.__new__(cls)
        client._attach(connection)
        return client

    def _attach(self, connection: Connection) -> None:
        self.address = connection.address
        self._connection = connection
        self._models: dict[Task, str] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.aclose()

    async def generate(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Reply:
        """A string is continued as it stands, and a list of messages is answered."""
        model = model or await self.model("generate")
        reader = ReplyReader()
        async with self._ask(prompt, model, options | {"max_tokens": max_tokens, "stream": False}) as response:
            reader.read(json.loads(await response.aread()))
        return reader.reply()

    async def generate_stream(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> AsyncGenerator[str | Reply]:
        """The pieces of `generate(...).text` as they come, and then the whole `Reply`. Closing it cancels."""
        model = model or await self.model("generate")
        reader = ReplyReader()
        async with self._ask(prompt, model, options | {"max_tokens": max_tokens, "stream": True}) as response:
            async for event in events_of(response):
                if piece := reader.read(event):
                    yield piece
        yield reader.reply()

    async def stream(
        self, prompt: Prompt, *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> AsyncGenerator[str]:
        """The pieces alone."""
        async with aclosing(self.generate_stream(prompt, max_tokens=max_tokens, model=model, **options)) as events:
            async for event in events:
                if isinstance(event, str):
                    yield event

    async def transcribe(self, audio: Recording, *, model: str | None = None, **options: Any) -> Transcript:
        """A whole recording in any common format."""
        model = model or await self.model("transcribe")
        form = {"model": model, "response_format": "verbose_json", "timestamp_granularities": "word"} | options
        async with audio_files.rewindable_in_thread(audio) as file:
            reply = await self._connection.json(
                "POST", TRANSCRIPTIONS, model, data=form, files={"file": ("audio", file)}
            )
        words = [Word(each["word"], each["start"], each["end"], None, each.get("speaker")) for each in reply["words"]]
        segments = [_segment(each["text"], each) for each in reply["segments"]]
        return Transcript(reply["text"], reply["duration"], words, segments)

    async def transcribe_stream(
        self, audio: Recording, *, model: str | None = None, **options: Any
    ) -> AsyncGenerator[Segment]:
        """The `segments` of `transcribe(...)` as they come. Closing it cancels."""
        model = model or await self.model("transcribe")
        shape = "diarized_json" if options.get("diarize") else "json"
        form = {
            "model": model,
            "response_format": shape,
            "timestamp_granularities": "segment",
            "stream": True,
        } | options
        async with (
            audio_files.rewindable_in_thread(audio) as file,
            self._connection.request(
                "POST", TRANSCRIPTIONS, model, data=form, files={"file": ("audio", file)}
            ) as reply,
        ):
            async for event in events_of(reply):
                if event["type"] == "transcript.text.delta":
                    yield _segment(event["delta"].removeprefix(" "), event)

    async def live(
        self,
        audio: AsyncIterable[bytes] | Iterable[bytes] | bytes,
        *,
        sample_rate: int | None = None,
        encoding: Encoding = "pcm_s16le",
        channels: int = 1,
        model: str | None = None,
        retries: int = 8,
        buffer_mb: float = 64,
        **options: Any,
    ) -> AsyncGenerator[Partial | Final | Done]:
        """Partials and finals while `audio` is being read, then `Done`. It resumes if the connection is lost."""
        sample_rate = usual_rate(encoding) if sample_rate is None else sample_rate
        if encoding not in SAMPLE_BYTES or min(sample_rate, channels, buffer_mb) <= 0:
            problem = f"encoding is one of {', '.join(SAMPLE_BYTES)}; sample_rate, channels and buffer_mb are above 0."
            raise ClientError("invalid_request", problem)
        buffer = ReplayBuffer(channels * SAMPLE_BYTES[encoding], sample_rate, int(buffer_mb * 2**20))
        query = options | {"sample_rate": sample_rate, "encoding": encoding, "channels": channels}
        stream = LiveStream(self.address, model or await self.model("transcribe"), query, buffer, retries)
        async with aclosing(stream.events([audio] if isinstance(audio, bytes) else audio)) as events:
            async for event in events:
                yield event

    async def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        format: AudioFormat = "wav",
        model: str | None = None,
        **options: Any,
    ) -> bytes:
        """A whole audio file."""
        parts = self.speak_stream(text, voice=voice, format=format, model=model, **options)
        audio = b"".join([part async for part in parts])
        return audio_files.with_length(audio) if format == "wav" else audio

    async def speak_stream(
        self,
        text: str,
        *,
        voice: str | None = None,
        format: AudioFormat = "pcm",
        model: str | None = None,
        **options: Any,
    ) -> AsyncGenerator[bytes]:
        """The audio as it is made, and `pcm` in whole samples. Closing it cancels."""
        if options.keys() & {"response_format", "stream_format"}:
            raise ClientError("invalid_request", "Give `format`, and not `response_format` or `stream_format`.")
        model = model or await self.model("speak")
        body = {"model": model, "input": text, "voice": voice, "response_format": format} | options
        async with self._connection.request("POST", "/v1/audio/speech", model, content=json.dumps(body)) as response:
            parts = response.aiter_bytes()
            async for part in audio_files.in_whole_samples(parts) if format == "pcm" else parts:
                yield part

    async def voices(self) -> list[Voice]:
        listed = (await self._connection.json("GET", "/v1/audio/voices"))["voices"]
        return [Voice(name=each["name"], model=each["model"], aliases=each["aliases"]) for each in listed]

    async def status(self) -> Status:
        status: Status = await self._connection.json("GET", "/v2/status")
        return status

    async def ready(self) -> bool:
        """Whether every model answers."""
        try:
            async with self._connection.request("GET", "/v2/health/ready"):
                return True
        except ClientError:
            return False

    async def models(self, task: Task) -> list[str]:
        """Every name that answers for this task, aliases included."""
        cards = (await self._connection.json("GET", "/v1/models"))["data"]
        return [card["id"] for card in cards if card.get("task") == task]

    async def model(self, task: Task) -> str:
        """The model that calls use by default: `llm`, `asr` or `tts`, or else the server's first for this task."""
        if task not in self._models:
            names = await self.models(task)
            if not names:
                problem = f"The server has no model with `task: {task}`, or none that this key may use."
                raise ClientError("unknown_model", problem)
            self._models[task] = USUAL_NAMES[task] if USUAL_NAMES[task] in names else names[0]
        return self._models[task]

    def _ask(self, prompt: Prompt, model: str, options: dict[str, Any]) -> AbstractAsyncContextManager[httpx.Response]:
        if isinstance(prompt, str):
            route = "generate_stream" if options["stream"] else "generate"
            path = f"{model_path(model)}/{route}"
            body = {"text_input": prompt, "echo": False} | options
            body |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
        else:
            path = "/v1/chat/completions"
            body = {"model": model, "messages": list(prompt), "n": options.get("beam_width")} | options
            body |= {"stream_options": {"include_usage": True}}
        return self._connection.request("POST", path, model, content=json.dumps(body))


def _segment(text: str, about: dict[str, Any]) -> Segment:
    return Segment(text, about["start"], about["end"], about.get("speaker"))
