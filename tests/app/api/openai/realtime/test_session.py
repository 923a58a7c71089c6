"""A session's events, limits and secrets, on tiny models."""

import base64
import json
import time

import httpx
import pytest
from websockets import ConnectionClosed, InvalidStatus

from parley.app.conversation.ear import Ear
from parley.app.http.client_secrets import ClientSecrets, Grant
from parley.app.settings import tenant_of
from tests.app.conftest import TINY_CONTEXT
from tests.support.realtime import SOUND, TRANSCRIBED, Caller, calling, dial, heard_by, silence, spoken, words_of

KEY = "a-key-that-is-long-enough"
TEXT = {"output_modalities": ["text"]}


@pytest.fixture
def server(tiny_server):
    return tiny_server


def refusal(url, **options):
    with dial(url, **options) as socket:
        return Caller(socket).until("error")["error"]


def test_a_reply_in_text_is_a_chat_completions(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    body = {"model": "llm", "messages": messages, "max_tokens": 24, "temperature": 0}
    expected = server.http.post("/v1/chat/completions", json=body).json()
    with calling(server.url, "?model=gpt-realtime", instructions="Be brief.", **TEXT) as caller:
        caller.write("Hello")
        response = caller.ask(metadata={"mine": "1"})
    assert words_of(response) == expected["choices"][0]["message"]["content"]
    assert response["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
    assert response["metadata"] == {"mine": "1"} and not caller.audio


@pytest.mark.parametrize("kind", ["audio/pcmu", "audio/pcma"])
def test_telephone_audio_is_as_long_as_pcm(server, kind):
    def speak(**audio):
        with calling(server.url, audio=audio) as caller:
            caller.send("response.create", response={"instructions": "Hi"})
            caller.response()
        return caller.audio

    assert 0 < len(speak(output={"format": {"type": kind}})) == pytest.approx(len(speak()) / 6, abs=16)


def test_items_are_placed_and_deleted_and_one_out_of_band_is_not_kept(server, prompts):
    with calling(server.url, **TEXT) as caller:
        caller.write("last", id="c")
        caller.write("first", id="a", previous_item_id="root")
        caller.write("between", "assistant", id="b", previous_item_id="a")
        caller.write("deleted", id="d")
        caller.send("conversation.item.delete", item_id="d")
        aside = caller.ask(conversation="none", input=[{"type": "item_reference", "id": "a"}])
        caller.ask()
    assert aside["conversation_id"] is None
    assert prompts == [[("user", "first")], [("user", "first"), ("assistant", "between"), ("user", "last")]]


def test_a_reply_goes_before_what_came_while_it_was_begun(server, prompts):
    with calling(server.url, **TEXT) as caller:
        caller.write("first " * 500)
        caller.send("response.create")
        caller.write("second")
        caller.response()
        caller.ask()
    assert [role for role, _ in prompts[-1]] == ["user", "assistant", "user"]


def test_an_items_audio_is_transcribed_as_a_turns_is(server, prompts):
    content = [{"type": "input_audio", "audio": base64.b64encode(spoken("train")).decode()}]
    with calling(server.url, audio=heard_by(None), **TEXT) as caller:
        caller.play(spoken("train"))
        caller.send("input_audio_buffer.commit")
        transcript = caller.until(TRANSCRIBED)["transcript"]
        caller.ask(input=[{"type": "message", "role": "user", "content": content}])
    assert prompts[-1] == [("user", transcript)]


def test_of_several_models_the_realtime_section_names_one(server):
    models = server.args["models"]
    models = models | {"other": models["llm"] | {"aliases": []}}
    with server.ingress(models=models) as url:
        assert "realtime.generate" in refusal(url)["message"]
    with server.ingress(models=models, realtime={"generate": "llm"}) as url, calling(url) as caller:
        assert caller.update()["model"] == "llm"


def test_a_full_history_refuses_an_item_until_one_is_deleted(server):
    with calling(server.url) as caller:
        for id in "abcde":
            caller.write("x" * 500_000, id=id)
        assert caller.until("error")["error"]["code"] == "too_large"
        caller.send("conversation.item.delete", item_id="a")
        caller.write("Hello", id="f")
        assert caller.until("conversation.item.done")["item"]["id"] == "f"


def test_a_manual_turn_waits_for_its_commit(server):
    with calling(server.url, audio=heard_by(None)) as caller:
        caller.play(spoken("train") + silence(1) + spoken("garden"))
        caller.send("input_audio_buffer.commit")
        assert caller.until(TRANSCRIBED)["transcript"]
        caller.update()
    assert len(caller.of("input_audio_buffer.committed")) == 1 and not caller.of("response.created")


def test_a_history_that_outgrows_the_context_keeps_its_instructions_and_recovers_from_a_huge_turn(server, prompts):
    with calling(server.url, instructions="Be brief.", **TEXT) as caller:
        caller.write("x" * (TINY_CONTEXT + 1))
        assert caller.ask()["status_details"]["error"]["code"] == "context_length_exceeded"
        caller.write("Hello")
        assert caller.ask()["status"] != "failed"
        assert prompts[-1] == [("system", "Be brief."), ("user", "Hello")]
        prompts.clear()
        caller.write("Again")
        caller.ask()
    assert len(prompts) == 1


BAD = [
    ("{", "The event"),
    ("[]", "JSON object"),
    (b"\0\0", "text frames"),
    ({"type": "respons.create"}, "response.create"),
    ({"type": "input_audio_buffer.append", "audio": "!"}, "base64"),
    ({"type": "input_audio_buffer.commit"}, "needs 100"),
    ({"type": "response.cancel"}, "Cancellation failed"),
    ({"type": "conversation.item.retrieve", "item_id": "none"}, "no item"),
    ({"type": "session.update", "session": {"model": "nothing"}}, "nothing"),
    ({"type": "session.update", "session": {"audio": {"output": {"voice": "nobody"}}}}, "nobody"),
    ({"type": "session.update", "session": {"prompt": {"id": "stored"}}}, "prompt"),
    ({"type": "response.create", "response": {"input": [{"type": "item_reference", "id": "big"}] * 999}}, "characters"),
]


def test_a_bad_event_is_named_and_the_session_goes_on(server):
    with calling(server.url, **TEXT) as caller:
        caller.update(output_modalities=["audio"])
        caller.write("x" * 500_000, id="big")
        for event, cause in BAD:
            is_event = isinstance(event, dict)
            caller.socket.send(json.dumps(event | {"event_id": "mine"}) if is_event else event)
            error = caller.until("error")["error"]
            assert cause in error["message"] and error["event_id"] == ("mine" if is_event else None)
        caller.send("conversation.item.delete", item_id="big")
        caller.write("Hello")
        assert caller.ask()["status"] != "failed"


def test_a_session_that_expires_ends_its_reply_first(server):
    with server.ingress(limits={"conversation_seconds": 1}) as url, calling(url, **TEXT) as caller:
        caller.send("response.create", response={"max_output_tokens": 4000, "instructions": "x" * 60_000})
        assert caller.until("error")["error"]["code"] == "session_expired"
        with pytest.raises(ConnectionClosed):
            caller.socket.recv(60)
    assert len(caller.of("response.created")) == len(caller.of("response.done")) == 1


def test_the_close_gives_the_reason_too(server):
    with dial(server.url, f"?model={'é' * 100}") as socket:
        message = Caller(socket).until("error")["error"]["message"]
        with pytest.raises(ConnectionClosed):
            socket.recv(60)
    assert "é" in socket.close_reason and message.startswith(socket.close_reason)


def test_one_conversation_too_many_is_refused(server):
    with server.ingress(limits={"conversations": 1}) as url, calling(url):
        assert refusal(url)["code"] == "overloaded"


def test_a_conversation_is_one_of_its_keys_jobs_whatever_it_changes_and_is_never_refused_a_turn(server):
    keys = [{"name": "one", "key": KEY, "max_concurrent": 1}]
    body = {"text_input": "a", "max_tokens": 1}
    with server.ingress(api_keys=keys) as url, server.ingress(api_keys=keys) as other, calling(url, key=KEY) as caller:
        caller.play(silence(0.2))
        caller.update(audio=heard_by({"type": "semantic_vad"}))
        headers = {"Authorization": f"Bearer {KEY}"}
        assert httpx.post(f"{other}/v2/models/llm/generate", json=body, headers=headers).status_code == 429
        assert caller.ask(instructions="Hi")["status"] != "failed" and caller.of(SOUND)
        assert caller.ask(conversation="none")["status_details"]["error"]["code"] == "overloaded"


def test_a_client_that_leaves_during_an_update_leaves_nothing(server, monkeypatch):
    with calling(server.url) as caller:
        caller.play(silence(0.2))
        caller.update()
        changing = []
        change_to = Ear._change_to

        def never_heard_out(ear, sequence):
            ear._sequence.end = lambda: changing.append(sequence)
            return change_to(ear, sequence)

        monkeypatch.setattr(Ear, "_change_to", never_heard_out)
        caller.send("session.update", session={"audio": heard_by({"type": "semantic_vad"})})
        while not changing:
            time.sleep(0.01)
    server.assert_at_rest()


def ask_for_secret(url, key, **body):
    return httpx.post(f"{url}/v1/realtime/client_secrets", json=body, headers={"Authorization": f"Bearer {key}"})


def test_a_secret_opens_its_session_on_any_ingress_and_nothing_else(server, monkeypatch):
    with server.ingress(api_keys=[KEY]) as url, server.ingress(api_keys=[KEY]) as other:
        secret = ask_for_secret(url, KEY, session={"instructions": "Be brief."}).json()["value"]
        with dial(other, key=None, subprotocols=["realtime", f"openai-insecure-api-key.{secret}"]) as socket:
            assert Caller(socket).until("session.created")["session"]["instructions"] == "Be brief."
        assert ask_for_secret(url, secret).status_code == 401
        expired = server.front_of[url]._access.client_secrets.make(Grant(tenant_of(KEY), int(time.time()) - 1, {}))
        for bad in (expired, secret[:-2], f"ek_{base64.b64encode(b'{}').decode()}."):
            with pytest.raises(InvalidStatus, match="401"):
                dial(url, key=bad)


def test_a_short_key_signs_no_secret(server):
    forger = ClientSecrets([])
    forger._keys = {tenant_of("short"): b"short"}
    with server.ingress(api_keys=["short"]) as url:
        assert "16 characters" in ask_for_secret(url, "short").json()["error"]["message"]
        with pytest.raises(InvalidStatus, match="401"):
            dial(url, key=forger.make(Grant(tenant_of("short"), 2**40, {})))


def test_a_server_without_a_voice_answers_in_text(server):
    models = {name: model for name, model in server.args["models"].items() if name != "tts"}
    with server.ingress(models=models) as url, calling(url) as caller:
        assert caller.ask(instructions="Hi")["output_modalities"] == ["text"]
