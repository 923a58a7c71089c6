"""Text generation."""

from parley.app.backend import Event
from parley.app.tasks.generate.journal import TextJournal
from parley.app.tasks.generate.metrics import TextMetrics
from parley.app.tasks.generate.prefixes import prefixes_of
from parley.app.tasks.generate.settings import TextModel
from parley.app.tasks.task import Prefixes, Task
from parley.app.tasks.usage import Unit
from parley.engines.text.types import Options, Output, Progress, TextRequest
from parley.engines.types import TextModelSpec


class Generate(Task):
    name = "generate"
    settings_type = TextModel
    spec_type = TextModelSpec
    request_type = TextRequest
    event_types = (Progress, Output)
    journal_type = TextJournal
    metrics_type = TextMetrics
    units = Unit.PROMPT_TOKENS, Unit.CACHED_TOKENS, Unit.GENERATED_TOKENS
    jobs_name = "requests"
    jobs_help = "Text requests, running or queued."
    default_limit = 256

    def is_result(self, event: Event) -> bool:
        return isinstance(event, Output) and event.usage is not None

    def is_progress(self, event: Event) -> bool:
        return isinstance(event, Output)

    def probe(self) -> tuple[TextRequest, tuple[()]]:
        """With no model's name it takes no adapter, and one bad adapter is no reason to restart."""
        return TextRequest("", "Hello", Options(max_tokens=2, ignore_eos=True, priority=0)), ()

    def label(self, request: TextRequest) -> str:
        return request.id or super().label(request)

    def deadline_seconds(self, request: TextRequest) -> float | None:
        return request.options.deadline_seconds

    def is_background(self, request: TextRequest) -> bool:
        return request.options.background

    def heeds_rates(self, request: TextRequest) -> bool:
        """A conversation's replies too, or one that is kept open would have no limit."""
        return not request.read_only

    def is_admitted(self, request: TextRequest) -> bool:
        return bool(request.conversation)

    def prefixes(self, request: TextRequest) -> Prefixes:
        return prefixes_of(request)
