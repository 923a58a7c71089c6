"""What the conversations of one ingress share."""

from collections.abc import Iterator
from contextlib import contextmanager

from parley.app.jobs.admission import Jobs
from parley.app.metrics.ingress import Metrics
from parley.app.settings import Settings
from parley.app.shares import Shares
from parley.app.speech.sequences import Sequences
from parley.app.speech.syntheses import Syntheses
from parley.engines.types import Code, ParleyError


class Services:
    def __init__(
        self, settings: Settings, jobs: Jobs, sequences: Sequences, syntheses: Syntheses, metrics: Metrics
    ) -> None:
        self.settings = settings
        self.jobs = jobs
        self.sequences = sequences
        self.syntheses = syntheses
        self.metrics = metrics
        self._places = Shares(settings.limits.conversations, settings.tenants)
        for model in set(settings.names("generate").values()):
            metrics.declare_conversations(model)

    @contextmanager
    def place(self, tenant: str, model: str) -> Iterator[None]:
        """For one conversation. Raises ParleyError if there is none."""
        if not self._places.allows(tenant):
            self.metrics.refusals.labels(model, Code.OVERLOADED).inc()
            raise ParleyError(Code.OVERLOADED, self._places.refusal(f"{self._places.capacity} conversations"))
        self._places.take(tenant)
        try:
            with self.metrics.conversations.labels(model).track_inprogress():
                yield
        finally:
            self._places.give_back(tenant)
