"""The kernels on processors other than this one."""

import os
import platform
import subprocess
import sys

import pytest

from parley.engines.kernels.target import FEATURES, LANES
from tests.support import tiny
from tests.support.models import ROOT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets named here are x86")

LOAD = """
import asyncio, sys
from parley.engines.host import Host
from parley.engines.types import TextModelSpec

async def main():
    host = Host("cpu", 1)
    await host.load([TextModelSpec(name="llm", source=sys.argv[1])])
    print(host.engines["llm"].path)

asyncio.run(main())
"""


def python(*arguments, cpu, features):
    target = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run([sys.executable, *arguments], env=target, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.skipif(LANES == 8, reason="every other test runs them so on this processor")
def test_the_kernels_pass_their_tests_when_compiled_for_avx2():
    avx2 = {"cpu": "haswell", "features": "+avx,+avx2,+fma,+f16c"}
    assert python("-c", "from parley.engines.kernels.target import LANES; print(LANES)", **avx2).stdout == "8\n"
    tests = [
        "tests/engines/kernels/test_arithmetic.py",
        "tests/engines/text/test_models.py",
        "tests/engines/speech/test_tiny_parakeet.py",
    ]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, "-k", "not torch", **avx2)


def test_an_old_processor_gets_the_plain_path_and_the_reason(tmp_path):
    result = python("-c", LOAD, str(tiny.save_decoder(tmp_path)), cpu="nehalem", features="+sse4.2")
    assert result.stdout == "torch\n"
    assert "neither AVX2" in result.stderr


@pytest.mark.skipif(not {"avx512vnni", "avxvnni"} <= FEATURES, reason="this processor could not run them")
@pytest.mark.parametrize(
    ("cpu", "more"), [("skylake-avx512", "+avx512f,+avx512bw,+avx512vl"), ("alderlake", "+avxvnni")]
)
def test_the_products_of_bytes_on_the_other_instruction_sets(cpu, more):
    tests = ["tests/engines/kernels/test_arithmetic.py", "-k", "blocks_are_exact"]
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, cpu=cpu, features=f"+avx,+avx2,+fma,+f16c,{more}")
