"""`kaldi_online`'s sequences, through Triton's own clients."""

import asyncio
import itertools
import json
import queue

import grpc as grpcio
import numpy as np
import pytest
import soxr
import tritonclient.grpc as grpc
import tritonclient.grpc.aio as async_grpc
import tritonclient.http as http
import tritonclient.http.aio as async_http
from tritonclient.grpc import service_pb2_grpc
from tritonclient.grpc._utils import _get_inference_request
from tritonclient.utils import InferenceServerException

from load_tests.cluster import eventually
from load_tests.lost_finals import replay
from load_tests.triton import CHUNK, chunks, inputs, output
from parley.app.api.triton import rpc
from parley.app.speech.wording.bare import bare
from parley.bench import speech
from tests.app.api.triton.support import Stream, best_path, finals, is_error, is_last, read_lattice, symbol_table
from tests.support.local import counts
from tests.support.models import CLIPS

HARBOUR, TRAIN = CLIPS["harbour"].samples, CLIPS["train"].samples
SILENCE = np.zeros(3 * CHUNK, np.int16)


def by_websocket(server, samples, **query):
    transcript = asyncio.run(speech.stream(server.url, [samples.tobytes(), speech.END], **query))
    return [word | {"word": bare(word["word"])} for final in transcript.of("final") for word in final["words"]]


def text_of(words):
    return "".join(f"{word['word']} " for word in words)


def http_client(url):
    return http.InferenceServerClient(url.removeprefix("http://"))


def with_asr(server, **settings):
    return server.ingress(models={"asr": server.args["models"]["asr"] | settings})


def test_text_ctm_and_lattice_have_the_websockets_words(server):
    words = by_websocket(server, HARBOUR)
    with Stream(server.grpc) as stream:
        requests, so_far = list(chunks(grpc, HARBOUR, 7, ("RAW_LATTICE", "TEXT", "CTM"))), []
        for request in requests:
            stream.send(request)
            response = stream.next()
            assert response.get_response().id == request["request_id"] and is_last(response)
            so_far.append(output(response, "TEXT").decode())
    assert so_far[-1] == text_of(words) and so_far[0] == "" and so_far[-2].startswith(text_of(words[:3]))
    assert not so_far[-2].endswith(" ") and response.as_numpy("TEXT").shape == (1, 1)
    assert output(response, "CTM").decode().splitlines() == [
        f"7 0  {word['start']:.2f} {word['end'] - word['start']:.2f} {word['word']} {word['confidence']:.2f}"
        for word in words
    ]
    path, table = best_path(read_lattice(output(response, "RAW_LATTICE"))), symbol_table(server)
    assert [table[word] for word in path] == so_far[-1].split()


def test_a_chunk_that_asks_for_no_text_gets_no_response_unless_it_wants_the_flag(tiny_server):
    with Stream(tiny_server.grpc) as stream:
        stream.send(*chunks(grpc, SILENCE, 1, meanwhile=("CTM",)))
        stream.send(*chunks(grpc, SILENCE, "b", meanwhile=("CTM",)), enable_empty_final_response=True)
        responses = {each.get_response().id: each for each in stream.finish()}
    assert {id: len(each.get_response().outputs) for id, each in responses.items()} == {
        "1_2_0_1": 1,
        "b_0_1_0": 0,
        "b_1_0_0": 0,
        "b_2_0_1": 1,
    }
    assert all(map(is_last, responses.values()))


def test_no_audio_is_a_result(tiny_server):
    with grpc.InferenceServerClient(tiny_server.grpc) as client:
        result = client.infer(**next(chunks(grpc, SILENCE[:0], 1, ())))
    assert output(result, "TEXT") == output(result, "CTM") == b""
    assert best_path(read_lattice(output(result, "RAW_LATTICE"))) == []


