"""What one ingress measures. `parley.app.metrics.scrape` puts it together with the others' figures and the workers'."""

from parley.app.backend import Lost, Work
from parley.app.metrics.usage import UsageMetrics
from parley.app.tasks import TASKS, task_of
from parley.app.tasks.metrics import Observer, Registry


class Metrics:
    def __init__(self) -> None:
        registry = Registry()
        self.registry = registry
        self._of_tasks = {task: task.metrics_type(registry) for task in TASKS.values()}
        self.usage = UsageMetrics(registry)

        self.endings = registry.counter("endings", "Of admitted work: done, cancelled, or an error's code.", "kind")
        self.refusals = registry.counter("refusals", "Work that was not admitted.", "code")
        self.failovers = registry.counter("failovers", "Moves of work to another worker.", "cause")

        # `parley.app.speech` keeps these.
        self.final = registry.seconds("speech_to_final", "From a live caller's last word to its final, pause included.")
        self.audio = registry.counter("audio_seconds", "Audio received.")
        self.backlog = registry.gauge("audio_backlog_seconds", "Audio that waits for the recogniser.")

        # And `parley.app.conversation` these.
        self.answer = registry.seconds(
            "turn_to_audio", "From the end of a caller's turn to the first sound of the answer."
        )
        self.first_word = registry.seconds(
            "reply_to_first_word", "From a reply's start, early or not, to its first word."
        )
        self.first_sound = registry.seconds("first_word_to_audio", "From a reply's first word to its first sound.")
        self.early_replies = registry.counter("early_replies", "Begun during a pause: used, or dropped.", "outcome")
        self.interruptions = registry.counter("interruptions", "Replies that the caller spoke over.")
        self.conversations = registry.gauge("conversations", "Open sessions of /v1/realtime.")

    def meter(self, request: Work) -> "Meter":
        return Meter(self, request.model, self._of_tasks[task_of(request)].observer(request.model))

    def declare(self, model: str) -> None:
        """A series that starts at 1 shows no increase, so those that alerts watch start at 0."""
        for code in ("overloaded", "unavailable"):
            self.refusals.labels(model, code)
        for kind in ("done", "internal", "unavailable"):
            self.endings.labels(model, kind)
        self.failovers.labels(model, Lost.DIED.name.lower())
        for metrics in self._of_tasks.values():
            metrics.declare(model)

    def declare_conversations(self, model: str) -> None:
        for series in (self.answer, self.first_word, self.first_sound, self.interruptions, self.conversations):
            series.labels(model)
        for outcome in ("used", "dropped"):
            self.early_replies.labels(model, outcome)


class Meter:
    """Measures one job. `observe` takes each of its events."""

    def __init__(self, metrics: Metrics, model: str, observe: Observer) -> None:
        self._metrics = metrics
        self._model = model
        self.observe = observe

    def moved(self, cause: Lost) -> None:
        self._metrics.failovers.labels(self._model, cause.name.lower()).inc()

    def ended(self, kind: str, admitted: bool) -> None:
        counter = self._metrics.endings if admitted else self._metrics.refusals
        counter.labels(self._model, kind).inc()
