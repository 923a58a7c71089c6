import asyncio

import pytest

from parley.client.portal import read_in_thread
from parley.client.replay_buffer import ReplayBuffer

DATA = bytes(range(256))


async def test_a_full_buffer_gives_up_its_oldest_audio_but_sends_it_all():
    buffer = ReplayBuffer(sample_bytes=2, sample_rate=10**6, max_bytes=64)
    filling = asyncio.create_task(buffer.fill(read_in_thread([DATA])))
    sent = b""
    while frame := await buffer.read():
        sent += frame
    await filling
    assert sent == DATA
    assert not buffer.seek(95) and buffer.seek(96) and await buffer.read() == DATA[192:]


async def test_a_source_waits_for_finals_that_lag(monkeypatch):
    monkeypatch.setattr("parley.client.replay_buffer.FINAL_TIMEOUT_SECONDS", 600)
    buffer = ReplayBuffer(sample_bytes=1, sample_rate=10**9, max_bytes=64)
    buffer.release(0)
    filling = asyncio.create_task(buffer.fill(read_in_thread([DATA])))
    sent = await buffer.read()
    with pytest.raises(TimeoutError):
        while frame := await asyncio.wait_for(buffer.read(), 0.5):
            sent += frame
    assert len(sent) == 32
    buffer.release(32)
    assert (await buffer.read()).startswith(DATA[32:48])
    filling.cancel()
