"""A worker and an ingress in this process: real engines, link, routes and sockets, and no Ray."""

import asyncio
import contextlib
import socket
import threading
import time

import httpx
import uvicorn

from app.front import Front
from app.settings import Settings
from deployments.directory import Directory, DirectoryClient
from deployments.link.client import LinkedBackend
from deployments.link.server import LinkServer
from deployments.peers import Peers
from engines.host import Host


class LocalWorkers:
    def __init__(self, link):
        self._link = link

    def lease(self, job, model, task):
        return self._link.lease(job, task)

    async def status(self):
        return [self._link.status("local")]


class LocalServer:
    """It has an event loop of its own, so that it serves tests of any kind."""

    def __init__(self, args):
        self.args, self.settings = args | {"grpc": {"port": 0}}, Settings.read(args)
        self.grpc_of = {}  # each ingress's gRPC address, by its URL
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.directory = Directory()
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.run(self._start_worker())
        self.url = self._stack.enter_context(self.ingress())
        self.grpc = self.grpc_of[self.url]
        self.http = self._stack.enter_context(httpx.Client(base_url=self.url, timeout=300, trust_env=False))
        return self

    def __exit__(self, *_):
        self._stack.close()
        self.run(self.link.close())
        self.run(self.host.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextlib.contextmanager
    def ingress(self, **args):
        """Another ingress in front of the same worker, perhaps with other settings."""
        backend = LinkedBackend(LocalWorkers(self.link))
        front, ids, peers, grpc_port = self.run(self._start_front(Settings.read(self.args | args), backend))
        server = uvicorn.Server(uvicorn.Config(front.http, log_level="warning", lifespan="off"))
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        serving = asyncio.run_coroutine_threadsafe(server.serve([listener]), self._loop)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.grpc_of[url] = f"127.0.0.1:{grpc_port}"
        try:
            yield url
        finally:
            server.should_exit = True
            serving.result()
            self.run(front.close())
            self._loop.call_soon_threadsafe(ids.close)
            self._loop.call_soon_threadsafe(self.directory.leave, peers.grant)
            self.run(peers.close())
            self.run(backend.close())

    async def _start_front(self, settings, backend):
        def call(method, *arguments):
            answer = self._loop.create_future()
            answer.set_result(getattr(self.directory, method)(*arguments))
            return answer

        peers = Peers("127.0.0.1")
        await peers.start()
        ids = DirectoryClient(call, peers)
        front = Front(settings, backend, ids)
        return front, ids, peers, await front.start_grpc()

    async def _start_worker(self):
        self.host = Host("cpu", threads=2)
        await self.host.load(self.settings.specs())
        self.link = LinkServer(self.host, self.settings.limits)
        await self.link.listen("127.0.0.1")


def counts(url):
    status = httpx.get(f"{url}/v2/status", timeout=30, trust_env=False).json()
    return status["requests"], status["sequences"], status["kv_blocks_in_use"]


def eventually(check, seconds=60):
    """The deadline only keeps a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def assert_at_rest(url):
    eventually(lambda: counts(url) == (0, 0, 0))
