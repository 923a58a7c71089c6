"""During an update, processes whose links differ refuse each other, and say why."""

import asyncio
import contextlib
import zlib
from dataclasses import dataclass, replace
from types import SimpleNamespace

import msgspec
import pytest
from ray.serve._private.replica import UserCallableWrapper
from ray.serve.exceptions import RayServeException
from websockets import ConnectionClosed, InvalidStatus
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from parley.app.backend import Terms
from parley.deployments import ray_compat
from parley.deployments.link.client import LinkedWorkers
from parley.deployments.link.listener import Listener
from parley.deployments.link.roster import OtherVersionError
from parley.deployments.link.wire import LINK_VERSION, OTHER_VERSION, TYPE_NAMES, VERSION_HEADER, Grant
from parley.engines.text.types import TextRequest
from parley.engines.types import ParleyError

SHORT = {"text_input": "Once", "max_tokens": 2}


def digest(*types):
    """Of the names of their fields, however deep."""
    _, schemas = msgspec.json.schema_components(types)
    fields = sorted((schema["title"], list(schema.get("properties", ()))) for schema in schemas.values())
    return zlib.crc32(repr(fields).encode())


def test_what_travels_changes_only_with_its_version():
    """If this fails, raise the version and record the new pair."""
    tasks = ("", "generate", "transcribe", "speak")
    messages = [kind for kind, name in TYPE_NAMES.items() if name.rpartition(".")[0] in tasks]
    assert (LINK_VERSION, digest(*messages)) == (6, 3671537525)


@pytest.mark.parametrize("version", [None, LINK_VERSION + 1], ids=["the first release", "a later one"])
async def test_a_worker_refuses_the_link_of_another_version(server, caplog, version):
    grant = server.link.grant
    headers = {"Authorization": grant.authorization} | ({VERSION_HEADER: str(version)} if version else {})
    server.link._listener._refused_versions.clear()
    with pytest.raises(InvalidStatus, match="426") as refused:
        await connect(grant.address, additional_headers=headers, proxy=None)
    assert refused.value.response.body.decode().strip() == OTHER_VERSION.message
    assert f"link version {version or 'none'} is refused: this worker's is {LINK_VERSION}" in caplog.text


def test_an_ingress_whose_workers_are_all_of_another_version_says_so_at_once(server, monkeypatch):
    async def replace_worker():
        server.cluster.remove(server.link)
        return await server.cluster.add()

    with monkeypatch.context() as older:
        refuse = lambda _listener, socket, _request: socket.respond(426, "")  # noqa: E731
        older.setattr(Listener, "_check_handshake", refuse)
        other_version = server.run(replace_worker())
    status = other_version.status
    monkeypatch.setattr(other_version, "status", lambda: replace(status(), link_version=LINK_VERSION - 1))
    reply = server.http.post("/v2/models/llm/generate", json=SHORT)
    assert (reply.status_code, reply.json()["error"]) == (503, OTHER_VERSION.message)
    assert server.http.get("/v2/health/ready").status_code == 400

    server.run(server.cluster.add())
    assert server.http.post("/v2/models/llm/generate", json=SHORT).status_code == 200
    assert server.http.get("/v2/health/ready").status_code == 200
    server._loop.call_soon_threadsafe(server.cluster.remove, other_version)


@dataclass
class OneWorker:
    reply: Grant | Exception

    def workers(self, model):
        return ["old"]

    async def grant(self, model, worker):
        if isinstance(self.reply, Exception):
            raise self.reply
        return self.reply

    def serves(self, model):
        return True

    def loading(self, model):
        return []


@pytest.mark.parametrize("how", ["its link states no version", "it gives no grant"])
async def test_an_ingress_refuses_a_worker_of_the_first_release(caplog, how):
    frames = []

    async def attend(socket):
        with contextlib.suppress(ConnectionClosed):
            frames.append(await socket.recv())

    async with serve(attend, "127.0.0.1", 0) as old_link:
        grant = Grant(f"ws://127.0.0.1:{old_link.sockets[0].getsockname()[1]}", "", "old")
        workers = LinkedWorkers(OneWorker(OtherVersionError() if how == "it gives no grant" else grant))
        for _ in range(2):
            with pytest.raises(ParleyError) as refused:
                await asyncio.wait_for(workers.place("job", TextRequest("llm", "a"), Terms.NEW, None, 1), 60)
            assert refused.value.failure == OTHER_VERSION
        await workers.close()
    assert not frames
    assert caplog.text.count(f"is refused: its link version is not {LINK_VERSION}") == 1


def test_serves_error_for_a_worker_without_a_grant_is_recognised():
    first_release = SimpleNamespace(_callable=object(), _is_function=False, _cached_user_method_info={})
    with pytest.raises(RayServeException, match=ray_compat.NO_SUCH_METHOD):
        UserCallableWrapper.get_user_method_info(first_release, "grant")
