"""The option `--no-skips`, on small suites of its own."""

import pytest
import torch  # up here, since pytester unloads what a test imports, and torch cannot load twice

from tests.support import no_skips

SKIPS = """
import unittest
import pytest

@pytest.fixture
def recordings():
    pytest.skip("no recordings")

def test_passes(): pass

@pytest.mark.xfail
def test_known_fault(): assert False

def test_in_the_body(): pytest.skip("torch finds no GPU")

def test_in_a_fixture(recordings): pass

@pytest.mark.skipif(True, reason="another system")
def test_by_a_marker(): pass

@unittest.skip("another library")
class ByUnittest(unittest.TestCase):
    def test_it(self): pass
"""
ON_A_GPU = """
import unittest
from tests.support.gpu import needs_gpu

@needs_gpu
class OnGpu(unittest.TestCase):
    def test_it(self): pass

def test_anywhere(): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda *options: pytester.runpytest_inprocess(*options, plugins=[no_skips])


def test_a_skip_of_any_kind_fails_and_keeps_its_reason(pytester, run):
    pytester.makepyfile(SKIPS)
    run().assert_outcomes(passed=1, xfailed=1, skipped=4)
    result = run("--no-skips")
    outcomes = result.parseoutcomes()
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert outcomes.pop("failed") + outcomes.pop("errors") == 4
    assert outcomes == {"passed": 1, "xfailed": 1}
    result.stdout.fnmatch_lines(["--no-skips: *no recordings"])


def test_a_module_that_skips_whole_fails(pytester, run):
    pytester.makepyfile("import pytest; pytest.importorskip('no_such_module')")
    run().assert_outcomes(skipped=1)
    run("--no-skips").assert_outcomes(errors=1)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_test_that_needs_a_gpu_is_deselected_only_where_there_is_none(pytester, run, monkeypatch, has_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    pytester.makepyfile(ON_A_GPU)
    passed = 2 if has_gpu else 1
    run().assert_outcomes(passed=passed, skipped=2 - passed)
    run("--no-skips").assert_outcomes(passed=passed, deselected=2 - passed)
    run("-m", "not gpu").assert_outcomes(passed=1, deselected=1)
