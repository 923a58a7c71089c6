"""The size of a team follows the cores that it really gets."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from parley.engines.kernels import contention


class Machine:
    """It has `free` cores. Each thread beyond those waits half of the time that it has work."""

    def __init__(self, monkeypatch, cores):
        self.free, self.now, self.waited = cores, 0.0, 0.0
        monkeypatch.setattr(numba, "set_num_threads", lambda size: setattr(self, "size", size))
        self.sizer = contention.TeamSizer(cores, lambda: {1: self.waited}, lambda: self.now)

    def work(self, seconds):
        """Returns the team's size for each 10 ms."""
        sizes = []
        for _ in range(round(seconds * 100)):
            self.sizer.update()
            sizes.append(self.size)
            self.now += 0.01
            self.waited += 0.005 * max(0, self.size - self.free)
        return sizes


@pytest.mark.parametrize(("cores", "free"), [(2, 1), (8, 5)])
def test_a_team_leaves_busy_cores_out_and_takes_them_back(monkeypatch, cores, free):
    machine = Machine(monkeypatch, cores)
    assert set(machine.work(2)) == {cores}
    machine.free = free
    machine.work(5)
    sizes = machine.work(20)
    assert set(sizes) == {free, free + 1} and sizes.count(free) > 0.85 * len(sizes)
    machine.free = cores
    assert machine.work(contention.MAX_HOLD_SECONDS + 1.5)[-1] == cores


def test_a_short_burst_and_a_quiet_spell_cost_no_core(monkeypatch):
    machine = Machine(monkeypatch, 2)
    for _ in range(20):
        machine.free = 1
        assert set(machine.work(0.1)) == {2}
        machine.now += 0.7


def test_work_after_a_rest_starts_on_every_core(monkeypatch):
    machine = Machine(monkeypatch, 8)
    machine.free = 1
    assert machine.work(10)[-1] <= 2
    machine.now += 5
    assert machine.work(0.01) == [8]


@pytest.mark.skipif(sys.platform != "linux", reason="no other system says how long a thread has waited")
def test_the_waits_are_those_of_the_callers_own_team():
    def read():
        return threading.get_native_id(), numba.get_num_threads(), contention.seconds_waited()

    with ThreadPoolExecutor(1) as other:
        readings = [read(), other.submit(read).result()]
    for caller, size, waits in readings:
        assert caller in waits and len(waits) == size
    assert readings[0][2].keys().isdisjoint(readings[1][2])
