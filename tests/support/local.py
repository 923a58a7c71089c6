"""Workers and ingresses in this process: real engines, link, routes and sockets, and no Ray."""

import asyncio
import contextlib
import itertools
import socket
import sys
import threading
import time
from unittest import mock

import httpx
import uvicorn

from load_tests.cluster import eventually
from parley.app.front import Front
from parley.app.settings import Settings
from parley.app.shares import Shares
from parley.deployments.directory.client import DirectoryClient
from parley.deployments.directory.peers import Peers
from parley.deployments.directory.server import Directory
from parley.deployments.link.client import LinkedWorkers
from parley.deployments.link.server import LinkServer
from parley.deployments.websocket_server import ShortcutProtocol
from parley.engines.host import Host

POLL_SECONDS = 0.005
REST_SECONDS = 60  # only keeps a broken run from hanging


class LocalCluster:
    """Stands in for Serve. As there, each worker loads engines of its own, and they die with it."""

    def __init__(self, settings, threads):
        self.links = []
        self.killed = []  # the names of workers that an ingress has given up
        self.grants = 0  # the calls that would have gone through Serve
        self.removed_models = set()
        self._settings = settings
        self._threads = threads
        self._numbers = itertools.count()
        self._closing = []

    async def add(self, models=None, weights=None):
        """A new worker. It may have only some of the `models`, or claim to have other `weights`."""
        host = Host("cpu", self._threads)
        await host.load([spec for spec in self._settings.specs() if models is None or spec.name in models])
        host.weights |= weights or {}
        link = LinkServer(host, self._settings, f"worker-{next(self._numbers)}")
        await link.listen("127.0.0.1")
        self.links.append(link)
        return link

    def remove(self, link):
        """As abruptly as a process dies."""
        self.links.remove(link)
        for connection in link._listener._server.connections:
            connection.transport.abort()
        for place in list(link._places.values()):
            link._cancel(place)
        closing = asyncio.create_task(_close_worker(link))
        self._closing.append(closing)
        return closing

    async def close(self):
        for link in list(self.links):
            self.remove(link)
        await asyncio.gather(*self._closing)

    def workers(self, model):
        return [link._name for link in self.links]

    async def grant(self, model, worker):
        self.grants += 1
        return {link._name: link.grant for link in self.links}[worker]

    async def status(self, awaited=()):
        return [link.status() for link in self.links]

    def serves(self, model):
        return model not in self.removed_models

    async def is_removed(self, model):
        return not self.serves(model)

    def loading(self, model):
        return []

    async def kill(self, grant):
        self.killed.append(grant.worker)
        await asyncio.gather(*(self.remove(link) for link in self.links[:] if link._name == grant.worker))


async def _close_worker(link):
    await link.close()
    await link._host.close()


class _Uvicorn(uvicorn.Server):
    """uvicorn's own polls, and takes a fifth of a second to stop."""

    def __init__(self, app):
        super().__init__(
            uvicorn.Config(app, interface="asgi3", ws=ShortcutProtocol, log_level="warning", lifespan="off")
        )
        self.stopping = asyncio.Event()

    async def main_loop(self):
        await self.on_tick(0)  # it sets the default headers
        await self.stopping.wait()

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        while self.server_state.connections or self.server_state.tasks:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)


class LocalIngress:
    async def start(self, settings, cluster, directory):
        def call(method, *arguments):
            answer = asyncio.get_running_loop().create_future()
            answer.set_result(method(directory(), *arguments))
            return answer

        self._directory = directory
        self._workers = LinkedWorkers(cluster, len(settings.api_keys))
        self._peers = Peers("127.0.0.1")
        await self._peers.start()
        self._directory_client = DirectoryClient(call, self._peers)
        with _recording_shares() as self._shares:
            self.front = Front(settings, self._workers, self._directory_client)
        self.grpc = f"127.0.0.1:{await self.front.listen()}"
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply would wait 40 ms for an ACK
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._uvicorn = _Uvicorn(self._attend)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))

    async def _attend(self, scope, receive, send):
        if not await self.front.door.turns_away(scope, receive, send):
            await self.front.http(scope, receive, send)

    async def stop(self):
        self._uvicorn.stopping.set()
        await self._serving
        await self.front.stop()
        await self.front.leave()
        self._directory_client.close()
        self._directory().leave(self._peers.grant)
        await self._peers.close()
        await self._workers.close()

    def held(self):
        """All that it would not hold at rest."""
        held = {
            "jobs": len(self.front._jobs._open),
            "correlation IDs": len(self.front._sequences._held),
            "claims in the directory": len(self._directory_client.ids.held) + len(self._directory_client.slots.held),
            "attempts on links": sum(len(link.attempts) for link in self._open_links()),
        }
        for number, (owner, shares) in enumerate(self._shares):
            held[f"shares {number}, of {owner}"] = shares.used
        return {name: count for name, count in held.items() if count}

    def _open_links(self):
        return [contact.link for contact in self._workers._roster._contacts.values() if contact.link]


