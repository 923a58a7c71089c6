"""The ingress's half of a speech sequence, whatever the protocol: its correlation ID, its buffer and its credit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from parley.app.backend import Event
from parley.app.directory import Directory, Key, Topic
from parley.app.jobs.admission import Jobs
from parley.app.jobs.job import Job
from parley.app.metrics.ingress import Metrics
from parley.app.options.validation import shown
from parley.app.settings import Settings
from parley.app.speech.pace import Pace
from parley.app.speech.ticks import MAX_SECONDS, MAX_SECONDS_WITH_SPEECH_EVENTS, Joiner, Ticks
from parley.app.speech.wording.editor import Editor
from parley.app.tasks.transcribe.buffer import AudioBuffer
from parley.app.tasks.transcribe.disk import Disk
from parley.app.tasks.transcribe.journal import SpeechJournal
from parley.engines.speech.types import (
    CREDIT_BYTES,
    WINDOW_BYTES,
    Audio,
    Credit,
    Done,
    End,
    Final,
    Flush,
    Partial,
    Pausing,
    Reached,
    Saved,
    SpeechRequest,
    Started,
    Tentative,
    Wording,
)
from parley.engines.types import Code, Failure, ParleyError, report

DISPLACE = Topic[Key, None]("displace", Key, type(None))
DISPLACE_SECONDS = 1  # an ingress that takes longer to answer has probably gone, with the connection that it held
MAX_WAITING_FLUSHES = 100_000

SequenceEvent = Started | Partial | Tentative | Final | Saved | Reached | Done | Failure


class Sequence:
    """Its job can be admitted before its audio's format is known. `start` gives the format, and audio may then come."""

    def __init__(
        self,
        job: Job,
        buffer: AudioBuffer,
        metrics: Metrics,
        ticks: Ticks | None,
        free_id: Callable[[Failure | None], None],
        confirm_id: Callable[[], Awaitable[None]],
    ) -> None:
        assert isinstance(job.request, SpeechRequest)
        self.request = job.request
        self.ended = False
        self._job = job
        self._buffer = buffer
        self._pace = Pace(self.request, metrics)
        self._free_id: Callable[[Failure | None], None] | None = free_id
        self._confirm_id = confirm_id
        self._ticks = ticks
        self._joiner: Joiner | None = None  # from the start on
        self._credited = 0  # the offset up to which credit has come, as `AudioBuffer.sent_cost` counts it
        self._early_flushes = 0  # that came before the start, and whose answers have not been received yet
        self._editor = Editor(self.request)
        self._next: deque[SequenceEvent] = deque()  # taken from the job, and not passed on yet
        self._failure: Failure | None = None
        self._backlog_changed = asyncio.Event()

    @property
    def live(self) -> bool:
        """Whether its audio arrives at about the pace of speech."""
        return self._pace.live

    @property
    def lagging(self) -> bool:
        """Whether its audio is waiting for the recogniser. The idle timeout does not run meanwhile."""
        return self._uncredited >= CREDIT_BYTES

    @property
    def waiting_seconds(self) -> float:
        """Of audio. Credit comes in lumps, so less than a lump does not show."""
        unread = self._uncredited if self.lagging else 0
        return (self._buffer.waiting_bytes + unread) / self.request.bytes_per_second

    @property
    def _uncredited(self) -> int:
        """The bytes that the worker has been sent and has not taken in yet."""
        return self._buffer.sent_cost - self._credited

    async def admit(self) -> None:
        """Raises ParleyError if it is refused. It may be started and fed meanwhile."""
        try:
            await self._job.admit()
        except ParleyError as error:
            self.close(error.failure)
            raise

    def start(self, request: SpeechRequest) -> None:
        """Give the worker its request. Only the audio's format, hotwords and wording may differ from before."""
        if self._joiner or self.ended:
            return
        self._joiner = Joiner(self._ticks, request, self._pace, self._pass_on)
        self.request = request
        self.reword(request.wording)
        self._buffer.start_at(request.offset * request.bytes_per_sample)
        self._credited = self._buffer.sent_cost
        journal = self._job.journal
        assert isinstance(journal, SpeechJournal)
        journal.open(request, self._buffer)
        self._job.send(request)

    def reword(self, wording: Wording) -> None:
        self._editor.wording = wording

    async def room(self) -> None:
        """Wait until there is no backlog, for a sender that can wait."""
        while self._buffer.waiting_bytes:
            self._backlog_changed.clear()
            await self._backlog_changed.wait()

    def feed(self, data: bytes) -> None:
        if self.ended:
            return
        assert self._joiner
        self._joiner.add(data)

    def flush(self) -> None:
        self._release_frames()
        if self.ended:
            return
        if self._buffer.waiting_marks + self._early_flushes >= MAX_WAITING_FLUSHES:
            self._abandon_backlog(Failure(Code.TOO_LARGE, f"More than {MAX_WAITING_FLUSHES} flushes are waiting."))
        elif self._joiner:
            self._buffer.append_mark(Flush())
            self._send_backlog()
        else:
            # There is no audio to cut, and the client need not wait for a format to learn that.
            self._early_flushes += 1
            self._job.answer(Saved(self.request.resume, "flush"))

    def release_id(self, cause: Failure | None) -> None:
        """Free its correlation ID, which happens as soon as its end has arrived."""
        if self._free_id:
            self._free_id(cause)
        self._free_id = None

    def end(self, failure: Failure | None = None) -> None:
        """With a failure, the audio so far still gets its finals, and the failure then stands in for `Done`."""
        self._release_frames()
        if self.ended:
            return
        self.start(self.request)  # if no audio came, the format that was asked for will do
        self.ended = True
        self._failure = failure
        self.release_id(failure)
        self._buffer.append_mark(End())
        self._send_backlog()

    async def receive(self) -> SequenceEvent:
        """Credit is taken up only here, so a client that stops reading stalls itself and nobody else."""
        while not self._next:
            self._take(await self._job.receive())
        await self._confirm_id()  # while this process was frozen, the client may have resumed elsewhere
        event = self._next.popleft()
        if isinstance(event, Final):
            self._pace.finalised(event.end)
        elif isinstance(event, Failure):
            self.close(event)
        elif isinstance(event, Done):
            self.close()
            return self._failure or event
        return event

    def abort(self, failure: Failure) -> None:
        """End at once, with no finals for the audio that is waiting."""
        self._job.fail(failure)
        self.close(failure)

    def displace(self) -> None:
        """Another connection gets its finals from here on, so not even those that are ready are passed on."""
        name = shown(self.request.correlation_id)
        failure = Failure(Code.DISPLACED, f"Another connection has resumed sequence {name}.")
        self._next = deque([failure])
        self.abort(failure)

    def close(self, cause: Failure | None = None) -> None:
        self.ended = True
        self.release_id(cause)
        if self._joiner:
            self._joiner.discard()
        self._job.close()
        self._buffer.clear()
        self._credited = self._buffer.sent_cost
        self._backlog_changed.set()

    def _take(self, event: Event) -> None:
        if isinstance(event, Credit):
            self._credited += event.size
            self._send_backlog()
            return
        if isinstance(event, Pausing):
            assert self._joiner
            self._joiner.hurry(event.offsets)
            return
        if self._early_flushes:  # their answers are ahead of all other events
            self._early_flushes -= 1
        if not self._next:
            assert isinstance(event, SequenceEvent)
            self._next += self._editor.edit(event)

    def _release_frames(self) -> None:
        if self._joiner:
            self._joiner.release()

    def _pass_on(self, data: bytes) -> None:
        try:
            backlog = self._send_at_once(data)
            if backlog:
                self._buffer.append(backlog, reserved=self._pace.live)
        except ParleyError as error:
            self._abandon_backlog(error.failure)
        except Exception as error:  # the caller may be a tick, which other sequences share
            self.abort(report(self.request.correlation_id, error))

    def _send_at_once(self, data: bytes) -> bytes:
        """Send as much as there is credit for, unless something is waiting before it. Returns the rest."""
        if self._buffer.waiting_bytes or self._buffer.waiting_marks:
            return data
        credit = WINDOW_BYTES - self._uncredited
        sendable = data[:credit]
        if sendable:
            self._buffer.append_sent(sendable)
            self._job.send(Audio(sendable, self._pace.live))
        return data[credit:]

    def _send_backlog(self) -> None:
        """As far as there is credit."""
        self._backlog_changed.set()
        while self._uncredited + Flush.COST <= WINDOW_BYTES:
            piece = self._buffer.take(WINDOW_BYTES - self._uncredited)
            if piece is None:
                return
            self._job.send(Audio(piece, self._pace.live) if isinstance(piece, bytes) else piece)

    def _abandon_backlog(self, failure: Failure) -> None:
        self.start(self.request)
        self._buffer.discard_waiting()
        seconds = self._buffer.sent / self.request.bytes_per_second
        self.end(Failure(failure.code, f"{failure.message} The first {seconds:.2f} s were transcribed."))


