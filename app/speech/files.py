"""An uploaded recording: checked whole, and then transcribed at a lower priority than live speech."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

from parley.app.settings import Limits
from parley.app.speech import containers, speakers
from parley.app.speech.channels import Channels, channel_id
from parley.app.speech.containers import Block
from parley.app.speech.decoders import DecoderThread
from parley.app.speech.sequences import Sequences
from parley.app.speech.speakers import InTimeOrder, Likeness
from parley.engines.speech.types import RATE, Done, Final, Saved, SpeechRequest, Word
from parley.engines.types import Code, Failure, ParleyError, report


class Apart(NamedTuple):
    """Asks for each channel to be heard by itself."""

    option: str  # as the client spelt it
    needs_several: bool = True


@dataclass(frozen=True, slots=True)
class Turn:
    final: Final
    channel: int | None  # None unless the channels are heard apart

    @property
    def start(self) -> float:
        return self.final.start

    @property
    def text(self) -> str:
        return self.final.text

    @property
    def words(self) -> list[Word]:
        return self.final.words

    @property
    def speaker(self) -> str | None:
        return None if self.channel is None else speakers.label(self.channel)


class Ending(NamedTuple):
    duration: float
    speakers: int


async def transcribe(
    file: IO[bytes],
    decoder: DecoderThread,
    sequences: Sequences,
    request: SpeechRequest,
    limits: Limits,
    apart: Apart | None = None,
) -> AsyncGenerator[Turn | Ending]:
    """The turns come in the order that they began."""
    decoder.begin(containers.of_file(file, request.language))
    first = await decoder.next()
    rate = first.rate if first else RATE
    request = replace(request, sample_rate=rate, encoding="pcm_f32le", partials=False, recording=True, upload=True)
    count = first.channels if first and apart else 1
    if first and apart:
        speakers.check_channels(count, *apart)

    with ExitStack() as held:
        # It takes its places before it is checked, since a server that has begun to stop gives no more places.
        opened = []
        for channel in range(count):
            sequence = await sequences.open(replace(request, correlation_id=channel_id(request, channel)))
            opened.append(held.enter_context(closing(sequence)))

        likeness = Likeness(count) if count > 1 else None
        decoder.begin(_checked(containers.of_file(file, request.language), limits, likeness))
        while await decoder.next():
            pass

        blocks = containers.of_file(file, request.language, mono=not likeness)
        if likeness:
            found = likeness.speakers()
            blocks = speakers.apart(blocks, found)
            while len(opened) > len(found):
                opened.pop().close()
        decoder.begin(blocks)
        channels = held.enter_context(closing(Channels(opened, [None] * len(opened))))
        held.callback(asyncio.create_task(_feed(decoder, channels)).cancel)
        async with aclosing(_turns(channels, labelled=apart is not None)) as turns:
            async for turn in turns:
                if isinstance(turn, Ending):
                    held.close()  # so that a client which has its reply finds its places free
                yield turn


async def text_of_samples(audio: bytes, sequences: Sequences, request: SpeechRequest) -> str:
    """Of a short recording that is in memory, in the request's format."""
    request = replace(request, partials=False, tentative=False, recording=True, upload=True)
    with closing(Channels([await sequences.open(request)], [None])) as channels:
        channels.feed(audio)
        channels.end()
        turns, _ = await whole(_turns(channels, labelled=False))
    return " ".join(turn.text for turn in turns)


async def whole(events: AsyncGenerator[Turn | Ending]) -> tuple[list[Turn], Ending]:
    async with aclosing(events):
        *turns, ending = [event async for event in events]
    assert isinstance(ending, Ending)
    return [turn for turn in turns if isinstance(turn, Turn)], ending


def _checked(blocks: Iterable[Block], limits: Limits, likeness: Likeness | None) -> Generator[Block]:
    """Decoding is cheap, so a first pass finds any fault before a word is sent."""
    seconds = 0.0
    for block in blocks:
        seconds += block.seconds
        if seconds > 3600 * limits.file_hours:
            raise ParleyError(Code.TOO_LARGE, f"The audio is longer than the limit of {limits.file_hours:g} hours.")
        if likeness:
            likeness.add(block)
        yield block


async def _feed(decoder: DecoderThread, channels: Channels) -> None:
    try:
        while not channels.ended:
            block = await decoder.next()
            if block is None:
                break
            channels.feed(block.samples.tobytes())
            await channels.room()
        channels.end()
    except Exception as error:
        channels.end(report(channels.request.correlation_id, error))


async def _turns(channels: Channels, labelled: bool) -> AsyncGenerator[Turn | Ending]:
    in_order = InTimeOrder[Turn](len(channels))
    while True:
        channel, event = await channels.receive()
        if isinstance(event, Done | Failure):
            break
        if isinstance(event, Final):
            for turn in in_order.add(channel, Turn(event, channel if labelled else None)):
                yield turn
        elif isinstance(event, Saved) and event.checkpoint:
            for turn in in_order.advance(channel, event.checkpoint.origin / RATE):
                yield turn
    for turn in in_order.rest():
        yield turn
    if isinstance(event, Failure):
        raise ParleyError(event.code, event.message)
    yield Ending(event.duration, len(channels))
