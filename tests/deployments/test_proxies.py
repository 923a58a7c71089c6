"""The real HAProxy and uvicorn as Serve sets them up with our hook, before a small application and with no Ray."""

import asyncio
import contextlib
import itertools
import os
import re
import resource
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import uvicorn
import uvloop
import websockets.http11
from fastapi import FastAPI, Request, Response, WebSocket
from ray.serve._private import haproxy
from ray.serve._private.http_util import start_asgi_http_server
from ray.serve.config import HTTPOptions
from websockets import InvalidStatus
from websockets.asyncio.client import connect

from load_tests.cluster import eventually, free_port
from parley.deployments import http_server, ray_compat
from parley.deployments.haproxy import SERVES_LOG_TARGET, configure_haproxy
from parley.deployments.variables import haproxy_can_run

RELEASED_LOG_TARGET = "{} local0 info\n nosplice #"


@pytest.fixture(autouse=True)
def hook(monkeypatch):
    """Undone after each test."""
    for owner, name in [
        (uvicorn, "Config"),
        (uvicorn, "Server"),
        (websockets.http11, "MAX_LINE_LENGTH"),
        (haproxy, "HAPROXY_CONFIG_TEMPLATE"),
        (haproxy, "HAProxyApi"),
        (haproxy, "start_metrics_wsgi_server"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    http_server.configure_uvicorn()


@contextlib.asynccontextmanager
async def replica(thawed=None):
    """Gives its port. While `thawed` is clear, it answers no request."""
    app = FastAPI()

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def answer(request: Request):
        await request.body()
        if thawed:
            await thawed.wait()
        return Response(str(len(request.url.query)))

    @app.websocket("/")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text)

    options = HTTPOptions(host="127.0.0.1", port=free_port())
    serving, server = await start_asgi_http_server(app, options, event_loop=asyncio.get_running_loop())
    await until(lambda: server.started)
    try:
        yield options.port
    finally:
        server.should_exit = server.force_exit = True
        await serving


@contextlib.asynccontextmanager
async def proxy(*ports, **settings):
    if not haproxy_can_run():
        pytest.skip("HAProxy runs only on Linux")
    configure_haproxy()
    options = HTTPOptions(host="127.0.0.1", port=free_port())
    config = haproxy.HAProxyConfig(http_options=options, metrics_auth_required=True, metrics_enabled=False, **settings)
    api = haproxy.HAProxyApi(cfg=config, config_file_path=haproxy.RAY_SERVE_HAPROXY_CONFIG_FILE_LOC)
    api.port = options.port
    route(api, *ports)
    try:
        await api.start()
        yield api
    finally:
        await api.stop()


def route(api, *ports):
    servers = [haproxy.ServerConfig(f"replica-{port}", "127.0.0.1", port) for port in ports]
    api.set_backend_configs({"app": haproxy.BackendConfig("app", "/", servers=servers)} if ports else {})


@pytest.fixture(params=["haproxy", "default"])
def front(request):
    """Starts a server behind either proxy, and gives its port."""

    @contextlib.asynccontextmanager
    async def start():
        async with replica() as port:
            if request.param == "default":
                yield port
            else:
                async with proxy(port) as api:
                    yield api.port

    return start


async def until(check):
    await asyncio.to_thread(eventually, check)


async def get(port, target="/"):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        return await http.get(f"http://127.0.0.1:{port}{target}")


async def test_a_silent_or_trickling_connection_is_closed_and_an_open_call_is_not(front, monkeypatch):
    async def closed(opening, drop):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(opening)
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while not reader.at_eof():
                writer.write(drop)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(reader.read(4096), 0.2)

    async def slow_body():
        yield b"first"
        await closing
        yield b"last"

    monkeypatch.setattr(http_server, "HEAD_SECONDS", 1)
    whole, begun = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", b"GET / HTTP/1.1\r\nHost: "
    async with front() as port, connect(f"ws://127.0.0.1:{port}/", proxy=None) as call, asyncio.timeout(30):
        closing = asyncio.gather(closed(b"", b""), closed(begun, b"a"), closed(whole + begun, b"a"))
        async with httpx.AsyncClient(trust_env=False) as http:
            assert (await http.post(f"http://127.0.0.1:{port}/", content=slow_body())).status_code == 200
        await call.send("still here")
        assert await call.recv() == "still here"


async def test_a_long_query_passes_and_a_longer_one_is_told_the_limit(front):
    query = "hotwords=" + "a" * 60_000
    async with front() as port:
        assert (await get(port, f"/?{query}")).text == str(len(query))
        async with connect(f"ws://127.0.0.1:{port}/?{query}", proxy=None):
            pass
        for length in (70_000, 100_000):
            with pytest.raises(InvalidStatus) as caught:
                await connect(f"ws://127.0.0.1:{port}/?{'a' * length}", proxy=None)
            assert caught.value.response.status_code == 400 and b"over 64 KiB" in caught.value.response.body


async def test_a_header_with_no_end_is_not_kept(front):
    async with front() as port, asyncio.timeout(5):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\nHost: " + b"a" * 140_000)
        assert b" 400 " in await reader.readline()
        writer.close()


async def test_a_websocket_is_not_compressed(front):
    async with front() as port, connect(f"ws://127.0.0.1:{port}/", proxy=None, compression="deflate") as call:
        assert call.protocol.extensions == []


async def test_silent_connections_past_serves_own_limit_lock_nobody_out():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 10_000:
        pytest.skip("needs `ulimit -Hn` of 10,000")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_000), hard))
    async with replica() as port, proxy(port) as api:
        with contextlib.ExitStack() as silent:
            first, *_ = [silent.enter_context(socket.create_connection(("127.0.0.1", api.port))) for _ in range(4200)]
            assert (await get(api.port)).status_code == 200
            with pytest.raises(BlockingIOError):  # so it was not their timeout that made room
                first.recv(1, socket.MSG_DONTWAIT)


