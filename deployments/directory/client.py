"""An ingress's side of the directory. Each part remembers what it holds, so that a new directory can be told."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from parley.app import idle
from parley.app.directory import A, Holder, Key, Q, Rate, Slot, Topic
from parley.deployments.directory.calls import Caller, Transport
from parley.deployments.directory.peers import Peer, Peers
from parley.deployments.directory.server import Directory, Holdings
from parley.deployments.directory.words import Words
from parley.deployments.link.wire import Grant
from parley.engines.types import Failure

HEARTBEAT_SECONDS = 0.5
RESTING_HEARTBEAT_SECONDS = 2.0  # well under half of the directory's `SILENT_SECONDS`
# An ID that was just released on another ingress may still be listed, so a refusal is checked again.
RECHECKS = 3
RECHECK_SECONDS = 0.05
# A resume elsewhere waits a second for the holder to let go, so a shorter stall than this cannot have missed one.
STALL_SECONDS = 0.8
TICK_SECONDS = 0.2  # between two looks at the clock, to notice a stall
CONFIRM_SECONDS = 3.0  # that results wait for the directory after a stall

OnDisplaced = Callable[[], None]


class DirectoryClient:
    """Implements `parley.app.directory.Directory`, and sends the heartbeats that keep this ingress's claims alive."""

    def __init__(self, transport: Transport, peers: Peers) -> None:
        self._peers = peers
        self._caller = Caller(transport, peers.grant)
        self._ingresses: list[Grant] = []  # as last heard
        self.ids = IdClient(self._caller, peers)
        self.slots = SlotClient(self._caller)
        self.rates = RateClient(self._caller)
        self.words = WordClient(self._caller)
        self._tasks = [asyncio.create_task(self._send_heartbeats()), asyncio.create_task(self.ids.watch_for_stalls())]

    async def ingresses(self) -> list[Peer]:
        with suppress(TimeoutError):
            ingresses = await asyncio.wait_for(self._caller.ask_once(Directory.heartbeat), 1)
            self._ingresses = ingresses or self._ingresses
        return [self._peers.reach(grant) for grant in {self._peers.grant, *self._ingresses}]

    def answer(self, topic: Topic[Q, A], handler: Callable[[Q], Awaitable[A]]) -> None:
        self._peers.answer(topic, handler)

    def close(self) -> None:
        """Falls silent, as if this ingress had died."""
        for task in self._tasks:
            task.cancel()

    async def leave(self) -> None:
        """Closes, and frees at once what this ingress holds."""
        self.close()
        self.rates.flush()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._caller.ask_once(Directory.leave), 1)

    async def _send_heartbeats(self) -> None:
        while True:
            self.rates.flush()
            ingresses = await self._caller.ask_once(Directory.heartbeat) or []
            if self._caller.in_sync and self._peers.grant in ingresses:
                await self._peers.keep_only(ingresses)
            else:
                await self._caller.report(Holdings(list(self.ids.held), list(self.slots.held), dict(self.words.known)))
            checking = self.ids.check_claims()
            if checking:
                await checking
            await self._pause(alone=ingresses == [self._peers.grant])

    async def _pause(self, alone: bool) -> None:
        """It is longer while no other ingress waits for news, and a new directory would have nothing to learn."""
        latest = time.monotonic() + RESTING_HEARTBEAT_SECONDS
        await asyncio.sleep(HEARTBEAT_SECONDS)
        while alone and self._has_nothing_to_report() and time.monotonic() < latest:  # noqa: ASYNC110
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _has_nothing_to_report(self) -> bool:
        return self._caller.in_sync and not (self.ids.held or self.slots.held or self.words.known)


class IdClient:
    """Implements `CorrelationIds`."""

    def __init__(self, caller: Caller, peers: Peers) -> None:
        self._caller = caller
        self._peers = peers
        self._last_awake = time.monotonic()
        self._confirming: asyncio.Task[None] | None = None  # the check after the last stall
        self.held: dict[Key, OnDisplaced | None] = {}

    async def claim(self, key: Key, by_force: bool = False, displaced: OnDisplaced | None = None) -> bool:
        for recheck in range(RECHECKS + 1):
            if recheck:
                await asyncio.sleep(RECHECK_SECONDS)
            if await self._caller.ask(Directory.claim_id, key, by_force):
                self.held[key] = displaced
                return True
        return False

    async def confirm_claims(self) -> None:
        self._notice_stall()
        if self._confirming and not self._confirming.done():
            await asyncio.wait([self._confirming])

    def release(self, key: Key, cause: Failure | None = None) -> None:
        """Also for a claim that failed or was cancelled, which the directory may have granted all the same."""
        self._notice_stall()  # first: a sequence whose end came during a stall may have been displaced before that
        self.held.pop(key, None)
        self._caller.tell(Directory.release_id, key, cause)

    async def holder(self, key: Key) -> Holder:
        ownership = await self._caller.ask(Directory.ownership, key)
        peer = self._peers.reach(ownership.owner) if ownership.owner else None
        return Holder(peer, ownership.last_failure)

    async def watch_for_stalls(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._notice_stall()

    def check_claims(self) -> asyncio.Task[None] | None:
        """Starts a task that displaces the IDs that other ingresses have taken, unless there is nothing to ask.

        The question is sent at once, so that the answer is about just those that are held now.
        """
        held = {key: displaced for key, displaced in self.held.items() if displaced}
        if not held:
            return None
        try:
            answer = self._caller.send(Directory.displaced_ids)
        except Exception:  # without a directory, sequences go on
            return None
        return asyncio.create_task(_displace(held, answer))

    def _notice_stall(self) -> None:
        now = time.monotonic()
        if now - self._last_awake > STALL_SECONDS:
            self._confirming = self.check_claims() or self._confirming
        self._last_awake = now


async def _displace(held: dict[Key, OnDisplaced], answer: Awaitable[set[Key]]) -> None:
    try:
        async with idle.timeout(CONFIRM_SECONDS):
            lost = await answer
    except Exception:  # without a directory, sequences go on
        return
    for key in lost & held.keys():
        held[key]()


class SlotClient:
    """Implements `Slots`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.held: set[Slot] = set()

    async def claim(self, slot: Slot, limit: int) -> bool:
        granted = await self._caller.ask(Directory.claim_slot, slot, limit)
        if granted:
            self.held.add(slot)
        return granted

    def release(self, slot: Slot) -> None:
        self.held.discard(slot)
        self._caller.tell(Directory.release_slot, slot)


class RateClient:
    """Implements `Rates`. A new directory is not told the past, so every key begins again with a minute's worth."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._untold: dict[Rate, float] = defaultdict(float)

    def spend(self, rate: Rate, amount: float) -> None:
        self._untold[rate] += amount

    async def seconds_to_wait(self, rate: Rate) -> float:
        self.flush()
        return await self._caller.ask(Directory.seconds_to_wait, rate)

    def flush(self) -> None:
        if self._untold:
            self._caller.tell(Directory.spend, dict(self._untold))
            self._untold.clear()


class WordClient:
    """Implements `WordTables`."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.known: dict[str, Words] = defaultdict(dict)  # by table

    async def enter(self, table: str, wishes: dict[str, int], max_words: int) -> Words:
        words = await self._caller.ask(Directory.enter_words, table, wishes, max_words)
        self.known[table] |= words
        return words

    async def read(self, table: str) -> Words:
        words = await self._caller.ask(Directory.read_words, table)
        self.known[table] |= words
        return self.known[table]
