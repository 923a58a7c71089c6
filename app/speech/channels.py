"""The sequences of one connection: one for all its channels mixed down, or one for each."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from parley.app.speech.sequences import Sequence, SequenceEvent, Sequences
from parley.engines.runtime.concurrency import together
from parley.engines.speech.types import Checkpoint, Done, Final, Hotwords, Saved, SpeechRequest, Wording
from parley.engines.types import Failure

Checkpoints = list[Checkpoint | None]  # by channel


def offset_of(checkpoints: Checkpoints, sample_rate: int) -> int:
    """The sample to send from, so that every channel can go on from its checkpoint."""
    return min(checkpoint.offset(sample_rate) if checkpoint else 0 for checkpoint in checkpoints)


def channel_id(request: SpeechRequest, channel: int) -> str:
    return f"{request.correlation_id}\0{channel}" if channel else request.correlation_id


class Channels:
    def __init__(self, sequences: list[Sequence], checkpoints: Checkpoints) -> None:
        self._sequences = sequences
        self.checkpoints = checkpoints
        self.request = sequences[0].request  # the first channel's; its format is the one asked for, until the start
        self.offset = offset_of(checkpoints, self.request.sample_rate)
        self._ahead = [each.request.offset - self.offset for each in sequences]  # samples that it has already heard
        self.in_container = False
        self._leftover = b""  # the start of a sample that not all channels have yet
        self._receiving: dict[asyncio.Task[SequenceEvent], int] = {}
        self._endings: dict[int, Done | Failure] = {}

    @classmethod
    async def hold(cls, sequences: Sequences, request: SpeechRequest, checkpoints: Checkpoints) -> "Channels":
        """With several checkpoints, the channels stay apart. It must be closed."""
        held = []
        resuming = any(checkpoints)
        request = replace(request, may_queue=resuming)  # even a channel that has no checkpoint yet
        if len(checkpoints) > 1:
            request = replace(request, channels=1)
        with ExitStack() as undo:
            for channel, checkpoint in enumerate(checkpoints):
                name = channel_id(request, channel)
                sequence = await sequences.hold(replace(request, correlation_id=name, resume=checkpoint), resuming)
                undo.callback(sequence.close)
                held.append(sequence)
            undo.pop_all()
        return cls(held, checkpoints)

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def lagging(self) -> bool:
        return any(sequence.lagging for sequence in self._sequences)

    @property
    def ended(self) -> bool:
        return any(sequence.ended for sequence in self._sequences)

    @property
    def live(self) -> bool:
        return self._sequences[0].live

    async def admit(self) -> None:
        await together(sequence.admit() for sequence in self._sequences)

    async def room(self) -> None:
        for sequence in self._sequences:
            await sequence.room()

    def use_hotwords(self, hotwords: Hotwords) -> None:
        """Before the start."""
        self.request = replace(self.request, hotwords=hotwords)

    def reword(self, wording: Wording) -> None:
        self.request = replace(self.request, wording=wording)
        for sequence in self._sequences:
            sequence.reword(wording)

    def start(self) -> None:
        """The audio is in the format of `request`. Nothing can be fed before this or `start_decoded`."""
        for sequence in self._sequences:
            own = sequence.request
            sequence.start(replace(self.request, correlation_id=own.correlation_id, resume=own.resume))

    def start_decoded(self, sample_rate: int) -> None:
        """The audio is in a container, and will be fed as floats."""
        self.in_container = True
        self.request = replace(self.request, sample_rate=sample_rate, encoding="pcm_f32le", channels=1)
        self.start()

    def feed(self, data: bytes) -> None:
        """Interleaved samples, cut anywhere."""
        if len(self) == 1:
            self._sequences[0].feed(data)
            return
        data = self._leftover + data
        width = self.request.bytes_per_sample
        whole = len(data) - len(data) % (width * len(self))
        samples = np.frombuffer(data[:whole], f"u{width}").reshape(-1, len(self))
        self._leftover = data[whole:]
        for channel, sequence in enumerate(self._sequences):
            sequence.feed(samples[self._ahead[channel] :, channel].tobytes())
            self._ahead[channel] = max(0, self._ahead[channel] - len(samples))

    def flush(self) -> None:
        for sequence in self._sequences:
            sequence.flush()

    def release_ids(self, cause: Failure | None) -> None:
        for sequence in self._sequences:
            sequence.release_id(cause)

    def end(self, failure: Failure | None = None) -> None:
        for sequence in self._sequences:
            sequence.end(failure)

    async def receive(self) -> tuple[int, SequenceEvent]:
        """The next event and its channel. The one ending comes once all have ended, and a failure ends them all."""
        while len(self._endings) < len(self):
            channel, event = await self._next_event()
            if not isinstance(event, Done | Failure):
                if isinstance(event, Final | Saved):
                    self.checkpoints[channel] = event.checkpoint
                return channel, event
            self._endings[channel] = event
            if isinstance(event, Failure):
                self.end(event)
        endings = list(self._endings.values())
        failures = [ending for ending in endings if isinstance(ending, Failure)]
        return 0, failures[0] if failures else endings[0]

    def close(self) -> None:
        for task in self._receiving:
            task.cancel()
        for sequence in self._sequences:
            sequence.close()

    async def _next_event(self) -> tuple[int, SequenceEvent]:
        if len(self) == 1:
            return 0, await self._sequences[0].receive()
        for channel, sequence in enumerate(self._sequences):
            if channel not in self._endings and channel not in self._receiving.values():
                self._receiving[asyncio.create_task(sequence.receive())] = channel
        await asyncio.wait(self._receiving, return_when=asyncio.FIRST_COMPLETED)
        first = next(task for task in self._receiving if task.done())
        return self._receiving.pop(first), first.result()
