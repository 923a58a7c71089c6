"""Which ingress holds each correlation ID. The ingresses are the truth, and the directory can be rebuilt from them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from app.backend import Key
from engines.types import Code, ParleyError

logger = logging.getLogger("parley")

NAME = "directory"
BEAT_SECONDS = 0.5
GATHERING_SECONDS = 2.0  # a new directory waits this long for every ingress to report
SILENT_SECONDS = 10.0  # after which an ingress is taken for dead, and its IDs are free
PATIENCE_SECONDS = 30.0
# An ID that was just let go on another ingress may still be listed, so a refusal is checked again.
RECHECKS, RECHECK_SECONDS = 3, 0.05


class Directory:
    """One for the deployment. An ingress's calls arrive in the order that it made them."""

    def __init__(self) -> None:
        self._opens = time.monotonic() + GATHERING_SECONDS
        self._heard: dict[str, float] = {}
        self._owners: dict[Key, str] = {}

    def beat(self, ingress: str) -> bool:
        """False if the directory does not know this ingress, which must then `report`."""
        now = time.monotonic()
        if now - max(self._heard.values(), default=now) > SILENT_SECONDS / 2:  # all silent: the stall was ours
            self._heard = dict.fromkeys(self._heard, now)
        if ingress in self._heard:
            self._heard[ingress] = now
        for silent in [name for name, heard in self._heard.items() if now - heard > SILENT_SECONDS]:
            del self._heard[silent]
            self._forget(silent)
        return ingress in self._heard

    def report(self, ingress: str, keys: list[Key]) -> None:
        self._heard[ingress] = time.monotonic()
        self._forget(ingress)
        self._owners = dict.fromkeys(keys, ingress) | self._owners

    def claim(self, ingress: str, key: Key) -> bool | None:
        """None if it cannot tell yet."""
        if ingress not in self._heard or time.monotonic() < self._opens:
            return None
        return self._owners.setdefault(key, ingress) == ingress

    def release(self, ingress: str, key: Key) -> None:
        if self._owners.get(key) == ingress:
            del self._owners[key]

    def _forget(self, ingress: str) -> None:
        self._owners = {key: owner for key, owner in self._owners.items() if owner != ingress}


class DirectoryClient:
    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        """`call(method, *arguments)` sends at once, and its result may be awaited or dropped."""
        self._call, self._name = call, secrets.token_hex(8)
        self._held: set[Key] = set()
        self._in_step, self._reports = False, 0
        self._beating = asyncio.create_task(self._beat())

    async def claim(self, key: Key) -> bool:
        rechecks = RECHECKS
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while not (granted := await self._claim_once(key)) and (granted is None or rechecks):
                    rechecks -= granted is not None
                    await asyncio.sleep(RECHECK_SECONDS)
        except TimeoutError:
            raise ParleyError(Code.UNAVAILABLE, "The directory of correlation IDs does not answer.") from None
        return bool(granted)

    def release(self, key: Key) -> None:
        """Also for a claim that failed or was cancelled, which the directory may have granted all the same."""
        self._held.discard(key)
        with suppress(Exception):  # then it is gone, and its successor will hear what we still hold
            self._call("release", self._name, key)

    def close(self) -> None:
        self._beating.cancel()

    async def _claim_once(self, key: Key) -> bool | None:
        reports = self._reports
        granted = await self._ask("claim", key)
        if reports != self._reports:  # a report that lacked the key went out meanwhile, and undid the grant
            return None
        if granted:
            self._held.add(key)
        return granted

    async def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return await self._call(method, self._name, *arguments)
        except Exception as error:
            if self._in_step:
                logger.warning("The directory does not answer: %r", error)
            self._in_step = False
            return None

    async def _beat(self) -> None:
        while True:
            if not await self._ask("beat") or not self._in_step:
                self._in_step, self._reports = True, self._reports + 1
                await self._ask("report", list(self._held))
            await asyncio.sleep(BEAT_SECONDS)
