"""What each key has used, and what it may use."""

import asyncio
import contextlib
import subprocess
from collections import Counter

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from load_tests.cluster import eventually, free_port
from parley import AsyncClient, Client, ClientError, Final
from parley.app.directory import Rate
from parley.app.settings import Settings
from parley.deployments.directory import rates
from parley.engines.runtime.compute import Urgency
from parley.engines.text.builtin.batcher import Batcher
from parley.engines.text.choice import Choice
from parley.engines.types import SetupError
from tests.app.conftest import ENDLESS_TOKENS
from tests.app.jobs.test_failover import HARBOUR, dying, server  # noqa: F401
from tests.support.local import open_directory
from tests.support.models import CLIPS, ROOT
from tests.support.programs import program

TRAIN = CLIPS["train"]
LONG_PROMPT = "Once upon a time " * 12
TEXT = "The train is late. It leaves at nine, or at ten. We are sorry."


@pytest.fixture
def teams(server, request):  # noqa: F811
    """Starts an ingress with the keys `a` and `b`, the first with some settings. Their names are this test's own."""

    @contextlib.contextmanager
    def start(args=None, **settings):
        keys = [{"name": f"{key}-{suffix}", "key": key} for key in "ab"]
        keys[0] |= settings
        with server.ingress(api_keys=keys, **args or {}) as url:
            yield url

    suffix = abs(hash(request.node.name))
    yield start
    server.directory._rates = open_directory()._rates


def usage(url, key, of=None):
    """By unit, as `key` sees it."""
    text = httpx.get(f"{url}/metrics", headers={"authorization": f"Bearer {key}"}, trust_env=False).text
    sums = Counter()
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        if sample.name.startswith("parley_usage_") and (of is None or sample.labels["key"].startswith(of)):
            sums[sample.name.removeprefix("parley_usage_").removesuffix("_total")] += sample.value
    return +sums


def post(url, key, path, **body):
    return httpx.post(url + path, json=body, headers={"authorization": f"Bearer {key}"}, trust_env=False, timeout=60)


def test_through_failovers_the_counters_equal_the_replies_usage(teams, dying):  # noqa: F811
    chat = {
        "model": "llm",
        "messages": [{"role": "user", "content": LONG_PROMPT}],
        "max_tokens": 24,
        "ignore_eos": True,
    }
    guided = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[ab]{12}"}
    with teams() as url, Client(url, "b") as other:
        replies = [post(url, "a", "/v1/chat/completions", **chat).json()]
        deaths = dying(after=10)
        replies += [
            post(url, "a", "/v1/chat/completions", **chat | more).json() for more in ({}, {"n": 2}, {"beam_width": 3})
        ]
        replies.append(post(url, "a", "/v1/completions", model="llm", prompt=["a", "bc"], **guided).json())
        assert len(deaths) >= 3
        deaths = dying(after=2)
        *_, done = other.live(HARBOUR * 2, partials=False)
        sound = other.speak(TEXT, format="pcm")

        counts = [reply["usage"] for reply in replies]
        assert counts[1]["prompt_tokens_details"]["cached_tokens"] > 100  # on its first worker
        assert usage(url, "a") == {
            "requests": 6,
            "prompt_tokens": sum(each["prompt_tokens"] for each in counts),
            "cached_tokens": sum(each["prompt_tokens_details"]["cached_tokens"] for each in counts),
            "generated_tokens": sum(each["completion_tokens"] for each in counts),
        }
        assert usage(url, "b") == {
            "requests": 2,
            "heard_seconds": pytest.approx(done.duration),
            "spoken_characters": len(TEXT),
            "spoken_seconds": pytest.approx(len(sound) / 48000, abs=0.01),
        }


