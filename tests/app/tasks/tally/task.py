"""The front's side: the entry for the table, and its parts."""

from collections import deque
from dataclasses import replace
from typing import Literal

from parley.app.tasks.metrics import TaskMetrics
from parley.app.tasks.settings import Model
from parley.app.tasks.task import Task
from tests.app.tasks.tally.types import Add, Done, End, TallyRequest, TallySpec, Total


class TallyModel(Model):
    task: Literal["tally"]
    factor: int = 1


class TallyJournal:
    def __init__(self, request):
        self._request = request
        self._unanswered = deque()

    @property
    def outstanding(self):
        return bool(self._unanswered)

    def sent(self, message):
        self._unanswered.append(message)

    def heard(self, event):
        if isinstance(event, Total):
            self._unanswered.popleft()
            self._request = replace(self._request, total=event.total)
        return event

    def used(self, ended):
        return {}

    def restart(self):
        return self._request, list(self._unanswered), []


class TallyMetrics(TaskMetrics):
    def __init__(self, registry):
        self._numbers = registry.counter("numbers", "Numbers added.")

    def observer(self, model):
        return lambda event: self._numbers.labels(model).inc(int(isinstance(event, Total)))


class Tally(Task):
    name = "tally"
    settings_type = TallyModel
    spec_type = TallySpec
    request_type = TallyRequest
    input_types = (Add, End)
    event_types = (Total, Done)
    journal_type = TallyJournal
    metrics_type = TallyMetrics
    jobs_name = "tallies"
    jobs_help = "Open tallies."
    default_limit = 16

    def is_result(self, event):
        return isinstance(event, Done)

    def is_progress(self, event):
        return isinstance(event, Total)

    def probe(self):
        return TallyRequest(""), [Add(1), End()]
