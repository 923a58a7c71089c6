"""`parley batch`."""

import json
import random
import subprocess
from collections import Counter

import pytest

from load_tests.cluster import BIN, eventually
from parley.batches.files import Batch, BatchError
from parley.batches.lines import read_lines
from tests.command.support import on_a_terminal


@pytest.fixture
def server(tiny_server):
    return tiny_server


def request(number, **body):
    body = {"model": "llm", "prompt": f"é{number}:", "max_tokens": 4, "temperature": 0, "echo": True} | body
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body}


def save(path, lines):
    texts = (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False) for line in lines)
    path.write_text("\n".join(texts) + "\n")
    return path


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_batch_that_is_killed_halfway_and_run_again_has_each_result_once(parley, tmp_path):
    source, target = save(tmp_path / "in", map(request, range(1000))), tmp_path / "out"
    with subprocess.Popen([BIN / "parley", "batch", source, target, "--jobs", "4"]) as process:
        eventually(lambda: target.exists() and target.read_bytes().count(b"\n") >= 500)
        assert parley("batch", source, target).fails_with("Another `parley batch`")
        process.kill()
    before = target.read_bytes()
    summary = json.loads(parley("batch", source, target, "--json").out)
    assert summary["succeeded"] == 1000 and 500 <= summary["earlier"] < 1000
    assert target.read_bytes().startswith(before.rpartition(b"\n")[0])
    texts = [(each["custom_id"], each["response"]["body"]["choices"][0]["text"]) for each in results(target)]
    assert sorted((name, text.partition(":")[0]) for name, text in texts) == sorted(
        (f"r{n}", f"é{n}") for n in range(1000)
    )


def test_each_bad_line_gets_an_error_with_its_number_and_is_done_once_mended(parley, tmp_path):
    chat = {
        "url": "/v1/chat/completions",
        "body": {"model": "llm", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    }
    response = {"url": "/v1/responses", "body": {"model": "llm", "input": "Hi", "max_output_tokens": 2}}
    lines = [request(0) | chat, request(1) | response, ""]
    faults = [
        ("{", "not JSON"),
        ("[" * 10**5, "not JSON"),
        ("[]", "one JSON object"),
        (request(0), "Line 1 has this custom_id"),
        (request(2) | {"custom_id": 2}, "custom_id should be"),
        (request(3) | {"url": "/v1/embeddings"}, "url should be"),
        (request(4) | {"bdy": {}}, "'bdy' is unknown"),
        (request(5, stream=True), "written whole"),
        (request(6, model="lml"), "Did you mean 'llm'"),
        (request(7, max_tokens=-1), "max_tokens"),
    ]
    source, target = save(tmp_path / "in", lines + [line for line, _ in faults]), tmp_path / "out"
    assert parley("batch", source, target).status == 1
    errors = {each["error"]["line"]: each["error"]["message"] for each in results(target) if each["error"]}
    assert len(results(target)) == 12 and len(errors) == len(faults)
    for number, (_, cause) in enumerate(faults, 4):
        assert errors[number].startswith(f"Line {number}: ") and cause in errors[number]

    first = Counter(target.read_bytes().splitlines())
    assert parley("batch", source, target).status == 1 and Counter(target.read_bytes().splitlines()) == first
    kept = [each for each in results(target) if not each["error"]]
    save(source, [request(6), *lines])
    assert parley("batch", source, target).status == 0
    assert results(target)[:2] == kept and [each["custom_id"] for each in results(target)[2:]] == ["r6"]


def test_a_file_as_windows_saves_it_is_the_same_batch(tmp_path):
    clean = save(tmp_path / "clean", map(request, range(3)))
    saved = tmp_path / "saved"
    saved.write_bytes(clean.read_text().rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    with clean.open("rb") as one, saved.open("rb") as other:
        assert list(read_lines(one)) == list(read_lines(other))
    saved.write_bytes(clean.read_text().encode("utf-16"))
    with saved.open("rb") as file:
        assert "not UTF-8" in next(read_lines(file)).fault


def test_a_crash_at_any_byte_loses_and_repeats_nothing(tmp_path):
    source, target = save(tmp_path / "in", [*map(request, range(6)), "{"]), tmp_path / "out"

    def run():
        with Batch(source, target) as batch:
            for line in batch.missing():
                batch.write(line.result({"id": "é\u2028"}))

    run()
    whole = target.read_bytes()
    expected = Counter(whole.splitlines())
    for size in [*range(30), len(whole) - 1, *random.Random(0).sample(range(len(whole)), 60)]:
        target.write_bytes(whole[:size])
        run()
        assert Counter(target.read_bytes().splitlines()) == expected


@pytest.mark.parametrize("content", ["my notes", "my notes\n", json.dumps(request(0)) + "\n"])
def test_a_file_that_is_not_its_output_is_left_alone(tmp_path, content):
    (tmp_path / "out").write_text(content)
    with pytest.raises(BatchError, match="not a result"), Batch(save(tmp_path / "in", [request(0)]), tmp_path / "out"):
        pass
    assert (tmp_path / "out").read_text() == content


def test_results_of_other_requests_are_neither_taken_nor_dropped(parley, tmp_path):
    source, target = save(tmp_path / "in", [request(0)]), tmp_path / "out"
    assert "1/1" in on_a_terminal("batch", source, target)
    before = target.read_bytes()
    assert parley("batch", save(source, [request(0, prompt="other")]), target).fails_with("result for 'r0'")
    assert parley("batch", source, source).fails_with("is the input too")
    assert target.read_bytes() == before


def test_a_fault_of_the_server_is_not_written_as_a_lines_own(parley, server, tmp_path):
    source, target = save(tmp_path / "in", [request(0)]), tmp_path / "out"
    with server.ingress(api_keys=["secret"]) as url:
        result = parley("batch", source, target, "--url", url)
    assert result.status == 1 and "1 are missing" in result.err and "API keys" in result.err and not results(target)


def test_a_rerun_sends_again_what_the_key_was_refused_and_not_what_is_wrong_in_itself(parley, server, tmp_path):
    source, target = save(tmp_path / "in", [request(0), request(1, max_tokens=-1)]), tmp_path / "out"
    with server.ingress(api_keys=[{"key": "a", "models": ["asr"]}, "b"]) as url:
        assert "may not use" in parley("batch", source, target, "--url", url, "--api-key", "a", "--jobs", 1).err
        summary = json.loads(parley("batch", source, target, "--url", url, "--api-key", "b", "--json").out)
    assert summary == {"succeeded": 1, "failed": 1, "missing": 0, "earlier": 1}
    assert [(each["custom_id"], each["response"]["status_code"]) for each in results(target)] == [
        ("r1", 400),
        ("r0", 200),
    ]