@contextlib.contextmanager
def _recording_shares():
    """Every limit of an ingress is a `Shares`: of jobs, connections, bodies, decoders and the audio spool."""
    made = []
    initialise = Shares.__init__

    def record(shares, *arguments, **keywords):
        initialise(shares, *arguments, **keywords)
        made.append((sys._getframe(1).f_globals["__name__"], shares))

    with mock.patch.object(Shares, "__init__", record):
        yield made


class LocalServer:
    """It has an event loop of its own, so that it serves tests of any kind."""

    def __init__(self, args, threads=2):
        self.args = args | {"grpc": {"port": 0}}
        self.settings = Settings.read(args)
        self.cluster = LocalCluster(self.settings, threads)
        self.directory = open_directory()
        self.grpc_of = {}  # by each ingress's URL
        self.front_of = {}
        self._ingresses = []
        self._stack = contextlib.ExitStack()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self):
        self.run(self.cluster.add())
        self.url = self._stack.enter_context(self.ingress())
        self.grpc = self.grpc_of[self.url]
        self.http = self._stack.enter_context(_client(self.url, timeout=300))
        return self

    def __exit__(self, *_):
        self._stack.close()
        self.run(self.cluster.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    @property
    def link(self):
        """Of the oldest worker."""
        return self.cluster.links[0]

    @property
    def host(self):
        return self.link._host

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextlib.contextmanager
    def ingress(self, **args):
        """Another ingress in front of the same workers, perhaps with other settings. Gives its URL."""
        ingress = LocalIngress()
        self.run(ingress.start(Settings.read(self.args | args), self.cluster, lambda: self.directory))
        self.grpc_of[ingress.url] = ingress.grpc
        self.front_of[ingress.url] = ingress.front
        self._ingresses.append(ingress)
        try:
            yield ingress.url
        finally:
            self.run(ingress.stop())

    def assert_at_rest(self):
        """The workers hold nothing, and nor does any ingress: not even one that was stopped since the last call."""
        deadline = time.monotonic() + REST_SECONDS
        while (held := self.run(self._held())) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._ingresses = [each for each in self._ingresses if not each._serving.done()]  # so a leak fails one test
        assert not held, f"the server is not at rest: {held}"

    async def _held(self):
        held = {ingress.url: ingress.held() for ingress in self._ingresses}
        for link in self.cluster.links:
            status = link.status()
            held[status.name] = status if any(status.jobs.values()) or status.kv_blocks_in_use else None
        return {name: what for name, what in held.items() if what}


def open_directory():
    """One that answers at once. A new one would first wait for the reports of ingresses that ran before it."""
    with mock.patch("parley.deployments.directory.server.GATHERING_SECONDS", 0):
        return Directory()


def _client(url, timeout):
    """There is no TLS here, and loading the certificates takes longer than most requests."""
    return httpx.Client(base_url=url, timeout=timeout, trust_env=False, verify=False)


def counts(url):
    with _client(url, timeout=30) as http:
        status = http.get("/v2/status").json()
    return status["requests"], status["sequences"], status["kv_blocks_in_use"]


def assert_at_rest(url):
    """By `/v2/status`, for any server. `LocalServer.assert_at_rest` also looks inside the ingresses."""
    eventually(lambda: counts(url) == (0, 0, 0))
