"""A client's HTTP: its pool of connections, its errors, and its wait for room."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import httpx

from parley.client import errors
from parley.client.address import Address
from parley.client.errors import ClientError
from parley.client.waiting import WaitingLine


class _Pool(NamedTuple):
    http: httpx.AsyncClient
    lines: dict[str, WaitingLine]  # by model


class Connection:
    """It has a pool for each event loop that uses it, so it outlives an `asyncio.run` and a fork."""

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
        self._pools: dict[asyncio.AbstractEventLoop, _Pool] = {}
        self._unused: _Pool | None = self._new_pool()  # now, so that a bad proxy is reported at once

    def __reduce__(self) -> tuple[Callable[..., "Connection"], tuple[Any, ...]]:
        return Connection, (self.address, self._timeout, self._max_wait)

    async def close(self) -> None:
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool.http.aclose()

    async def json(self, method: str, path: str, model: str = "", **request: Any) -> Any:
        async with self.request(method, path, model, **request) as response:
            return json.loads(await response.aread())

    @asynccontextmanager
    async def request(self, method: str, path: str, model: str = "", **request: Any) -> AsyncIterator[httpx.Response]:
        """A successful response, whose body is still to be read."""
        url = self.address.url
        http, lines = self._pool()

        async def attempt() -> httpx.Response:
            response = await http.send(http.build_request(method, url + path, **request), stream=True)
            if response.is_success:
                return response
            async with aclosing(response):
                body = await response.aread()
            raise errors.refusal(url, response.status_code, body, response.headers.get("retry-after", ""))

        try:
            async with lines[model].admitted(attempt) as response, aclosing(response):
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.InvalidURL) as error:
            raise errors.unreachable(url, error) from error
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise errors.unreachable(url, "the reply is not JSON") from error
        except httpx.TimeoutException as error:
            raise ClientError("deadline_exceeded", f"{url} did not answer in time: see `parley status`.") from error
        except httpx.RequestError as error:
            raise ClientError("unavailable", f"The connection to {url} was lost ({error!r}): try again.") from error

    def _pool(self) -> _Pool:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.items() if not other.is_closed()}
            self._pools[loop] = self._unused or self._new_pool()
            self._unused = None
        return self._pools[loop]

    def _new_pool(self) -> _Pool:
        try:
            http = httpx.AsyncClient(
                headers=self.address.headers,
                timeout=httpx.Timeout(self._timeout, connect=10),
                limits=httpx.Limits(max_connections=None),
                trust_env=not self.address.local,
                transport=self._transport,
            )
        except (ImportError, ValueError) as error:
            raise ClientError("unreachable", f"The proxy that the environment names cannot be used: {error}") from None
        return _Pool(http, defaultdict(partial(WaitingLine, self._max_wait)))
