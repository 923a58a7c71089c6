"""A machine that is short of memory, or has nowhere to keep compiled code."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from numba.core.runtime import _nrt_python, rtsys

from parley.engines.kernels import formats
from parley.engines.runtime.compute import finish
from parley.engines.runtime.weights import Weights
from parley.engines.speech.models.kernel_conformer import KernelConformer
from tests.support.models import ROOT

USE = """
from parley.engines.kernels.team import new_team, size_of
print(size_of(new_team()) > 0, sum(size_of.stats.cache_hits.values()))
"""
READ_ONLY = """
import errno, sys

def refuse(event, arguments):  # root may write whatever a folder's mode is
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & 3)
    if writes and "kernels" in str(arguments[0]):
        raise OSError(errno.EROFS, "Read-only file system")

sys.addaudithook(refuse)
"""


def start(program, cache, install=ROOT):
    variables = os.environ | {"XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-Bc", program]
    result = subprocess.run(command, env=variables, cwd=install, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr.count("cannot be kept")


def test_a_read_only_cache_is_done_without_if_empty_and_used_if_any_install_filled_it(tmp_path):
    assert start(READ_ONLY + USE, tmp_path) == ("True 0", 1)
    assert start(USE, tmp_path) == ("True 0", 0)
    shutil.copytree(
        ROOT / "engines", tmp_path / "install/parley/engines", copy_function=shutil.copyfile
    )  # with new times
    (tmp_path / "install/parley/__init__.py").touch()
    assert start(READ_ONLY + USE, tmp_path, tmp_path / "install") == ("True 1", 0)


@pytest.fixture
def allocations():
    _nrt_python.memsys_enable_stats()
    yield lambda: rtsys.get_allocation_stats().alloc
    _nrt_python.memsys_disable_stats()


def test_no_task_of_a_team_allocates(tmp_path, allocations):
    """One that ran out of memory would never be done, and the other threads would wait for it."""

    def count(samples, heads):
        config = transformers.ParakeetEncoderConfig(
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=1,
            num_attention_heads=heads,
            subsampling_conv_channels=8,
        )
        transformers.ParakeetEncoder(config).save_pretrained(tmp_path / str(heads))
        encoder = KernelConformer(Weights.open(tmp_path / str(heads)), config, formats.BFLOAT16)
        before = allocations()
        finish(encoder.encode([np.zeros(samples, np.float32)]))
        return allocations() - before

    assert count(samples=8000, heads=1) == count(samples=64000, heads=2) > 0
