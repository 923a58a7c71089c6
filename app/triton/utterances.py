"""Leads each chunk to its sequence, in the order of arrival, on whichever ingress holds it."""

import asyncio
from weakref import WeakValueDictionary

from app.backend import Directory, Key, Topic
from app.sequences import Sequences, in_use
from app.settings import Settings, SpeechModel
from app.speech_options import SpeechOptions
from app.triton.kaldi import Chunk, final_outputs
from app.triton.symbols import Lexicon, Symbols
from app.triton.utterance import Connection, Utterance
from app.validation import invalid, shown
from engines.types import Code, Failure, ParleyError

Outputs = dict[str, bytes]
FORWARD = Topic[Chunk, Outputs]("chunk", Chunk, Outputs)
MAKE_WAY = Topic[Key, bool]("make-way", Key, bool)


class Utterances:
    def __init__(self, settings: Settings, sequences: Sequences, directory: Directory) -> None:
        self._settings, self._sequences, self._directory = settings, sequences, directory
        self._models = {name: model for name, model in settings.models.items() if isinstance(model, SpeechModel)}
        lexicons = {name: Lexicon(model.words) for name, model in self._models.items()}
        self.symbols = {
            (tenant, name): Symbols(f"{tenant}/{name}", lexicon, directory)
            for tenant in [key.tenant for key in settings.api_keys] or [""]
            for name, lexicon in lexicons.items()
        }
        self._open: dict[Key, Utterance] = {}
        self._turns = WeakValueDictionary[Key, asyncio.Lock]()  # a lock lets its waiters in in order
        directory.answer(FORWARD, lambda chunk: self.submit(chunk, None, forwarded=True))
        directory.answer(MAKE_WAY, self._make_way)

    async def submit(self, chunk: Chunk, connection: Connection | None, forwarded: bool = False) -> Outputs:
        key = chunk.key
        async with self._turns.setdefault(key, asyncio.Lock()):
            utterance = self._live(key)
            if utterance and utterance.connection not in (None, connection):
                raise in_use(key)
            if chunk.start:
                utterance = await self._start(key, chunk, connection)
            elif utterance is None:
                return await self._forward(key, chunk, forwarded)
            answer = utterance.take(chunk)
        try:
            text = await answer
        except asyncio.CancelledError:  # its client cannot know whether the chunk counted
            utterance.cancel()
            raise
        if chunk.end:
            return await final_outputs(chunk, utterance.words, utterance.seconds, self.symbols[key.tenant, key.model])
        return {"TEXT": text.encode()} if "TEXT" in chunk.outputs else {}

    def _live(self, key: Key) -> Utterance | None:
        utterance = self._open.get(key)
        return utterance if utterance and not utterance.ended else None

    async def _start(self, key: Key, chunk: Chunk, connection: Connection | None) -> Utterance:
        model = self._models[key.model]
        request = SpeechOptions().request(
            key.model,
            model,
            tenant=key.tenant,
            correlation_id=key.id,
            sample_rate=model.sample_rate,
            encoding="pcm_f32le",
            partials="TEXT" in chunk.outputs and not chunk.end,
            rivals=not chunk.end or "RAW_LATTICE" in chunk.outputs,  # only the last chunk says what it wants
            acknowledge=True,
        )
        self._displace(key)
        try:
            sequence = await self._sequences.open(request)
        except ParleyError as error:
            if error.failure.code != Code.CORRELATION_ID_IN_USE:
                raise
            holder = await self._directory.holder(key)
            if holder and not isinstance(holder, Failure) and not await holder.ask(MAKE_WAY, key):
                raise
            sequence = await self._sequences.open(request)
        self._open[key] = utterance = Utterance(sequence, connection, self._settings.idle_seconds(model))
        utterance.task.add_done_callback(lambda _: self._open.get(key) is utterance and self._open.pop(key))
        return utterance

    def _displace(self, key: Key) -> None:
        if utterance := self._live(key):
            utterance.end(Code.DISPLACED, "was displaced by a new start with the same ID")

    async def _make_way(self, key: Key) -> bool:
        if (utterance := self._live(key)) and not utterance.connection:
            self._displace(key)
        return not self._sequences.holds(key)

    async def _forward(self, key: Key, chunk: Chunk, forwarded: bool) -> Outputs:
        if self._sequences.holds(key):  # for a websocket
            raise in_use(key)
        holder = await self._directory.holder(key)
        if holder and not isinstance(holder, Failure) and not forwarded:
            return await holder.ask(FORWARD, chunk)
        cause = holder.message if isinstance(holder, Failure) else f"No sequence {shown(key.id)} is open."
        raise invalid(f"{cause} A request must specify the START flag to begin a new one.")
