"""The GPU checks must run where there is only torch, transformers and numpy."""

import re
import subprocess
import sys
import unittest
from pathlib import Path

BARE = """
import runpy, sys
for name in "ray fastapi pydantic msgspec numba llguidance librosa soundfile silero_vad pytest".split():
    sys.modules[name] = None
import tests.gpu.test_half_precision, tests.gpu.test_replay
sys.argv = ["gpu", "--rehearse"]
runpy.run_module("load_tests.gpu", run_name="__main__")
runpy.run_module("load_tests.gpu_streams", run_name="__main__")
sys.argv += ["--chunk-ms", "560"]
runpy.run_module("load_tests.gpu_streams", run_name="__main__")
"""


class BareMachine(unittest.TestCase):
    def test_the_benchmarks_run_without_parleys_other_dependencies(self):
        result = subprocess.run(
            [sys.executable, "-c", BARE], cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(result.stdout.count("ratio"), 2)
        self.assertEqual(len(re.findall(r"median \d+ ms, 99th percentile \d+ ms", result.stdout)), 2)
