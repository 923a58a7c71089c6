"""Parley on a running cluster of two nodes, under a prefix, with other teams' applications and programs beside it."""

import asyncio
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from load_tests.cluster import eventually, served, small_config
from load_tests.faults import WORKER
from load_tests.random_models import save_tiny_recogniser
from parley import Client
from tests.app.conftest import CHAT_TEMPLATE, TINY_CONTEXT
from tests.app.jobs.test_failover import LETTERS
from tests.deployments.on_ray.test_serve_run import NEIGHBOUR
from tests.support import tiny
from tests.support.audio import packed
from tests.support.models import CLIPS, ROOT
from tests.support.voices import TINY, save_tiny_voice

pytestmark = pytest.mark.own_cluster

TEAM = Path(__file__).with_name("team.py")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    llm = tiny.save_decoder(folder("llm"), max_position_embeddings=TINY_CONTEXT)
    models = {
        "llm": {"task": "generate", "source": str(llm), "chat_template": CHAT_TEMPLATE, "defaults": LETTERS},
        "asr": {"task": "transcribe", "source": str(save_tiny_recogniser(folder("asr")))},
        "tts": {"task": "speak", "source": str(save_tiny_voice(folder("tts"))), "voices": [TINY]},
    }
    config = small_config(models=models, workers={"replicas": 2})
    config["applications"][0]["route_prefix"] = "/parley"
    config["applications"] += [
        {"name": "neighbour", "route_prefix": "/neighbour", "import_path": "app:application"},
        {"name": "helpdesk", "route_prefix": "/helpdesk", "import_path": "compose:application"},
    ]
    files = NEIGHBOUR | {"compose.py": (ROOT / "examples/compose.py").read_text()}
    with served(config, files=files, nodes=[{"num_cpus": 2}] * 2) as running:
        eventually(lambda: len(running.status()["workers"]) == 2, 300)
        root = running.url.removesuffix("/parley")
        for route in "/neighbour", "/helpdesk":
            eventually(lambda route=route: route in httpx.get(f"{root}/-/routes", trust_env=False).text, 300)
        yield running


def test_the_handle_gives_what_http_does_and_cancelling_frees_the_work(server):
    server.run_on_cluster(sys.executable, "-P", TEAM, "handle", server.url)


def test_ray_data_transcribes_a_folder_into_parquet_and_answers_prompts(server):
    server.run_on_cluster(sys.executable, "-P", TEAM, "data", server.url)


async def test_a_composed_deployment_answers_as_http_does_even_when_a_worker_is_killed(server):
    recording = packed(np.tile(CLIPS["train"].samples, 30), "wav", "pcm_s16le")
    with Client(server.url) as client:
        question = client.transcribe(recording).text
        messages = [{"role": "system", "content": "Answer in one sentence. "}, {"role": "user", "content": question}]
        expected = client.speak(client.generate(messages, max_tokens=48, temperature=0).text)
    assert len(expected) > 10_000

    def kill_a_busy_worker():
        victim = server.processes(WORKER)[0]
        eventually(lambda: all(worker["sequences"] for worker in server.status()["workers"]))
        victim.kill()

    async with httpx.AsyncClient(base_url=server.url.removesuffix("/parley"), timeout=120, trust_env=False) as http:
        assert (await http.get("/neighbour")).status_code == 200
        asking = (http.post("/helpdesk", content=recording, headers={"x-request-id": "asker"}) for _ in range(12))
        _, *answers = await asyncio.gather(asyncio.to_thread(kill_a_busy_worker), *asking)
        lines = (await http.get("/parley/metrics")).text.splitlines()
    eventually(lambda: "id=asker method=POST route=/v1/audio/speech" in server.log)
    assert all(answer.content == expected for answer in answers)
    assert sum(float(line.split()[-1]) for line in lines if line.startswith("parley_failovers_total")) > 0
