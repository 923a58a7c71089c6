"""A client's HTTP: its pools of connections, its errors, and its wait for room."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import cached_property, partial
from ssl import SSLContext
from typing import Any

import httpx

from parley.client import errors
from parley.client.address import Address
from parley.client.errors import ClientError
from parley.client.waiting import WaitingLine

CALLS_PER_POOL = 32  # httpx goes through all of a pool's connections for each request


class _Session:
    """What a `Connection` has on one event loop."""

    def __init__(self, new_pool: Callable[[], httpx.AsyncClient], max_wait: float) -> None:
        self._new_pool = new_pool
        self.calls = {new_pool(): 0}  # how many each pool has now
        self.lines: dict[str, WaitingLine] = defaultdict(partial(WaitingLine, max_wait))  # by model

    @contextmanager
    def pool(self) -> Iterator[httpx.AsyncClient]:
        """One that has room for another call."""
        pool = next((pool for pool, calls in self.calls.items() if calls < CALLS_PER_POOL), None) or self._new_pool()
        self.calls[pool] = self.calls.get(pool, 0) + 1
        try:
            yield pool
        finally:
            self.calls[pool] -= 1


class Connection:
    """It has a session for each event loop that uses it, so it outlives an `asyncio.run` and a fork."""

    def __init__(
        self,
        address: Address,
        timeout: float | None,
        max_wait: float,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self.address = address
        self._timeout = timeout
        self._max_wait = max_wait
        self._transport = transport
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}
        self._unused: _Session | None = _Session(
            self._new_pool, max_wait
        )  # now, so that a bad proxy is reported at once

    def __reduce__(self) -> tuple[Callable[..., "Connection"], tuple[Any, ...]]:
        return Connection, (self.address, self._timeout, self._max_wait)

    async def aclose(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            for pool in list(session.calls):
                await pool.aclose()

    async def json(self, method: str, path: str, model: str = "", **request: Any) -> Any:
        async with self.request(method, path, model, **request) as response:
            return json.loads(await response.aread())

    @asynccontextmanager
    async def request(self, method: str, path: str, model: str = "", **request: Any) -> AsyncIterator[httpx.Response]:
        """A successful response, whose body is still to be read."""
        url = self.address.url
        session = self._session()

        async def attempt(http: httpx.AsyncClient) -> httpx.Response:
            response = await http.send(http.build_request(method, url + path, **request), stream=True)
            if response.is_success:
                return response
            async with aclosing(response):
                body = await response.aread()
            raise errors.refusal(url, response.status_code, body, response.headers.get("retry-after", ""))

        try:
            with session.pool() as pool:
                async with session.lines[model].admitted(partial(attempt, pool)) as response, aclosing(response):
                    yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL) as error:
            raise errors.unreachable(url, error) from error
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise errors.unreachable(url, "the reply is not JSON") from error
        except httpx.TimeoutException as error:
            raise ClientError("deadline_exceeded", f"{url} did not answer in time: see `parley status`.") from error
        except httpx.RequestError as error:
            raise ClientError("unavailable", f"The connection to {url} was lost ({error!r}): try again.") from error

    def _session(self) -> _Session:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions = {other: session for other, session in self._sessions.items() if not other.is_closed()}
            self._sessions[loop] = self._unused or _Session(self._new_pool, self._max_wait)
            self._unused = None
        return self._sessions[loop]

    @cached_property
    def _certificates(self) -> SSLContext:
        """They are slow to load, so the pools share them."""
        return httpx.create_ssl_context(trust_env=not self.address.local)

    def _new_pool(self) -> httpx.AsyncClient:
        try:
            return httpx.AsyncClient(
                headers=self.address.headers,
                timeout=httpx.Timeout(self._timeout, connect=10),
                limits=httpx.Limits(max_connections=None),
                trust_env=not self.address.local,
                transport=self._transport,
                verify=True if self._transport else self._certificates,
            )
        except (ImportError, ValueError) as error:
            raise ClientError("unreachable", f"The proxy that the environment names cannot be used: {error}") from None
