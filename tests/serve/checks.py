"""What must hold behind either proxy."""

import asyncio

from load_tests import text
from load_tests.speech import open_stream
from tests.support.local import assert_at_rest, counts, eventually
from tests.support.models import CLIPS

ENDLESS = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True}


async def generate(http, prompt):
    streamed = await text.generate_stream(http, text_input=prompt, max_tokens=16)
    return "".join(event["text_output"] for event in streamed.events)


async def check_vanishing_clients(url):
    async with text.client(url) as http:
        socket = await open_stream(url)
        await socket.send(CLIPS["harbour"].samples.tobytes())
        unary = asyncio.create_task(http.post("/v2/models/llm/generate", json=ENDLESS))
        async with http.stream("POST", "/v2/models/llm/generate_stream", json=ENDLESS):
            await asyncio.to_thread(eventually, lambda: counts(url)[:2] == (2, 1))
        unary.cancel()
        socket.transport.abort()
        await asyncio.to_thread(assert_at_rest, url)
