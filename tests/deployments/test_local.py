"""What must not stop or hang `parley serve`."""

import json
import shutil
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from parley.deployments.config.config_file import Overrides
from parley.deployments.local import control, output, rollout
from parley.engines.types import SetupError
from tests.support.models import SMOL

ORDER = control.Order(None, "/")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as short:
        yield Path(short)


def test_an_error_in_a_reload_is_its_answer(folder):
    server = control.Control(folder, 1)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(control.send, folder / "control-1", ORDER)
        server.attend(lambda *_: {}["missing"], 10)
    assert not answer.result().succeeded and "KeyError" in answer.result().message


@pytest.mark.parametrize("order", [ORDER, [*ORDER, "from a later version"]])
def test_an_abandoned_or_unknown_order_is_not_begun(folder, order):
    server = control.Control(folder, 1)
    with socket.socket(socket.AF_UNIX) as sender:
        sender.connect(str(folder / "control-1"))
        sender.sendall(json.dumps(order).encode() + b"\n")
    server.attend(lambda *_: pytest.fail("It was obeyed."), 10)


def test_a_file_that_cannot_be_written_only_loses_rays_lines(monkeypatch):
    monkeypatch.setattr(output.os, "environ", {})
    monkeypatch.setattr(output, "MAX_FILE_BYTES", 10)
    with output.sorted_output() as path:
        shutil.rmtree(path.parent)
        for _ in range(3):
            print("a line of Ray's", file=sys.stderr)


@pytest.fixture
def reload(tmp_path, monkeypatch):
    """Reloads a server of the key `old` to another key. Serve's waits end in these errors, and it notes each key."""
    path = tmp_path / "config.yaml"

    def write(key):
        path.write_text(json.dumps({"models": {"llm": {"task": "generate", "source": SMOL}}, "api_keys": [key]}))

    def to(key, *errors):
        write(key)
        monkeypatch.setattr(rollout, "_wait_until_applied", Mock(side_effect=[*errors, None]))
        return server.reload(ORDER, lambda: False)

    write("old")
    monkeypatch.setattr(rollout, "_wait_for_old_ingresses", Mock())
    server = rollout.Rollout(path, Overrides())
    to.deployed = []
    monkeypatch.setattr(rollout, "_deploy", lambda new: to.deployed.extend(new["applications"][0]["args"]["api_keys"]))
    return to


def test_a_reload_goes_back_after_an_unexpected_error_too(reload):
    with pytest.raises(KeyError):
        reload("new", KeyError())
    assert reload.deployed == ["new", "old"]


def test_a_reload_that_cannot_go_back_says_so_and_the_old_file_can_be_tried_again(reload):
    answer = reload("new", SetupError("The new is too large."), SetupError("The old is gone."))
    assert not answer.succeeded and "as before" not in answer.message
    assert "too large" in answer.message and "is gone" in answer.message
    assert "is applied" in reload("old").message
    assert "already" in reload("old").message
    assert reload.deployed == ["new", "old", "old"]
