"""What the ingress remembers of a text request, so that another worker can carry on and the client cannot tell."""

from collections import defaultdict
from dataclasses import replace

from parley.app.backend import Event, Input, Work
from parley.app.tasks.usage import Amounts, Unit
from parley.engines.text.types import Delta, Output, Progress, TextRequest, Usage


class TextJournal:
    """Replies stream from the worker whether or not the client asked for that, so that no token is computed twice."""

    outstanding = True

    def __init__(self, request: TextRequest) -> None:
        self._request = request
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._latest: dict[int, Delta] = {}
        self._withheld: dict[int, list[Delta]] = defaultdict(list)
        self._moved = False
        self._progress = Progress(0, 0, 0)  # the furthest that any worker has come

    def sent(self, message: Input) -> None:
        raise TypeError("Text takes no input after its request.")

    def heard(self, event: Event) -> Event | None:
        if isinstance(event, Progress):
            self._record(event)
            return None
        if not isinstance(event, Output):
            return event
        deltas = self._continued(event.deltas) if self._moved else event.deltas
        for delta in deltas:
            self._tokens[delta.index] += delta.tokens
            self._latest[delta.index] = delta
            if not self._request.stream:
                self._withheld[delta.index].append(delta)
        if event.usage:
            self._settle(event.usage)
        if self._request.stream:
            return Output(deltas, event.usage, event.starts_thinking) if deltas or event.usage else None
        if not event.usage:
            return None
        return replace(event, deltas=[_joined(parts) for _, parts in sorted(self._withheld.items())])

    def used(self, ended: bool) -> Amounts:
        """Withheld tokens count only once it has ended, since a search may return fewer than it has tried."""
        progress = self._progress
        return {
            Unit.PROMPT_TOKENS: progress.prompt_tokens,
            Unit.CACHED_TOKENS: progress.cached_tokens,
            Unit.GENERATED_TOKENS: max(self._token_count, progress.withheld_tokens if ended else 0),
        }

    def restart(self) -> tuple[Work, list[Input], list[Event]]:
        self._moved = bool(self._tokens)
        choices = max(self._tokens, default=-1) + 1
        generated = tuple(tuple(self._tokens[index]) for index in range(choices))
        # vLLM cannot always take up a guide in mid-reply, and a reply that nobody has seen can start over.
        stream = self._request.stream or not self._request.options.guide
        return replace(self._request, stream=stream, generated=generated, report_progress=True), [], []

    @property
    def _token_count(self) -> int:
        return sum(map(len, self._tokens.values()))

    def _record(self, progress: Progress) -> None:
        """The hits in the first worker's cache stand, whatever a later one finds in its own."""
        before = self._progress
        self._progress = Progress(
            max(before.prompt_tokens, progress.prompt_tokens),
            before.cached_tokens if before.prompt_tokens else progress.cached_tokens,
            max(before.withheld_tokens, progress.withheld_tokens),
        )

    def _settle(self, usage: Usage) -> None:
        """Makes the last worker's usage that of the whole request, and so equal to what is counted."""
        self._record(Progress(usage.prompt_tokens, min(usage.cached_tokens, usage.prompt_tokens), 0))
        self._progress = replace(self._progress, withheld_tokens=0)
        usage.cached_tokens = self._progress.cached_tokens
        usage.completion_tokens = self._token_count

    def _continued(self, deltas: list[Delta]) -> list[Delta]:
        """The new worker knows neither which choices had ended, nor the log-probabilities so far."""
        kept = []
        latest = dict(self._latest)
        for delta in deltas:
            if before := latest.get(delta.index):
                if before.finish_reason:
                    continue
                total = before.cumulative_logprob
                for logprob in delta.logprobs:
                    total += logprob.value or 0.0
                delta = replace(delta, cumulative_logprob=total)
            latest[delta.index] = delta
            kept.append(delta)
        return kept


def _joined(parts: list[Delta]) -> Delta:
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        logprobs=[logprob for part in parts for logprob in part.logprobs],
    )
