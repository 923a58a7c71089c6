"""`parley serve` as an operator lives with it: it starts, is changed under live work, and says what it does."""

import contextlib
import fcntl
import itertools
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from websockets.sync.client import connect

from load_tests.cluster import BIN, CONFIG_FILE, eventually, served, small_config
from load_tests.faults import INGRESS, WORKER
from load_tests.random_models import save_tiny_recogniser
from parley import Client, ClientError
from parley.deployments.local.control import find_servers
from parley.deployments.variables import HOOK
from tests.app.conftest import CHAT_TEMPLATE, ENDLESS_TOKENS, TINY_CONTEXT
from tests.app.jobs.test_failover import HARBOUR, LETTERS
from tests.support import tiny
from tests.support.realtime import Caller
from tests.support.voices import TINY, save_tiny_voice

pytestmark = pytest.mark.own_cluster

HERE = Path(__file__).parent
SHORT = {"max_tokens": 16, "ignore_eos": True}


def decoder(folder, layers):
    source = tiny.save_decoder(folder, max_position_embeddings=TINY_CONTEXT, num_hidden_layers=layers)
    return {"task": "generate", "source": str(source), "chat_template": CHAT_TEMPLATE, "defaults": LETTERS}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its controller is slow. `refusals` has what a client was told while it started."""
    folder = tmp_path_factory.mktemp
    models = {
        "llm": decoder(folder("llm"), layers=2),
        "asr": {"task": "transcribe", "source": str(save_tiny_recogniser(folder("asr")))},
        "tts": {"task": "speak", "source": str(save_tiny_voice(folder("tts"))), "voices": [TINY]},
    }
    config = small_config(models=models, api_keys=["first"], workers={"threads": 1}, limits={"idle_seconds": 900})
    config["controller_options"] = {"runtime_env": {"env_vars": {HOOK: "slow_controller.prepare"}}}
    with served(config, ("parley", "serve"), environment={"PYTHONPATH": str(HERE)}, wait=False) as running:
        running.refusals = set()

        def answers():
            with contextlib.suppress(httpx.ConnectError):
                body = {"text_input": "a", "max_tokens": 1}
                headers = {"authorization": "Bearer first", "x-request-id": "opening"}
                running.reply = httpx.post(
                    f"{running.url}/v2/models/llm/generate", json=body, headers=headers, timeout=300, trust_env=False
                )
                if running.reply.is_success:
                    return True
                running.refusals.add((running.reply.status_code, running.reply.text))
            assert running.process.poll() is None, running.log
            return False

        eventually(answers, 600)
        eventually(lambda: "Parley is ready" in running.log)
        yield running


def rewrite(server, **changes):
    """Gives the new configuration, and the command that applies it."""
    config = yaml.safe_load((server.home / CONFIG_FILE).read_text())
    config["applications"][0]["args"] = server.config["applications"][0]["args"] | changes
    (server.home / CONFIG_FILE).write_text(yaml.safe_dump(config))
    return config, [BIN / "parley", "reload", "--port", str(config["http_options"]["port"])]


def reload(server, **changes):
    config, command = rewrite(server, **changes)
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if not result.returncode:
        server.config = config
    return result


def models_of(server):
    return server.config["applications"][0]["args"]["models"]


@contextlib.contextmanager
def asking(client):
    """Short requests and probes, none of which may fail. Gives the replies' texts."""
    texts, over = [], threading.Event()

    def ask():
        while not over.wait(0.05):
            assert client.ready()
            texts.append(client.generate("Once", **SHORT).text)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask)
        try:
            yield texts
        finally:
            over.set()
            running.result()  # also if the block has failed, since this may be why


def test_the_start_is_calm(server):
    assert {status for status, _ in server.refusals} == {503}
    assert any(re.search(r"still loading (\w+, ){2}\w+\.", text) for _, text in server.refusals)
    assert server.reply.headers.get_list("x-request-id") == ["opening"]
    eventually(lambda: re.search(r"id=opening key=key-1 .* worker=\w+ .* outcome=done", server.log))
    assert "pid=" not in server.log and "llm is ready" in server.log
    assert "ServeController" in Path(re.search(r"messages go to (\S+)", server.log)[1]).read_text()