async def test_past_the_room_that_the_file_limit_leaves_a_connection_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 256))
    async with replica() as port, proxy(port) as api:
        with contextlib.ExitStack() as silent:
            for _ in range(100):
                silent.enter_context(socket.create_connection(("127.0.0.1", api.port)))
            with pytest.raises((httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.ConnectError)):
                await get(api.port)


async def test_no_other_user_reaches_haproxys_files_and_they_go_with_it():
    async with proxy() as api:
        admin = Path(api.cfg.socket_path)
        assert stat.S_IMODE(os.lstat(admin).st_mode) == 0o600
        assert stat.S_IMODE(os.lstat(admin.parent).st_mode) == 0o700
        assert Path(api.config_file_path).parent == admin.parent
    assert not admin.parent.exists()


@pytest.mark.parametrize("target", [SERVES_LOG_TARGET, RELEASED_LOG_TARGET.format(SERVES_LOG_TARGET)])
def test_haproxy_logs_to_no_syslog_unasked(target, tmp_path):
    configure_haproxy()
    api = haproxy.HAProxyApi(cfg=haproxy.HAProxyConfig(log_target=target), config_file_path=str(tmp_path / "config"))
    api._generate_config_file_internal()
    shutil.rmtree(Path(api.cfg.socket_path).parent)
    assert "frontend" in (written := (tmp_path / "config").read_text()) and SERVES_LOG_TARGET not in written


async def test_a_log_that_is_asked_for_has_no_query():
    with socket.socket(type=socket.SOCK_DGRAM) as syslog:
        syslog.bind(("127.0.0.1", 0))
        syslog.settimeout(30)
        target = RELEASED_LOG_TARGET.format(f"127.0.0.1:{syslog.getsockname()[1]}")
        async with replica() as port, proxy(port, log_target=target) as api:
            await get(api.port, "/listen?prompt=my-diary")
            lines = (syslog.recv(65536) for _ in itertools.count())
            line = await asyncio.to_thread(next, (line for line in lines if b"/listen" in line))
    assert b" 200 " in line and b"diary" not in line


async def test_a_killed_haproxy_comes_back_by_itself_with_its_routes():
    async with replica() as port, proxy() as api:
        starting = await get(api.port)
        assert (starting.status_code, starting.headers["retry-after"]) == (503, "1")
        api._proc.kill()
        await api._proc.wait()
        route(api, port)
        await api.reload()  # an update that finds it dead is not lost

        killed = api._proc
        killed.kill()
        await until(lambda: api._proc is not killed)
        assert (await get(api.port)).status_code == 200
        assert await api.is_running()


