"""The OpenAPI description: its examples run, and nothing that it allows or forbids gets a 500."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.support import tiny
from tests.support.local import LocalServer, assert_at_rest


def test_every_example_runs(tiny_server):
    posts = {
        path: item["post"]
        for path, item in tiny_server.http.get("/openapi.json").json()["paths"].items()
        if "application/json" in item.get("post", {}).get("requestBody", {}).get("content", ())
    }
    assert len(posts) == 11
    for path, operation in posts.items():
        example = operation["requestBody"]["content"]["application/json"]["example"]
        names = {parameter["name"]: parameter["schema"]["default"] for parameter in operation.get("parameters", ())}
        assert tiny_server.http.post(path.format(**names), json=example).status_code == 200


@pytest.mark.thorough
def test_schemathesis_finds_no_500(tmp_path, monkeypatch):
    model = tiny.save_decoder(tmp_path / "model", max_position_embeddings=128)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    llm = {"task": "generate", "source": str(model), "chat_template": template, "defaults": {"max_tokens": 4}}
    # 504 is the right answer to a `deadline_seconds` too short to meet.
    (tmp_path / "schemathesis.toml").write_text('checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "504"]')
    with LocalServer({"models": {"llm": llm}}) as server:
        engine, reached = server.host.engines["llm"], Counter()
        start = engine.start
        monkeypatch.setattr(
            engine, "start", lambda job, request: (reached.update([type(request.prompt)]), start(job, request))
        )
        checks = "not_a_server_error,status_code_conformance,content_type_conformance"
        options = ["--checks", checks, "--max-examples", "100", "--seed", "1", "--phases", "examples,fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
        result = subprocess.run(
            [*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr
        assert len(reached) == 3 and min(reached.values()) > 5  # text, tokens and chats all got past validation
        assert_at_rest(server.url)


def test_the_description_has_a_page(tiny_server):
    assert "/openapi.json" in tiny_server.http.get("/docs").raise_for_status().text
