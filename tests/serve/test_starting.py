"""Other ways to start on real Ray: the default proxy, and `parley serve`."""

import asyncio
import ipaddress
import signal

import httpx

from load_tests.cluster import eventually, served, small_config
from parley.bench import text
from parley.bench.speech import END, stream
from tests.serve.checks import check_vanishing_clients, generate
from tests.support import tiny
from tests.support.models import CLIPS, PROMPTS
from tests.triton.support import check_tritons_clients


async def test_the_default_proxy():
    with served(small_config(), haproxy=False) as server:
        assert not server.processes("haproxy.cfg")
        transcript = await stream(server.url, [*CLIPS["harbour"].frames(), END], every=0.05)
        assert len(transcript.of("final")) == 2 and transcript.of("partial") and transcript.text
        async with text.client(server.url) as http:
            assert (await generate(http, PROMPTS[0])).startswith(" Paris.")
        await check_vanishing_clients(server.url)
        await asyncio.to_thread(check_tritons_clients, server)


def test_parley_serve_stays_on_loopback_and_stops_cleanly(tmp_path):
    config = small_config(models={"llm": {"task": "generate", "source": str(tiny.save_decoder(tmp_path))}})
    with served(config, ("parley", "serve"), files={"app.py": "raise SystemExit"}) as server:
        reply = httpx.post(f"{server.url}/v2/models/llm/generate", json={"text_input": "abc", "max_tokens": 1})
        assert reply.json()["text_output"].startswith("abc")
        for process in server.processes():
            listening = [
                ipaddress.ip_address(each.laddr.ip) for each in process.net_connections() if each.status == "LISTEN"
            ]
            # Ray hard-codes the address of one gRPC port in each replica.
            assert sum(address.is_unspecified for address in listening) <= ("ServeReplica" in process.cmdline()[0])
        eventually(lambda: "Loading llm" in server.log and "Parley is ready" in server.log)
        assert server.stop(signal.SIGTERM) == 0
        eventually(lambda: not server.processes())


def test_parley_serve_ends_with_the_cause_if_a_model_cannot_load(tmp_path):
    llm = {"task": "generate", "source": str(tiny.save_decoder(tmp_path)), "context_length": 9999}
    with served(small_config(models={"llm": llm}), ("parley", "serve"), wait=False) as server:
        assert server.process.wait(300) == 1
        assert server.log.splitlines()[-1].endswith(
            "models.llm cannot be served: its `context_length` can be 512 at most."
        )
