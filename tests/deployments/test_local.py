"""What must not stop or hang `parley serve`."""

import json
import shutil
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from parley.deployments.local import control, output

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