@pytest.mark.parametrize(
    "options",
    [{"ignore_eos": True}, {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[ab]{50000}"}],
    ids=["streamed inside", "withheld"],
)
async def test_abandoned_text_counts_as_far_as_the_engine_got(server, teams, monkeypatch, options):  # noqa: F811
    steps = []
    advance = Choice.advance
    monkeypatch.setattr(Choice, "advance", lambda choice: steps.append(1) or advance(choice))
    poll = Batcher.poll

    def rest_after_200_steps(batcher):
        return Urgency.IDLE if len(steps) >= 200 and not (batcher._step or batcher.inbox) else poll(batcher)

    def has_heard_all():
        made = [job.journal.used(ended=True)["generated_tokens"] for job in server.front_of[url]._jobs._open]
        return len(steps) >= 200 and made == [len(steps)]

    monkeypatch.setattr(Batcher, "poll", rest_after_200_steps)
    with teams() as url:
        async with AsyncClient(url, "a") as client:
            asking = asyncio.create_task(client.generate(LONG_PROMPT, max_tokens=ENDLESS_TOKENS, **options))
            await asyncio.to_thread(eventually, has_heard_all)
            asking.cancel()
            await asyncio.to_thread(server.assert_at_rest)
            whole = await client.generate(LONG_PROMPT, max_tokens=1)
        used = usage(url, "a")
    assert used["requests"] == 2 and used["prompt_tokens"] == 2 * whole.usage.prompt_tokens
    assert used["generated_tokens"] == len(steps)


def test_an_abandoned_recording_counts_as_far_as_it_was_heard(server, teams):  # noqa: F811
    with teams() as url, Client(url, "a") as client:
        with contextlib.closing(client.live(HARBOUR * 200, partials=False, recording=True)) as events:
            final = next(event for event in events if isinstance(event, Final) and event.end > 45)
        server.assert_at_rest()
        assert final.end - 25 < usage(url, "a")["heard_seconds"] < 100 * CLIPS["harbour"].seconds


def test_a_key_sees_its_own_usage_and_the_operator_everyones_even_after_an_ingress_has_left(teams):
    port = free_port()
    with teams({"metrics": {"port": port}}, sees_all_usage=True) as url:
        before = usage(url, "a")
        with teams() as leaving:
            for key in "abb":
                post(leaving, key, "/v1/completions", model="llm", prompt="a").raise_for_status()
        assert usage(url, "b")["requests"] == 2
        assert (usage(url, "a") - before)["requests"] == 3
        assert usage(f"http://127.0.0.1:{port}", "none") == usage(url, "a")


def test_a_key_uses_and_lists_only_its_models(teams):
    with teams(models=["ensemble"]) as url, Client(url, "a") as client, Client(url, "b") as other:
        assert client.generate("a", max_tokens=1) and other.transcribe(TRAIN.path)
        assert "llm" in client.models("generate") and not client.models("transcribe") and not client.voices()
        for call in (
            lambda: client.transcribe(TRAIN.path, model="nova-3"),
            lambda: list(client.live(b"", model="asr")),
            lambda: client.speak("Hi.", model="tts"),
        ):
            with pytest.raises(ClientError, match="may not use") as refused:
                call()
            assert refused.value.code == "forbidden"


def test_a_keys_models_must_exist(server):  # noqa: F811
    with pytest.raises(SetupError, match=r"no model 'lml' for the key 'key-1'\. Did you mean 'llm'"):
        Settings.read(server.args | {"api_keys": [{"key": "a", "models": ["lml"]}]})


def test_a_rate_holds_over_all_ingresses_and_cuts_nothing_off(teams):
    body = {"model": "llm", "prompt": "a", "max_tokens": 300, "ignore_eos": True}
    limits = {"tokens_per_minute": 60, "audio_seconds_per_minute": 0.5}
    with teams(**limits) as url, teams(**limits) as second, Client(url, "a") as client:
        assert post(url, "a", "/v1/completions", **body).json()["usage"]["completion_tokens"] == 300
        assert client.transcribe(TRAIN.path).text  # which has a rate of its own
        refused = post(url, "a", "/v1/completions", **body)
        assert refused.status_code == 429 and 120 < int(refused.headers["retry-after"]) <= 243
        assert "`tokens_per_minute` of 60" in post(second, "a", "/v1/completions", **body).text
        with pytest.raises(ClientError, match="audio_seconds_per_minute"):
            client.speak("Hi.")  # at once, since the wait would be over `max_wait`
        assert post(url, "b", "/v1/completions", **body).status_code == 200


def test_a_list_of_prompts_that_has_got_in_is_not_held_up_by_the_rate(teams):
    with teams(tokens_per_minute=1) as url:
        reply = post(url, "a", "/v1/completions", model="llm", prompt=["a"] * 100, max_tokens=2)
        assert len(reply.json()["choices"]) == 100
        assert post(url, "a", "/v1/completions", model="llm", prompt=["a"] * 2).status_code == 429


def test_a_bucket_drains_at_its_rate_and_saves_up_a_minutes_worth_at_most(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(rates, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    table, rate = rates.RateTable(), Rate("a", "tokens_per_minute", 120)
    table.spend(rate, 180)
    assert table.seconds_to_wait(rate) == 30
    now[0] = 30
    assert table.seconds_to_wait(rate) == 0
    now[0] = 10**6
    table.spend(rate, 122)
    assert table.seconds_to_wait(rate) == pytest.approx(1)


async def test_flex_requests_leave_places_for_others(teams):
    endless = {"max_tokens": ENDLESS_TOKENS, "ignore_eos": True, "service_tier": "flex"}
    with teams(max_concurrent=4) as url:
        async with AsyncClient(url, "a", max_wait=0) as client, contextlib.AsyncExitStack() as held:
            for _ in range(3):
                await anext(await held.enter_async_context(contextlib.aclosing(client.stream("a", **endless))))
            with pytest.raises(ClientError, match="at its limit"):
                await client.generate("a", **endless)
            assert await client.generate("a", max_tokens=1)


def test_the_manuals_query_survives_restarts(tmp_path):
    manual = (ROOT / "docs/sharing.md").read_text()
    query = manual.partition("```promql\n")[2].partition("```")[0].replace("30d", "10m")
    series = {"old": "0+10x7", "new": "_x8 50+10x7", "gone": "0+10x2"}  # the new one was not scraped at 0
    name = 'parley_usage_generated_tokens_total{{key="a",model="llm",ingress="{}"}}'
    expected = {"labels": '{key="a",model="llm"}', "value": (70 - 50) + 120}
    case = {
        "interval": "1m",
        "input_series": [{"series": name.format(ingress), "values": values} for ingress, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": [expected]}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True)
