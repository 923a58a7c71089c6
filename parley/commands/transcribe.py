"""`parley transcribe`."""

import asyncio
import json
import sys
import time
from pathlib import Path
from urllib.parse import quote, urlencode

import soundfile
from websockets import ConnectionClosed, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from parley.commands import CommandError


def transcribe(path: Path, url: str, model: str, live: bool) -> None:
    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as audio:
            asyncio.run(_stream(audio, url, model, live))
    except soundfile.LibsndfileError as error:
        raise CommandError(f"{path} cannot be read as WAV, FLAC, AIFF, Ogg or MP3: {error.error_string}") from None
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}.") from None


async def _stream(audio: soundfile.SoundFile, url: str, model: str, live: bool) -> None:
    query = urlencode({"sample_rate": audio.samplerate, "encoding": "pcm_f32le", "partials": live})
    address = f"{url.rstrip('/').replace('http', 'ws', 1)}/v2/models/{quote(model)}/stream?{query}"
    try:
        socket = await connect(address, compression=None, max_size=None)
    except (OSError, WebSocketException) as error:
        raise CommandError(f"no Parley server answers at {url} ({error}). Start one with `parley serve`.") from None
    async with socket:
        await asyncio.gather(_send(socket, audio, live), _show(socket))


async def _send(socket: ClientConnection, audio: soundfile.SoundFile, live: bool) -> None:
    began, sent = time.monotonic(), 0
    try:
        while len(block := audio.read(audio.samplerate // 10, dtype="float32", always_2d=True)):
            sent += len(block)
            await asyncio.sleep(began + sent / audio.samplerate - time.monotonic() if live else 0)
            await socket.send(block.mean(axis=1).astype("<f4").tobytes())
        await socket.send(json.dumps({"type": "end"}))
    except ConnectionClosed:
        pass  # `_show` has the reason


async def _show(socket: ClientConnection) -> None:
    try:
        while (message := json.loads(await socket.recv()))["type"] != "done":
            if message["type"] == "partial":
                print(f"… {message['text']}", file=sys.stderr)
            elif message["type"] == "final":
                print(message["text"], flush=True)
            elif message["type"] == "error":
                raise CommandError(message["message"])
    except ConnectionClosed as error:
        raise CommandError(f"the server closed the connection before the transcript was complete ({error}).") from None