class Sequences:
    """The open sequences of one ingress."""

    def __init__(self, settings: Settings, jobs: Jobs, directory: Directory, metrics: Metrics) -> None:
        self._jobs = jobs
        self._directory = directory
        self._metrics = metrics
        self._models = set(settings.names("transcribe").values())
        limits = settings.limits
        self.disk = Disk(int(limits.backlog_mb * 2**20), int(limits.total_backlog_mb * 2**20), settings.tenants)
        self._held: dict[Key, Sequence] = {}
        self._all = WeakSet[Sequence]()  # also those whose end has arrived
        self._ticks = Ticks(MAX_SECONDS)
        self._quick_ticks = Ticks(MAX_SECONDS_WITH_SPEECH_EVENTS)
        directory.answer(DISPLACE, self._displace)

    def holds(self, key: Key) -> bool:
        return key in self._held

    async def open(self, request: SpeechRequest) -> Sequence:
        """Hold, start and admit a sequence whose audio comes in blocks of a known format. It must be closed."""
        sequence = await self.hold(request, in_blocks=True)
        try:
            sequence.start(request)
            await sequence.admit()
        except BaseException:
            sequence.close()
            raise
        return sequence

    def hand_over(self, sequence: Sequence, heir: Sequence) -> None:
        self._jobs.hand_over(sequence._job, heir._job)

    async def hold(self, request: SpeechRequest, displacing: bool = False, in_blocks: bool = False) -> Sequence:
        """Take its correlation ID. The sequence is neither started nor admitted yet, and it must be closed.

        Blocks wait for no tick: a file's are large already, and Triton's client may wait for each one's answer.
        """
        key = Key(request.tenant, request.model, request.correlation_id)
        if displacing:
            await self._displace_anywhere(key)
        if key in self._held:
            raise in_use(key)
        buffer = AudioBuffer(self.disk, request.tenant)
        job = self._jobs.new(request)
        ticks = None if in_blocks else self._ticks_for(request)
        free_id = partial(self._free, key)
        sequence = Sequence(job, buffer, self._metrics, ticks, free_id, self._directory.ids.confirm_claims)
        self._held[key] = sequence
        self._all.add(sequence)
        try:
            if request.is_new_caller:
                self._check_pace()
            if not await self._directory.ids.claim(key, by_force=displacing, displaced=sequence.displace):
                raise in_use(key)
        except ParleyError as error:
            sequence.abort(error.failure)
            raise
        except BaseException:
            sequence.close()
            raise
        if key not in self._held:  # it was ended while the claim was on its way
            self._directory.ids.release(key)
        return sequence

    def end_all(self, failure: Failure) -> None:
        """End those that wait for more audio. An upload already has all of its audio, so it goes on."""
        for sequence in list(self._held.values()):
            if not sequence.request.upload:
                sequence.end(failure)

    def measure(self) -> None:
        """Bring the gauge of waiting audio up to date."""
        waiting = dict.fromkeys(self._models, 0.0)
        for sequence in self._all:
            waiting[sequence.request.model] += sequence.waiting_seconds
        for model, seconds in waiting.items():
            self._metrics.backlog.labels(model).set(seconds)

    def _ticks_for(self, request: SpeechRequest) -> Ticks:
        return self._quick_ticks if request.speech_events else self._ticks

    def _check_pace(self) -> None:
        if self._ticks.lagging or self._quick_ticks.lagging:
            problem = "The live callers on this ingress already lag. Try again later; the operator can add ingresses."
            raise ParleyError(Code.OVERLOADED, problem)

    async def _displace_anywhere(self, key: Key) -> None:
        if key not in self._held:
            holder = await self._directory.ids.holder(key)
            if holder.peer:
                with suppress(ParleyError, TimeoutError):
                    await asyncio.wait_for(holder.peer.ask(DISPLACE, key), DISPLACE_SECONDS)
        await self._displace(key)

    async def _displace(self, key: Key) -> None:
        if sequence := self._held.get(key):
            sequence.displace()

    def _free(self, key: Key, cause: Failure | None) -> None:
        del self._held[key]
        self._directory.ids.release(key, cause)


def in_use(key: Key) -> ParleyError:
    return ParleyError(Code.CORRELATION_ID_IN_USE, f"Another connection holds correlation ID {shown(key.id)}.")
