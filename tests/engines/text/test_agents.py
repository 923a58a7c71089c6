"""Conformance through the routes: what agents need, on each engine and through a failover."""

import asyncio
import os
from collections import Counter

import pytest

from parley.deployments.link.server import LinkServer
from parley.engines.text.types import Progress
from tests.support import agent_checks
from tests.support.agent_checks import CHECKS, QUESTION, TOOLS, connect
from tests.support.local import LocalServer
from tests.support.models import SMOL, VLLM_ON_CPU

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

ENGINES = {"kernels": {}, "vllm": {"engine": "vllm", "vllm": VLLM_ON_CPU}}


@pytest.fixture(scope="module", params=[os.environ.get("PARLEY_TEST_ENGINES", "kernels").split()[0]])
def server(request):
    llm = {"task": "generate", "source": SMOL, "context_length": 1024} | ENGINES.get(request.param, {"kernels": False})
    with LocalServer({"models": {"llm": llm}}) as server:
        yield server


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_agents(server, check):
    with connect(server.url) as client:
        check(client)
    server.assert_at_rest()


def test_calls_begun_replies_and_responses_outlive_a_move_at_every_few_tokens(server, monkeypatch):
    """A worker that gives its jobs back loses their state as one that dies does, and need not load again."""
    begun = [*QUESTION, {"role": "assistant", "content": "<tool_call> Well,", "prefix": True}]

    def work(client):
        (call,) = agent_checks.chat(client, begun, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls
        events = agent_checks.events(client, input=QUESTION, max_output_tokens=12)
        return call.function, "".join(event.delta for event in events if event.type == "response.output_text.delta")

    pass_on, sent, moves = LinkServer._pass_on, Counter(), []

    def pass_on_and_evict(link, name, event):
        pass_on(link, name, event)
        sent[type(event)] += 1
        count = sent[type(event)]
        # A guided reply that comes whole reports only progress. It starts over after a move, so it gets just one.
        is_due = count == 5 if isinstance(event, Progress) else count % 5 == 0
        if is_due and link._places:
            moves.append(name)
            asyncio.get_running_loop().call_soon(link._evict_all)

    with connect(server.url) as client:
        expected = work(client)
        monkeypatch.setattr(LinkServer, "_pass_on", pass_on_and_evict)
        assert work(client) == expected and len(moves) >= 3
    server.assert_at_rest()