async def test_so_does_one_that_took_over_from_another_which_still_has_a_call():
    async with replica() as port, proxy(port) as api, connect(f"ws://127.0.0.1:{api.port}/", proxy=None):
        first = api._proc
        await api.reload()
        killed = api._proc
        killed.kill()
        await until(lambda: api._proc is not killed)
        assert first is not killed and first.returncode is None
        assert (await get(api.port)).status_code == 200


async def test_so_does_one_whose_start_outlasted_the_pause_after_a_restart(monkeypatch):
    hand_over = ray_compat.HAProxy.hand_over

    async def slowly(api):
        await asyncio.sleep(1)
        await hand_over(api)

    async with replica() as port, proxy(port) as api:
        monkeypatch.setattr("parley.deployments.haproxy.RESTART_PAUSE_SECONDS", 0.5)
        monkeypatch.setattr(ray_compat.HAProxy, "hand_over", slowly)
        first = api._proc
        first.kill()
        await until(lambda: api._proc is not first)
        async with connect(f"ws://127.0.0.1:{api.port}/", proxy=None):
            await api.reload()
            killed = api._proc
            killed.kill()
            await until(lambda: api._proc is not killed)


async def test_a_frozen_ingress_gets_no_new_requests_and_keeps_its_calls(monkeypatch):
    monkeypatch.setattr("parley.deployments.haproxy.CHECK_TIMEOUT_SECONDS", 1)
    thawed = asyncio.Event()
    thawed.set()
    async with replica(thawed) as frozen, proxy(frozen) as api, replica() as other:
        async with connect(f"ws://127.0.0.1:{api.port}/", proxy=None) as call:
            route(api, frozen, other)
            await api.reload()
            thawed.clear()
            async with asyncio.timeout(9):  # Serve's own checks take 10 s at the least
                while (await api.get_all_stats())["app"][f"replica-{frozen}"].status != "DOWN":  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            assert [(await get(api.port)).status_code for _ in range(4)] == [200] * 4
            await call.send("still here")
            assert await call.recv() == "still here"
        thawed.set()


SLOW_PROXY = """
from unittest.mock import Mock, patch

from parley.processes import prepare

prepare()
from ray.serve._private import proxy_state

actor = Mock(actor_id="actor", worker_id="worker", log_file_path="log")
with patch.object(proxy_state, "metrics"):
    state = proxy_state.ProxyState(actor, "proxy", "node", "127.0.0.1", "instance")
    state.reconcile()  # asks whether it is ready
    state.reconcile()  # and then whether it is healthy
print(*actor.is_ready.call_args.args, *actor.is_healthy.call_args.args)
"""


def test_a_proxy_on_a_busy_machine_is_given_time():
    """In a process of its own, since the whole hook cannot be undone."""
    output = subprocess.check_output([sys.executable, "-c", SLOW_PROXY], text=True)
    assert [float(seconds) for seconds in output.split()] == [120, 120]


def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_uvloop():
    async def turns_to_accept(count):
        options = HTTPOptions(host="127.0.0.1", port=free_port())
        serving, server = await start_asgi_http_server(FastAPI(), options, event_loop=asyncio.get_running_loop())
        await until(lambda: server.started)
        with contextlib.ExitStack() as connections:
            for _ in range(count):
                connections.enter_context(socket.create_connection((options.host, options.port)))
            turns = 0
            while len(server.server_state.connections) < count:
                await asyncio.sleep(0)
                turns += 1
        server.should_exit = server.force_exit = True
        await serving
        return turns

    assert uvloop.run(turns_to_accept(100)) < 10


@pytest.mark.parametrize(
    ("given", "taken"), [(b"caf\xe9", "caf%E9"), (b"x" * 500, "x{128}"), (b"", "[0-9a-f-]{36}"), (b"call 7", "call 7")]
)
async def test_serve_gets_a_request_id_that_it_can_decode_and_that_the_log_will_have(front, given, taken):
    async with front() as port, httpx.AsyncClient(trust_env=False) as http:
        reply = await http.get(f"http://127.0.0.1:{port}/", headers={b"x-request-id": given})
    assert re.fullmatch(taken, reply.headers["x-request-id"])
