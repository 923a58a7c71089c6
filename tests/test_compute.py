"""How the engines share the compute thread."""

import threading
from types import SimpleNamespace

from engines import compute
from engines.compute import ComputeThread, Urgency


def test_deadlines_get_nearly_all_the_time_and_nothing_starves(monkeypatch):
    order, finished = [], threading.Event()
    monkeypatch.setattr(compute, "time", SimpleNamespace(perf_counter=lambda: len(order)))  # each slice takes 1

    class Busy:
        def __init__(self, name, urgency, begins):
            self.name, self.urgency, self.begins = name, urgency, begins

        def poll(self):
            if len(order) >= 260:
                finished.set()
            return self.urgency if self.begins <= len(order) < 260 else Urgency.IDLE

        def advance(self):
            order.append(self.name)

    thread = ComputeThread()
    thread.add(Busy("speech", Urgency.DEADLINE, begins=100))
    thread.add(Busy("text", Urgency.PATIENT, begins=0))
    assert finished.wait(30)
    thread.stop()
    assert order[100] == "speech"
    assert order[100:].count("text") in (9, 10)