def test_hundreds_of_ids_interleave_and_start_again_without_waiting(tiny_server):
    speaking = {5: TRAIN, 150: HARBOUR[:60000], 299: TRAIN[:30000]}
    scripts = [
        itertools.chain(chunks(grpc, speaking.get(id, SILENCE), id), chunks(grpc, speaking.get(id + 1, SILENCE), id))
        for id in range(1, 301)
    ]
    with Stream(tiny_server.grpc) as stream:
        stream.send(*(request for turn in itertools.zip_longest(*scripts) for request in turn if request))
        results = finals(stream.finish())
    said = {id: text_of(by_websocket(tiny_server, samples)) for id, samples in speaking.items()}
    assert all(said.values())
    assert sorted(results) == sorted((str(id), said.get(id + n, "")) for id in range(1, 301) for n in range(2))


async def test_a_sequence_may_land_on_any_ingress_and_transport(tiny_server):
    expected = text_of(await asyncio.to_thread(by_websocket, tiny_server, TRAIN))
    with tiny_server.ingress() as other:
        async with (
            async_http.InferenceServerClient(tiny_server.url.removeprefix("http://")) as first,
            async_http.InferenceServerClient(other.removeprefix("http://")) as second,
            async_grpc.InferenceServerClient(tiny_server.grpc_of[other]) as third,
        ):
            for turn, (request, same) in enumerate(
                zip(chunks(http, TRAIN, 2**64 - 1), chunks(grpc, TRAIN, -1), strict=True)
            ):
                result = await (third.infer(**same) if turn % 3 == 2 else (first, second)[turn % 3].infer(**request))
    assert output(result, "TEXT").decode() == expected


def test_plain_json_leaves_the_lattice_out(tiny_server):
    tensors = [
        {"name": "WAV_DATA", "datatype": "FP32", "shape": [1, 2], "data": [[0, 1.5]]},
        {"name": "WAV_DATA_DIM", "datatype": "INT32", "shape": [1, 1], "data": [2]},
    ]
    body = {"inputs": tensors, "parameters": {"sequence_id": 1, "sequence_start": True, "sequence_end": True}}
    reply = tiny_server.http.post("/v2/models/asr/infer", json=body).json()
    assert {each["name"]: each["data"] for each in reply["outputs"]} == {"TEXT": [""], "CTM": [""]}
    refusal = tiny_server.http.post("/v2/models/asr/infer", json=body | {"outputs": [{"name": "RAW_LATTICE"}]})
    assert refusal.status_code == 400 and "binary_data" in refusal.text


async def test_a_held_id_is_nobody_elses(tiny_server):
    start, middle, end = chunks(grpc, SILENCE, "held")
    with tiny_server.ingress() as other, Stream(tiny_server.grpc) as holder:
        holder.send(start)
        holder.next()
        for address in (tiny_server.grpc, tiny_server.grpc_of[other]):
            with Stream(address) as intruder:
                intruder.send(start, middle, end)
                assert ["Another connection holds" in str(each) for each in intruder.finish()] == [True] * 3
        assert (await speech.stream(other, [], correlation_id="held")).ending["code"] == "correlation_id_in_use"
        holder.send(middle, end)
        assert finals(holder.finish()) == [("held", "")]
        async with speech.open_stream(tiny_server.url, correlation_id="held") as socket:
            assert json.loads(await socket.recv())["type"] == "ready"
            with Stream(tiny_server.grpc_of[other]) as intruder:
                intruder.send(start, middle)
                assert ["Another connection holds" in str(each) for each in intruder.finish()] == [True] * 2


