"""A recording through the Deepgram plugins of two voice-agent frameworks, on their default settings."""

import asyncio

import aiohttp
from livekit import rtc
from livekit.agents.stt import SpeechEventType
from livekit.plugins import deepgram
from pipecat.frames.frames import (
    EndFrame,
    InputAudioRawFrame,
    TranscriptionFrame,
    VADUserStoppedSpeakingFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.runner import PipelineRunner
from pipecat.pipeline.task import PipelineTask
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.deepgram.stt import DeepgramSTTService


async def through_livekit(url, recording):
    async with aiohttp.ClientSession() as session:
        stream = deepgram.STT(api_key="none", base_url=f"{url}/v1/listen", http_session=session).stream()
        for frame in recording.frames(0.02):
            stream.push_frame(rtc.AudioFrame(frame, recording.rate, 1, len(frame) // 2))
        stream.end_input()
        events = [event async for event in stream]
        await stream.aclose()
    turns = [event.type for event in events if "_of_speech" in event.type]
    assert turns == [SpeechEventType.START_OF_SPEECH, SpeechEventType.END_OF_SPEECH] * max(1, len(turns) // 2)
    return " ".join(event.alternatives[0].text for event in events if event.type == SpeechEventType.FINAL_TRANSCRIPT)


class _Listener(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.texts = []
        self.finalised = asyncio.Event()

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, TranscriptionFrame):
            self.texts.append(frame.text)
        if getattr(frame, "finalized", False) or "Finalized" in type(frame).__name__:
            self.finalised.set()
        await self.push_frame(frame, direction)


async def through_pipecat(url, recording):
    listener = _Listener()
    task = PipelineTask(Pipeline([DeepgramSTTService(api_key="none", base_url=url), listener]))
    running = asyncio.create_task(PipelineRunner(handle_sigint=False).run(task))
    await task.queue_frames([InputAudioRawFrame(frame, recording.rate, 1) for frame in recording.frames(0.02)])
    await task.queue_frame(VADUserStoppedSpeakingFrame())
    await asyncio.wait_for(listener.finalised.wait(), 60 + recording.seconds)
    await task.queue_frame(EndFrame())
    await running
    return " ".join(listener.texts)
