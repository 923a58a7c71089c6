"""Runs what the manual shows, against a server with tiny models as `llm`, `asr` and `tts`.

Each `python` block is run whole, and each command of an `sh` block by itself. These are only read: a command that
installs, starts or measures something, or that checks a file which the reader is to save, and whatever has a comment
that begins `# needs`. Of those, Python must compile, a script must exist, and `parley` must accept the arguments.
Each `yaml` block must be a valid configuration, or a part of one.
"""

import asyncio
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import yaml

from load_tests.cluster import BIN
from parley.app.settings import Settings
from parley.arguments import parser
from parley.deployments.config import config_file
from tests.support.models import ROOT
from tests.support.realtime import silence, spoken

# Their commands build images, start clusters and run benchmarks.
OTHER_PAGES = "architecture.md", "deploying.md", "performance.md"
PAGES = [
    "README.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md") if path.name not in OTHER_PAGES),
]
WALKTHROUGHS = "docs/concepts.md", "docs/voice-agent.md", "docs/from-triton.md", "docs/from-vllm.md"
NOT_RUN = re.compile(
    r"^(\w+=\S+ )*(scripts/|(git|cd|pip|uv|source|\.|export|docker|kubectl|python3? -m|serve run) "
    r"|parley (serve|reload|bench|check (?!configs/)))|\.venv-frameworks|> ~/|# needs"
)
MODELS = {
    "llm": {"task": "generate", "source": "any"},
    "asr": {"task": "transcribe", "source": "any"},
    "tts": {"task": "speak", "source": "any", "voices": ["any"]},
}


class Example(NamedTuple):
    page: str
    language: str
    code: str


def shown():
    for page in PAGES:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
            if language in ("python", "yaml"):
                yield Example(page, language, block)
            elif language in ("sh", "bash"):
                lines = block.replace("\\\n", " ").replace(".venv/bin/", "").splitlines()
                yield from (Example(page, "sh", line) for line in lines if line.strip() and not line.startswith("#"))


def is_run(example):
    if example.language == "sh":
        return not NOT_RUN.search(example.code)
    return example.language == "python" and "# needs" not in example.code


RUN = list(filter(is_run, shown()))


def only_read(language):
    return [example for example in shown() if example.language == language and not is_run(example)]


def for_each(examples):
    return pytest.mark.parametrize("example", examples, ids=lambda each: f"{each.page}: {each.code[:40]}")


def environment_for(server):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PARLEY_URL": server.url}
    environment.pop("PARLEY_API_KEY", None)
    return environment


def run(example, server, folder):
    for name in ("tests", "configs", "examples", "serve_config.yaml"):
        (folder / name).symlink_to(ROOT / name)
    addresses = {"8000": server.url.removeprefix("http://"), "8001": server.grpc}
    code = re.sub(r"(?:localhost|127\.0\.0\.1):(800[01])\b", lambda found: addresses[found[1]], example.code)
    strict = 'set -eo pipefail; curl() { command curl --fail-with-body --noproxy "*" "$@"; }; '
    command = [sys.executable, "-c", code] if example.language == "python" else ["bash", "-c", strict + code]
    return subprocess.run(
        command, cwd=folder, env=environment_for(server), capture_output=True, text=True, errors="replace", timeout=300
    )


@pytest.fixture(scope="module")
def results(tiny_running, tmp_path_factory):
    """They run side by side, since one goes at the pace of speech."""
    with ThreadPoolExecutor(3) as pool:
        return {example: pool.submit(run, example, tiny_running, tmp_path_factory.mktemp("manual")) for example in RUN}


@pytest.mark.parametrize("page", ["README.md", "docs/command.md", "docs/client.md", *WALKTHROUGHS])
def test_a_page_that_teaches_shows_something_that_is_run(page):
    assert page in {example.page for example in RUN}


@for_each(RUN)
def test_what_the_manual_shows(results, tiny_server, example):
    result = results[example].result()
    assert result.returncode == 0, result.stdout + result.stderr
    assert not re.search(r"""["']error["']|^error: |Traceback""", result.stdout + result.stderr, re.M), result


def test_the_voice_agent_hears_calls_its_tool_and_answers(results, tiny_server):
    (agent,) = (example for example in RUN if example.page == "docs/voice-agent.md")
    assert re.findall(r"^(Caller|Tool|Agent):", results[agent].result().stdout, re.M) == ["Caller", "Tool", "Agent"]


async def test_the_microphone_agent_does_the_same_and_ends_with_its_input(tiny_server):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    command = sys.executable, ROOT / "examples/microphone_agent.py"
    agent = await asyncio.create_subprocess_exec(*command, env=environment_for(tiny_server), **pipes)
    try:
        async with asyncio.timeout(120):
            agent.stdin.write(spoken("train") + silence(1))
            while not (sound := await agent.stdout.read(65536)).strip(b"\0"):
                assert sound, await agent.stderr.read()
            _, said = await agent.communicate(b"")
        assert agent.returncode == 0 and re.match(rb"Caller: .+\nTool: ", said), said
    finally:
        if agent.returncode is None:
            agent.kill()
            await agent.communicate()


@for_each(only_read("sh"))
def test_a_command_that_is_not_run_is_well_formed(example):
    for command in re.split(r"\||&", example.code):
        words = [word for word in shlex.split(command, comments=True) if not re.match(r"[A-Z_]+=", word)]
        if words[:1] == ["parley"]:
            parser().parse_args(words[1:])
        assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", "examples/", "configs/")))
        assert not "".join(words).startswith("scripts/") or os.access(ROOT / words[0], os.X_OK)


@for_each(only_read("python"))
def test_a_program_that_is_not_run_compiles(example):
    compile(example.code, example.page, "exec")


@for_each(only_read("yaml"))
def test_a_configuration_is_valid(example, tmp_path):
    config = yaml.safe_load(example.code)
    if config.keys() <= Settings.model_fields.keys():
        config = {"models": MODELS} | config
    else:
        config = {"applications": [{"import_path": "parley.serve:build", "args": {"models": MODELS}}]} | config
    (tmp_path / "parley.yaml").write_text(yaml.safe_dump(config))
    (application,) = config_file.applications(config_file.parse(tmp_path / "parley.yaml"))
    Settings.read(application["args"])