def test_a_second_start_on_a_unary_callers_id_is_refused_and_takes_nothing_from_it(tiny_server):
    start, *rest = chunks(http, TRAIN, "line-1")
    with tiny_server.ingress() as other, http_client(tiny_server.url) as first, http_client(other) as far:
        first.infer(**start)
        for second in (first, far):
            with pytest.raises(InferenceServerException, match=r"holds correlation ID 'line-1'.*END flag.*60 s"):
                second.infer(**next(chunks(http, HARBOUR, "line-1")))
        for address in (tiny_server.grpc, tiny_server.grpc_of[other]):
            with Stream(address) as hasty:  # it sends on without waiting for the refusal
                hasty.send(*(sent := list(chunks(grpc, HARBOUR[:40000], "line-1"))))
                assert ["Another connection holds" in str(each) for each in hasty.finish()] == [True] * len(sent)
        *_, last = (first.infer(**request) for request in rest)
    assert output(last, "TEXT").decode() == text_of(by_websocket(tiny_server, TRAIN))


def test_a_client_that_crashed_gets_its_id_back_by_ending_it(tiny_server):
    start, _, end = chunks(http, SILENCE, 1)
    with http_client(tiny_server.url) as crashed:
        crashed.infer(**start)
    with tiny_server.ingress() as other, http_client(other) as again:
        again.infer(**end)
        again.infer(**start)
        assert output(again.infer(**end), "TEXT") == b""


def test_a_displaced_or_unfinished_sequence_gets_one_error(tiny_server):
    with Stream(tiny_server.grpc) as stream:
        stream.send(*list(chunks(grpc, HARBOUR, 1))[:4], *chunks(grpc, TRAIN, 1), next(chunks(grpc, SILENCE, 2)))
        responses = stream.finish()
    displaced, unfinished = map(str, filter(is_error, responses))
    assert "'1' was displaced" in displaced and "'2' has no result: its stream was closed" in unfinished
    assert finals([each for each in responses if not is_error(each)]) == [
        ("1", text_of(by_websocket(tiny_server, TRAIN)))
    ]


def test_an_expired_sequence_says_so_on_any_ingress(tiny_server):
    with with_asr(tiny_server, idle_seconds=0.3) as url, Stream(tiny_server.grpc_of[url]) as stream:
        stream.send(next(chunks(grpc, SILENCE, 1)))
        assert not is_error(stream.next()) and "'1' expired" in str(stream.next())
        with http_client(url) as near, http_client(tiny_server.url) as far:
            start, middle, _ = chunks(http, SILENCE, 2)
            near.infer(**start)
            eventually(lambda: counts(url) == (0, 0, 0))
            with pytest.raises(InferenceServerException, match=r"'2' expired.*must specify the START flag"):
                far.infer(**middle)


