"""`Client`, with a method for each thing that a server does."""

import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import httpx

from parley.client import audio_files, errors
from parley.client.address import Address, model_path
from parley.client.errors import ClientError
from parley.client.events import EventParser
from parley.client.live import LiveStream
from parley.client.replay_buffer import ReplayBuffer
from parley.client.types import (
    AudioFormat,
    Done,
    Encoding,
    Final,
    Message,
    Partial,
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


class Client:
    """A Parley server, by default at PARLEY_URL and with the key PARLEY_API_KEY. Threads may share it.

    `timeout` is the longest wait for the next part of a reply. Calls fail with `ClientError`.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, timeout: float | None = 600) -> None:
        self.address = Address.read(url, api_key)
        try:
            self._http = httpx.Client(
                headers=self.address.headers,
                timeout=httpx.Timeout(timeout, connect=10),
                limits=httpx.Limits(max_connections=None),
                trust_env=not self.address.local,
            )
        except (ImportError, ValueError) as error:
            raise ClientError("unreachable", f"The proxy that the environment names cannot be used: {error}") from None
        self._models: dict[Task, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def generate(
        self, prompt: str | Sequence[Message], *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Reply:
        """A string is continued as it stands, and a list of messages is answered."""
        with self._ask(prompt, model, options | {"max_tokens": max_tokens, "stream": False}) as response:
            choices = _choices(json.loads(response.read()))
        return Reply(choices[0].text, choices[0].finish_reason, [choice.text for choice in choices])

    def stream(
        self, prompt: str | Sequence[Message], *, max_tokens: int | None = 128, model: str | None = None, **options: Any
    ) -> Generator[str, None, str]:
        """The pieces of `generate(...).text` as they come. It returns `finish_reason`, and closing it cancels."""
        finish_reason = ""
        with self._ask(prompt, model, options | {"max_tokens": max_tokens, "stream": True}) as response:
            for choice in _streamed_choices(response):
                if choice.number != 0:
                    continue
                if choice.finish_reason:
                    finish_reason = choice.finish_reason
                if choice.text:
                    yield choice.text
        if not finish_reason:
            raise ClientError("unavailable", "The reply was cut short: send the request again.")
        return finish_reason

    def transcribe(
        self, audio: str | os.PathLike[str] | bytes | IO[bytes], *, model: str | None = None, **options: Any
    ) -> Transcript:
        """A whole recording in any common format."""
        form = {"model": model or self.model("transcribe"), "response_format": "verbose_json"}
        with ExitStack() as files:
            file = files.enter_context(Path(audio).open("rb")) if isinstance(audio, str | os.PathLike) else audio
            reply = self._json(
                "POST",
                "/v1/audio/transcriptions",
                data=form | {"timestamp_granularities": "word"} | options,
                files={"file": ("audio", file)},
            )
        words = [Word(each["word"], each["start"], each["end"], None, each.get("speaker")) for each in reply["words"]]
        segments = [
            Segment(each["text"], each["start"], each["end"], each.get("speaker")) for each in reply["segments"]
        ]
        return Transcript(reply["text"], reply["duration"], words, segments)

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
        sample_rate = usual_rate(encoding) if sample_rate is None else sample_rate
        if encoding not in SAMPLE_BYTES or min(sample_rate, channels, buffer_mb) <= 0:
            problem = f"encoding is one of {', '.join(SAMPLE_BYTES)}; sample_rate, channels and buffer_mb are above 0."
            raise ClientError("invalid_request", problem)
        buffer = ReplayBuffer(channels * SAMPLE_BYTES[encoding], sample_rate, int(buffer_mb * 2**20))
        query = options | {"sample_rate": sample_rate, "encoding": encoding, "channels": channels}
        stream = LiveStream(self.address, model or self.model("transcribe"), query, buffer, retries)
        return stream.events([audio] if isinstance(audio, bytes) else audio)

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
        audio = b"".join(self.speak_stream(text, voice=voice, format=format, model=model, **options))
        return audio_files.with_length(audio) if format == "wav" else audio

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
        if options.keys() & {"response_format", "stream_format"}:
            raise ClientError("invalid_request", "Give `format`, and not `response_format` or `stream_format`.")
        body = {"model": model or self.model("speak"), "input": text, "voice": voice, "response_format": format}
        with self._request("POST", "/v1/audio/speech", content=json.dumps(body | options)) as response:
            parts = response.iter_bytes()
            yield from audio_files.in_whole_samples(parts) if format == "pcm" else parts

    def voices(self) -> list[Voice]:
        listed = self._json("GET", "/v1/audio/voices")["voices"]
        return [Voice(name=each["name"], model=each["model"], aliases=each["aliases"]) for each in listed]

    def status(self) -> Status:
        status: Status = self._json("GET", "/v2/status")
        return status

    def ready(self) -> bool:
        """Whether every model answers."""
        try:
            with self._request("GET", "/v2/health/ready"):
                return True
        except ClientError:
            return False

    def models(self, task: Task) -> list[str]:
        """Every name that answers for this task, aliases included."""
        return [card["id"] for card in self._json("GET", "/v1/models")["data"] if card.get("task") == task]

    def model(self, task: Task) -> str:
        """The model that calls use by default: `llm`, `asr` or `tts`, or else the server's first for this task."""
        if task not in self._models:
            names = self.models(task)
            if not names:
                raise ClientError("unknown_model", f"The server has no model with `task: {task}`: configure one.")
            self._models[task] = USUAL_NAMES[task] if USUAL_NAMES[task] in names else names[0]
        return self._models[task]

    @contextmanager
    def _ask(
        self, prompt: str | Sequence[Message], model: str | None, options: dict[str, Any]
    ) -> Iterator[httpx.Response]:
        model = model or self.model("generate")
        if isinstance(prompt, str):
            route = "generate_stream" if options["stream"] else "generate"
            path = f"{model_path(model)}/{route}"
            body = {"text_input": prompt, "echo": False} | options
        else:
            path = "/v1/chat/completions"
            body = {"model": model, "messages": list(prompt), "n": options.get("beam_width")} | options
        with self._request("POST", path, content=json.dumps(body)) as response:
            yield response

    def _json(self, method: str, path: str, **request: Any) -> Any:
        with self._request(method, path, **request) as response:
            return json.loads(response.read())

    @contextmanager
    def _request(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        url = self.address.url
        try:
            with self._http.stream(method, url + path, **request) as response:
                if not response.is_success:
                    raise errors.refusal(url, response.status_code, response.read())
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL) as error:
            raise errors.unreachable(url, error) from error
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise errors.unreachable(url, "the reply is not JSON") from error
        except httpx.TimeoutException as error:
            raise ClientError("deadline_exceeded", f"{url} did not answer in time: see `parley status`.") from error
        except httpx.RequestError as error:
            raise ClientError("unavailable", f"The connection to {url} was lost ({error}): try again.") from error


class _Choice(NamedTuple):
    number: int
    text: str
    finish_reason: str


def _streamed_choices(response: httpx.Response) -> Iterator[_Choice]:
    parser = EventParser()
    for part in response.iter_bytes():
        for event in parser.read(part):
            yield from _choices(event)


def _choices(reply: dict[str, Any]) -> list[_Choice]:
    """From a reply or an event, on OpenAI's routes or on Triton's."""
    if "choices" in reply:
        return [_openai_choice(choice) for choice in reply["choices"]]
    texts = reply["text_output"]
    reasons = reply.get("finish_reason", "")
    if isinstance(texts, str):
        return [_Choice(reply.get("sequence_index", 0), texts, reasons)]
    return [_Choice(number, text, reasons[number]) for number, text in enumerate(texts)]


def _openai_choice(choice: dict[str, Any]) -> _Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return _Choice(choice["index"], message.get("content") or "", choice["finish_reason"])
