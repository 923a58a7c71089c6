"""Triton's text routes."""

import asyncio
import json
import socket

import httpx
import pytest

from load_tests.cluster import eventually
from parley.bench import text
from tests.support.local import counts
from tests.support.models import SMOL, reference, reference_greedy

FRANCE = {"text_input": "The capital of France is", "max_tokens": 6}
PARIS = " Paris. Paris is the largest"
ENDLESS = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True}


def post(server, route="generate", model="llm", **body):
    return server.http.post(f"/v2/models/{model}/{route}", json=FRANCE | body)


def generate(server, **body):
    return post(server, **body).raise_for_status().json()


def events(server, **body):
    response = post(server, "generate_stream", **body).raise_for_status()
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.text.endswith("\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def test_the_reply_has_tritons_shape(server):
    assert reference(SMOL)[1].decode(reference_greedy(SMOL, FRANCE["text_input"], 6)) == PARIS
    expected = {"model_name": "llm", "model_version": "1", "text_output": PARIS, "finish_reason": "length"}
    assert generate(server) == generate(server, route="versions/1/generate") == expected
    extras = {"id": "7", "model_name": "ensemble", "sequence_id": 0, "sequence_start": False, "sequence_end": False}
    assert generate(server, model="ensemble", id="7") == expected | extras


def test_generate_stream_streams_unless_told_not_to(server):
    pieces = events(server)
    assert len(pieces) == 6 and "".join(piece["text_output"] for piece in pieces) == PARIS
    assert [piece.get("finish_reason") for piece in pieces] == [None] * 5 + ["length"]
    assert events(server, stream=False) == [generate(server, stream=True)]


@pytest.mark.parametrize(
    "content_type", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_any_content_type_and_a_byte_order_mark(server, content_type, encoding):
    body = json.dumps(FRANCE, indent=2).replace("\n", "\r\n").encode(encoding)
    headers = {"content-type": content_type} if content_type else {}
    assert server.http.post("/v2/models/llm/generate", content=body, headers=headers).json()["text_output"] == PARIS


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2, "return_context_logits": False}, PARIS),
        ({"text_input": [FRANCE["text_input"]], "max_tokens": [6], "stop_words": [""]}, PARIS),
        ({"top_k": 0, "top_p": 0, "seed": None, "some_client_tag": "x", "priority": 1}, PARIS),
        ({"temperature": 0, "top_p": 0.9}, PARIS),
        ({"temperature": 5, "runtime_top_k": 1}, PARIS),
        ({"stop_words": ["is the"]}, " Paris. Paris is the"),
        ({"parameters": {"stop_words": "."}}, " Paris."),
        ({"max_tokens": None, "seed": 1, "parameters": {"max_tokens": 1, "seed": None}}, " Paris"),
        ({"sampling_parameters": '{"stop": ".", "temperature": "0", "ignore_eos": "True"}'}, " Paris."),
        ({"max_tokens": None, "parameters": {"sampling_parameters": {"max_tokens": 1}}}, " Paris"),
        ({"stop": ".", "include_stop_str_in_output": False}, " Paris"),
        ({"exclude_input_in_output": False}, FRANCE["text_input"] + PARIS),
        ({"max_tokens": None, "request_output_len": 1}, " Paris"),
        ({"max_tokens": 2, "embedding_bias_words": [" cheese"], "embedding_bias_weights": [50]}, " cheese cheese"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": " Lyon"}, " Lyon"),
        ({"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"const": 12}'}, "12"),
    ],
)
def test_options_as_real_clients_send_them(server, body, expected):
    assert generate(server, **body)["text_output"] == expected


@pytest.mark.parametrize("asks", [{"temperature": 1.5}, {"top_k": 200}, {"top_p": 1.0}])
def test_sampling_is_random_unless_seeded(tiny_server, asks):
    body = {"text_input": "Once", "max_tokens": 12, "min_length": 12} | asks
    seeded = {
        generate(tiny_server, **body, **seed)["text_output"]
        for seed in ({"seed": 2**64 - 1}, {"random_seed": 2**64 - 1})
    }
    assert len(seeded) == 1
    assert len({generate(tiny_server, **body)["text_output"] for _ in range(3)}) > 1


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("exclude", [True, False])
def test_empty_is_a_result(server, width, exclude):
    body = {"end_id": 7042, "beam_width": width, "exclude_input_in_output": exclude, "return_log_probs": True}
    for reply in (generate(server, **body), *events(server, **body)):
        best = reply["text_output"] if width == 1 else reply["text_output"][0]
        assert best == ("" if exclude else FRANCE["text_input"])


def test_optional_outputs(server):
    flags = ["return_log_probs", "return_num_input_tokens", "return_num_output_tokens", "return_kv_cache_reuse_stats"]
    reply = generate(server, **dict.fromkeys(flags, True))
    assert (reply["num_input_tokens"], reply["num_output_tokens"], len(reply["output_log_probs"])) == (5, 6, 6)
    assert reply["cum_log_probs"] == pytest.approx(sum(reply["output_log_probs"]))
    assert [reply[f"kv_cache_{kind}_blocks"] for kind in ("alloc_new", "reused", "alloc_total")] == [1, 0, 1]
    times = [reply[f"{moment}_time_ns"] for moment in ("arrival", "first_scheduled", "first_token", "last_token")]
    assert times == sorted(set(times))
    assert [event["output_log_probs"] for event in events(server, return_log_probs=True)] == reply["output_log_probs"]

    beams = generate(server, beam_width=3, return_log_probs=True)
    assert len(beams["text_output"]) == 3 and len(beams["output_log_probs"]) == 18
    assert beams["cum_log_probs"] == sorted(beams["cum_log_probs"], reverse=True)


def test_several_sequences_are_a_list_or_tagged_events(server):
    body = {"num_return_sequences": 3, "temperature": 1.2, "seed": 1}
    joined = [""] * 3
    for event in events(server, **body):
        joined[event["sequence_index"]] += event["text_output"]
    assert joined == generate(server, **body)["text_output"] and len(set(joined)) == 3


def test_a_models_defaults_fill_in_for_old_clients(server):
    llm = server.args["models"]["llm"] | {"defaults": {"beam_width": 3, "request_output_len": 2, "echo": True}}
    with server.ingress(models={"llm": llm}) as url:

        def ask(**body):
            reply = httpx.post(f"{url}/v2/models/llm/generate", json={"text_input": FRANCE["text_input"]} | body)
            return reply.json()["text_output"]

        assert len(ask()) == 3 and ask()[0] == FRANCE["text_input"] + " Paris."
        assert ask(beam_width=1, max_tokens=6, exclude_input_in_output=True) == PARIS


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"text_input": "a", "max_tokens": 3', "not valid JSON"),
        (b'{"text_input": "\xff", "max_tokens": 3}', "UTF-8"),
        (rb'{"text_input": "\ud800", "max_tokens": 3}', "not valid JSON"),
        (b'{"text_input": "a", "max_tokens": 3, "temperature": NaN}', "not valid JSON"),
        (b'{"text_input": "a", "max_tokens": 3, "temperature": 1e999}', "temperature"),
        (b"[" * 100_000, "recursion limit"),
        (b"[1]", "JSON object"),
        (b'{"max_tokens": 3}', "text_input: this key is required"),
        (b'{"text_input": "a"}', "max_tokens: this key is required"),
        ({"text_input": 5}, "text_input: should be a valid string"),
        ({"text_input": ["a", "b"]}, "text_input"),
        ({"text_input": "word " * 9000}, "maximum context length is 8192"),
        ({"max_tokens": "6"}, "max_tokens: should be a valid integer"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_tokens": 9000}, "maximum context length is 8192"),
        ({"min_length": 7}, "min_tokens (7) is above max_tokens (6)"),
        ({"top_p": 1.5}, "top_p"),
        ({"end_id": 99999}, "end_id"),
        ({"beam_width": 33}, "beam_width"),
        ({"beam_width": 32, "max_tokens": 5000}, "kv_cache_mb"),
        ({"beam_width": 2, "n": 3}, "cannot return 3"),
        ({"stop_words": [1]}, "stop_words.0"),
        ({"stop_words": ["x" * 200] * 30}, "4096 characters"),
        ({"bad_words": ["x" * 200] * 200}, "32768 characters"),
        ({"guided_regex": "a"}, "guided_decoding_guide"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"embedding_bias_words": ["a"]}, "embedding_bias_weights"),
        ({"guided_decoding_guide_type": "regx", "guided_decoding_guide": "a"}, "Did you mean 'regex'?"),
        ({"guided_decoding_guide_type": "regex"}, "go together"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a", "bad_words": "a"}, "no next token"),
        ({"seed": 1, "random_seed": 2}, "same option"),
        ({"parameters": {"max_tokens": 7}}, "top level"),
        ({"parameters": [1]}, "parameters"),
        ({"temprature": 1}, "Did you mean 'temperature'?"),
        ({"parameters": {"max_new_tokens": 1}}, "Did you mean 'max_tokens'?"),
        ({"something": {"else": 1}}, "Unknown key 'something'"),
        ({"sampling_parameters": "{"}, "sampling_parameters is not valid JSON"),
        ({"sampling_parameters": '{"colour": 1}'}, "Unknown key 'colour'"),
        ({"sampling_parameters": '{"max_tokens": 7}'}, "another under `sampling_parameters`"),
        ({"sampling_parameters": '{"lora_name": "a"}'}, "LoRA"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"add_special_tokens": False}, "add_special_tokens"),
        ({"lora_task_id": 3}, "LoRA"),
        ({"prompt_embedding_table": [0.5, 0.5]}, "p-tuning"),
        ({"image_url_input": "x"}, "images"),
        ({"return_generation_logits": True}, "raw logits"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_a_400_that_names_the_cause(server, body, cause):
    content = body if isinstance(body, bytes) else json.dumps(FRANCE | body)
    for route in ("generate", "generate_stream"):
        response = server.http.post(f"/v2/models/llm/{route}", content=content)
        assert response.status_code == 400 and cause in response.json()["error"]


def test_wrong_models_routes_and_sizes(server):
    for response, status, cause in [
        (post(server, model="lm"), 404, "Request for unknown model: 'lm'. Did you mean 'llm'?"),
        (post(server, "versions/2/generate"), 404, "Request for unknown model"),
        (post(server, model="asr"), 400, "does not generate"),
        (post(server, text_input="a" * 9_000_000), 413, "limit of 8 MiB"),
        (server.http.get("/v2/models/llm/generate"), 405, "Not Allowed"),
        (server.http.get("/v2/models/nothing/ready"), 404, "Request for unknown model"),
    ]:
        assert response.status_code == status and cause in response.json()["error"]


def test_health(tiny_server):
    for route in ("health/live", "health/ready", "models/kaldi_online/ready", "models/llm/versions/1/ready"):
        response = tiny_server.http.get(f"/v2/{route}")
        assert (response.status_code, response.content) == (200, b"")
    with tiny_server.ingress(models={"absent": tiny_server.args["models"]["llm"]}) as url:
        assert httpx.get(f"{url}/v2/health/ready").status_code == 400


def raw_request(url, route, body, length=None):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)
    head = f"POST /v2/models/llm/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_a_vanished_client_cancels_its_request(server, route):
    with raw_request(server.url, route, json.dumps(ENDLESS)):
        eventually(lambda: counts(server.url)[::2] >= (1, 1))
        assert generate(server)["text_output"] == PARIS
    eventually(lambda: counts(server.url) == (0, 0, 0), seconds=20)  # left alone, it would run for minutes


def test_half_a_body_times_out(tiny_server):
    with tiny_server.ingress(limits={"idle_seconds": 0.2}) as url, raw_request(url, "generate", "{", 100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


# The tiny model's tokens 2 to 95 are printable ASCII. Its others are parts of characters, which all decode alike.
TINY_SEARCH = {"end_id": 15, "logit_bias": dict.fromkeys(map(str, range(2, 96)), 100)}


@pytest.mark.parametrize(
    ("which", "options", "count"),
    [("tiny_server", TINY_SEARCH, 25), pytest.param("server", {"end_id": 774}, 200, marks=pytest.mark.thorough)],
    ids=["tiny", "real"],
)
async def test_identical_searches_in_mixed_traffic_give_the_same_ten_different_strings(request, which, options, count):
    server = request.getfixturevalue(which)
    search = {"text_input": "how to", "max_tokens": 20, "beam_width": 10, "pad_id": 2} | options
    others = [{}, {"temperature": 1.0, "top_k": 5}, {"beam_width": 3}, {"repetition_penalty": 1.3}, {"top_p": 2}]
    async with text.client(server.url) as http:

        async def ask(body):
            return (await http.post("/v2/models/tensorrt_llm_bls/generate", json=body)).json()

        alone = (await ask(search))["text_output"]
        bodies = [body for other in others * (count // 25) for body in [search] * 5 + [FRANCE | other]]
        replies = await asyncio.gather(*map(ask, bodies))
    assert len(set(alone)) == 10
    found = [reply["text_output"] for reply, body in zip(replies, bodies, strict=True) if body is search]
    assert found == [alone] * count