def test_a_cleaner_of_old_files_finds_its_folders_locked(server):
    control = dict(find_servers())[server.config["http_options"]["port"]]
    log = Path(re.search(r"messages go to (\S+)", server.log)[1])
    for folder in control.parent, log.parent:
        descriptor = os.open(folder, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as systemd-tmpfiles tries
        os.close(descriptor)


def test_keys_change_with_no_model_reloaded(server):
    workers = server.processes(WORKER)
    with Client(server.url, "first") as first, Client(server.url, "second") as second, asking(first):
        with pytest.raises(ClientError):
            second.status()
        assert reload(server, api_keys=["first", "second"]).returncode == 0
        assert all(second.generate("a", max_tokens=1) for _ in range(20))
    assert server.processes(WORKER) == workers
    assert "already" in reload(server).stdout


def test_a_broken_model_changes_nothing_and_says_why(server):
    eventually(lambda: len(server.processes(INGRESS)) == 1)
    replicas = server.processes("ServeReplica")
    with Client(server.url, "first") as client, asking(client) as texts:
        mistyped = reload(server, model={})
        broken = reload(
            server, models={"llm": models_of(server)["llm"] | {"context_length": 10**7}}, api_keys=["other"]
        )
    assert mistyped.returncode == 1 and "Did you mean 'models'?" in mistyped.stderr
    assert broken.returncode == 1 and "models.llm cannot be served: its `context_length`" in broken.stderr
    assert len(set(texts)) == 1
    eventually(lambda: server.processes("ServeReplica") == replicas)


def test_an_interrupted_reload_goes_back(server):
    replicas = server.processes("ServeReplica")
    _, command = rewrite(server, limits={"requests": 7})
    with subprocess.Popen(command) as reloading:
        (loading,) = eventually(lambda: set(server.processes(WORKER)) - set(replicas), 300)
        loading.suspend()  # or it might be ready before the reload goes back
        reloading.kill()
    eventually(lambda: "was interrupted" in server.log, 300)
    with contextlib.suppress(psutil.NoSuchProcess):
        loading.resume()
    eventually(lambda: server.processes("ServeReplica") == replicas)


def test_a_swap_and_an_addition_under_live_work_lose_nothing(server, tmp_path):
    swapped = threading.Event()

    def microphone():
        yield HARBOUR
        swapped.wait()
        yield HARBOUR

    key = {"authorization": "Bearer first"}
    endless = {"max_tokens": ENDLESS_TOKENS // 3, "ignore_eos": True, "temperature": 1, "seed": 1}
    with (
        Client(server.url, "first") as client,
        connect(f"{server.url.replace('http', 'ws')}/v1/realtime", additional_headers=key, proxy=None) as socket,
    ):
        expected_call = list(client.live(HARBOUR * 2, partials=False))
        expected_text = client.generate("Once", **endless | {"max_tokens": 2000}).text
        caller = Caller(socket)
        caller.write("Hello")
        assert caller.ask(max_output_tokens=8)["output"]
        call = client.live(microphone(), partials=False, retries=0)
        heard = [next(call)]
        with contextlib.closing(client.stream("Once", **endless)) as pieces, asking(client) as texts:
            written = next(pieces)
            models = models_of(server) | {"llm": decoder(tmp_path, layers=3), "added": models_of(server)["asr"]}
            assert reload(server, models=models).returncode == 0
            assert client.models("transcribe") == ["added", "asr"]
            swapped.set()
            assert heard + list(call) == expected_call
            caller.write("Hello again")
            assert caller.ask(max_output_tokens=8)["output"]
            new_text = client.generate("Once", **SHORT).text
            eventually(lambda: texts[-1] == new_text)
            assert (written + "".join(pieces)).startswith(expected_text)  # to its end, on the old weights
    assert len([text for text, _ in itertools.groupby(texts)]) == 2
    assert eventually(lambda: re.findall(r"route=/v1/realtime .* outcome=(\w+)", server.log)) == ["done"]


@pytest.mark.thorough
def test_the_server_stays_ready_while_a_model_is_removed(server):
    with Client(server.url, "first") as client, asking(client):
        models = {name: model for name, model in models_of(server).items() if name != "tts"}
        assert reload(server, models=models).returncode == 0
        assert client.models("speak") == []