def test_waiting_for_the_recogniser_or_to_be_read_is_not_idleness(server, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_IN_FLIGHT", 1)
    with with_asr(server, idle_seconds=1.0) as url, Stream(server.grpc_of[url]) as stream:
        start, *rest = chunks(grpc, SILENCE, 1)
        stream.send(start, *chunks(grpc, np.tile(HARBOUR, 4), 2), *rest)
        assert [id for id, _ in finals(stream.finish())] == ["2", "1"]


def test_a_refused_start_and_its_later_chunks_say_why(tiny_server, monkeypatch):
    monkeypatch.setattr(tiny_server.link, "_limits", tiny_server.link._limits.model_copy(update={"sequences": 0}))
    with Stream(tiny_server.grpc) as stream:
        stream.send(*chunks(grpc, SILENCE, 1))
        assert ["at its limit" in str(each) for each in stream.finish()] == [True] * 3


def test_a_bad_chunk_is_refused_and_its_sequence_goes_on(tiny_server):
    requests, full = list(chunks(grpc, TRAIN, 1)), np.zeros((1, CHUNK), np.float32)
    bad = {
        "WAV_DATA_DIM is 8161": {"inputs": inputs(grpc, WAV_DATA=full, WAV_DATA_DIM=CHUNK + 1)},
        "WAV_DATA_DIM is -1": {"inputs": inputs(grpc, WAV_DATA=full, WAV_DATA_DIM=-1)},
        "sample 0 is nan": {"inputs": inputs(grpc, WAV_DATA=full * np.nan, WAV_DATA_DIM=1)},
        "batch-size 1": {"inputs": inputs(grpc, WAV_DATA=full.reshape(2, -1), WAV_DATA_DIM=1)},
        "should be FP32": {"inputs": inputs(grpc, WAV_DATA=[1], WAV_DATA_DIM=1)},
        "should be WAV_DATA and": {"inputs": inputs(grpc, WAV_DATA=full)},
        "correlation ID": {"sequence_id": 0},
        "must specify the START flag": {"sequence_id": 99},
    }
    with Stream(tiny_server.grpc) as stream:
        stream.send(requests[0], *(requests[1] | change for change in bad.values()), *requests[1:])
        responses = stream.finish()
    for error, cause in zip(filter(is_error, responses), bad, strict=True):
        assert cause in str(error)
    assert finals([each for each in responses if not is_error(each)]) == [
        ("1", text_of(by_websocket(tiny_server, TRAIN)))
    ]


def test_a_cancelled_stream_frees_its_ids(tiny_server):
    with Stream(tiny_server.grpc) as stream:
        stream.send(*list(chunks(grpc, HARBOUR, 1))[:-1], *chunks(grpc, np.tile(HARBOUR, 20), 2))
        eventually(lambda: counts(tiny_server.url)[1] == 2)
    eventually(lambda: counts(tiny_server.url) == (0, 0, 0))
    with Stream(tiny_server.grpc) as stream:
        stream.send(*chunks(grpc, SILENCE, 1))
        assert finals(stream.finish()) == [("1", "")]


def test_a_client_that_does_not_read_stalls_only_its_own_stream(tiny_server, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_IN_FLIGHT", 8)
    taken, start = queue.SimpleQueue(), next(chunks(grpc, SILENCE, 1, size=16))

    def endless():
        for count in itertools.count():
            taken.put(count)
            arguments = start | {"sequence_start": not count, "request_id": "x" * 200, "model_version": ""}
            yield _get_inference_request(**arguments, priority=0, timeout=None, parameters=None)

    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)]
    with grpcio.insecure_channel(tiny_server.grpc, options) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(endless())
        with pytest.raises(queue.Empty):
            while taken.get(timeout=2) < 500_000:
                pass
        with Stream(tiny_server.grpc) as other:
            other.send(*chunks(grpc, TRAIN, 2))
            assert finals(other.finish())[0][1]
        assert not next(call).error_message
        call.cancel()


def test_rate_chunk_size_and_word_ids_are_the_models_settings(server, tmp_path):
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbf<eps> 0\r\nTHE\t7\r\n\r\n<UNK> 9\r\n")
    narrow = soxr.resample(TRAIN, 16000, 8000)
    with with_asr(server, sample_rate=8000, chunk_samples=4080, words=str(tmp_path / "words.txt")) as url:
        with http_client(url) as client:
            assert client.get_model_metadata("kaldi_online")["inputs"][0]["shape"] == [-1, 4080]
            *_, result = (client.infer(**each) for each in chunks(http, narrow, 1, ("TEXT", "RAW_LATTICE"), size=4080))
        lines = server.http.get(f"{url}/v2/models/asr/words.txt").text.splitlines()
    text, path = output(result, "TEXT").decode(), best_path(read_lattice(output(result, "RAW_LATTICE")))
    assert text == text_of(by_websocket(server, narrow, sample_rate=8000))
    assert lines[:3] == ["<eps> 0", "THE 7", "<UNK> 9"] and 7 in path
    assert {f"{word} {id}" for word, id in zip(text.split(), path, strict=True) if id != 7} <= set(lines)


def test_a_short_lost_finals_replay(tiny_server):
    recordings = [np.roll(TRAIN, 100 * number) for number in range(4)] + [SILENCE] * 20
    first = replay(tiny_server.grpc, recordings)
    assert len(first) == 24 and replay(tiny_server.grpc, recordings) == first
