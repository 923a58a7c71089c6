"""A railway's enquiry line, which can be interrupted. It needs `pip install openai`. See docs/voice-agent.md.

arecord -q -t raw -f S16_LE -r 24000 | python examples/microphone_agent.py | aplay -q -t raw -f S16_LE -r 24000
"""

import base64
import json
import os
import sys
import threading
import time

from openai import OpenAI
from openai.resources.realtime.realtime import RealtimeConnection
from openai.types.realtime import RealtimeSessionCreateRequestParam

TICK_SECONDS = 0.04
TICK_BYTES = 1920  # of 16-bit samples at 24 kHz
DEPARTURES = {"Oslo": "9:15", "Bergen": "11:40"}
SESSION: RealtimeSessionCreateRequestParam = {
    "type": "realtime",
    "instructions": "You answer a railway's telephone. Reply in one sentence.",
    "max_output_tokens": 120,
    "audio": {"input": {"transcription": {"model": "asr"}}},
    "tools": [
        {
            "type": "function",
            "name": "next_train",
            "description": "When the next train to a city leaves",
            "parameters": {"type": "object", "properties": {"city": {"enum": list(DEPARTURES)}}, "required": ["city"]},
        }
    ],
    "tool_choice": "required",  # the default model is too small to choose a tool by itself
    "parallel_tool_calls": False,
}


class Loudspeaker:
    """Writes at the pace of speech, so that what has not been played yet can still be dropped."""

    def __init__(self) -> None:
        self._waiting = bytearray()
        self._lock = threading.Lock()
        threading.Thread(target=self._play, daemon=True).start()

    def add(self, audio: bytes) -> None:
        with self._lock:
            self._waiting += audio

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _play(self) -> None:
        due = time.monotonic()
        while True:
            with self._lock:
                audio = self._waiting[:TICK_BYTES]
                del self._waiting[:TICK_BYTES]
            os.write(sys.stdout.fileno(), audio.ljust(TICK_BYTES, b"\0"))
            due += TICK_SECONDS
            time.sleep(max(0, due - time.monotonic()))


def listen(connection: RealtimeConnection) -> None:
    while audio := os.read(sys.stdin.fileno(), TICK_BYTES):
        connection.input_audio_buffer.append(audio=base64.b64encode(audio).decode())
    connection.close()


def call_tool(connection: RealtimeConnection, call_id: str, arguments: str) -> None:
    city = json.loads(arguments)["city"]
    result = f"The next train to {city} leaves at {DEPARTURES[city]}."
    print("Tool:", result, file=sys.stderr)
    connection.conversation.item.create(item={"type": "function_call_output", "call_id": call_id, "output": result})
    connection.response.create()


def converse(connection: RealtimeConnection, loudspeaker: Loudspeaker) -> None:
    for event in connection:
        if event.type == "input_audio_buffer.speech_started":
            loudspeaker.clear()
        elif event.type == "response.output_audio.delta":
            loudspeaker.add(base64.b64decode(event.delta))
        elif event.type == "conversation.item.input_audio_transcription.completed":
            print("Caller:", event.transcript, file=sys.stderr)
        elif event.type == "response.output_audio_transcript.done":
            print("Agent:", event.transcript, file=sys.stderr)
        elif event.type == "error":
            print(event.error.message, file=sys.stderr)
        elif event.type == "response.done":
            for item in event.response.output or ():
                if item.type == "function_call" and item.call_id:
                    call_tool(connection, item.call_id, item.arguments)


url = os.environ.get("PARLEY_URL", "http://127.0.0.1:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("PARLEY_API_KEY", "unused"))
with client.realtime.connect(model="llm") as connection:
    connection.session.update(session=SESSION)
    threading.Thread(target=listen, args=[connection], daemon=True).start()
    converse(connection, Loudspeaker())
