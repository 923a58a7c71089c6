"""Two servers on one machine, each on a Ray of its own, keep their requests apart."""

import contextlib
from pathlib import Path

import httpx
import psutil
import pytest

from load_tests.cluster import eventually, served, small_config
from load_tests.faults import INGRESS
from parley.deployments.variables import haproxy_can_run
from tests.support import tiny

pytestmark = [pytest.mark.own_cluster, pytest.mark.skipif(not haproxy_can_run(), reason="HAProxy runs only on Linux")]

ASKS = 20  # on a shared port, each would have an even chance to reach the wrong server


def serve(name, source):
    model = {"task": "generate", "source": str(source), "kernels": False}
    return served(small_config(models={name: model}), ("parley", "serve"))


def model_names(url):
    return [card["id"] for card in httpx.get(f"{url}/v1/models", timeout=300, trust_env=False).json()["data"]]


def fallback_in_use(server):
    """The address to which HAProxy sends what no ingress takes."""
    for haproxy in server.processes("haproxy.cfg"):
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):  # it has handed over, or has no fallback yet
            config = Path(next(word for word in haproxy.cmdline() if word.endswith("haproxy.cfg")))
            return next(line.split()[2] for line in config.read_text().splitlines() if line.endswith("backup"))
    return None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = tiny.save_decoder(tmp_path_factory.mktemp("llm"))
    with serve("ours", source) as ours, serve("theirs", source) as theirs:
        eventually(lambda: fallback_in_use(ours) and fallback_in_use(theirs), 300)
        yield ours


def check_fallback(server):
    url = f"http://{eventually(lambda: fallback_in_use(server), 300)}"
    assert [model_names(url) for _ in range(ASKS)] == [["ours"]] * ASKS


def test_what_no_ingress_takes_stays_with_its_server(server):
    check_fallback(server)


@pytest.mark.thorough
def test_the_next_controller_knows_where_the_fallback_listens(server):
    (controller,) = server.processes("ray::ServeController")
    haproxies = set(server.processes("haproxy.cfg"))
    controller.kill()
    server.processes(INGRESS)[0].kill()  # so that the next controller writes HAProxy's routes
    eventually(lambda: set(server.processes("haproxy.cfg")) - haproxies and server.ready(), 300)
    check_fallback(server)
