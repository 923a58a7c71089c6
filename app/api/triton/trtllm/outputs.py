"""Parley's events as the outputs of TensorRT-LLM's models, by name."""

from collections import Counter
from typing import Any

from parley.app.api.triton.signatures import CACHE_COUNTS, TIMES
from parley.app.api.triton.trtllm.fields import Body, TokensRequest
from parley.engines.text.types import Delta, Output, TextRequest, Usage

# Each output is a list: with an entry for each beam or sequence, or with one for the whole request.
Columns = dict[str, list[Any]]
OF_THE_REQUEST = {"num_input_tokens", *CACHE_COUNTS, *TIMES}


class Outputs:
    """Turns the events of one request into replies."""

    def __init__(self, body: Body, request: TextRequest) -> None:
        self._body = body
        self._request = request
        self._counts = Counter[int]()  # tokens so far, by beam or sequence
        self._echoed: set[int] = set()
        self._whole = not request.stream or request.options.beam_width > 1
        self._several = (request.options.n or request.options.beam_width) > 1
        self.side_by_side = self._several and self._whole  # in one reply

    def replies(self, output: Output) -> list[Columns]:
        """There may be none, but the request's last event gives at least one."""
        for delta in output.deltas:
            self._counts[delta.index] += len(delta.tokens)
        if self._whole:
            return [self._columns(output.deltas, output.usage)]
        replies = []
        for delta in output.deltas:
            if not (delta.text or delta.finish_reason or delta.logprobs or isinstance(self._body, TokensRequest)):
                continue
            usage = output.usage if delta is output.deltas[-1] else None
            columns = self._columns([delta], usage)
            if self._several:
                columns = {"sequence_index": [delta.index]} | columns
            replies.append(columns)
        return replies

    def _columns(self, deltas: list[Delta], usage: Usage | None) -> Columns:
        body = self._body
        columns = Columns()
        if isinstance(body, TokensRequest):
            rows = [self._echo(delta.index) + delta.tokens for delta in deltas]
            columns["output_ids"] = rows
            columns["sequence_length"] = [len(row) for row in rows]
        else:
            columns["text_output"] = [delta.text for delta in deltas]
        if deltas[0].finish_reason:
            columns["finish_reason"] = [delta.finish_reason for delta in deltas]
            if body.return_num_output_tokens:
                columns["num_output_tokens"] = [self._counts[delta.index] for delta in deltas]
        if body.return_log_probs:
            columns["cum_log_probs"] = [delta.cumulative_logprob for delta in deltas]
            columns["output_log_probs"] = [[logprob.value for logprob in delta.logprobs] for delta in deltas]
        if body.return_cumulative_logprob:
            columns["cumulative_logprob"] = [delta.cumulative_logprob for delta in deltas]
        if usage and body.return_num_input_tokens:
            columns["num_input_tokens"] = [usage.prompt_tokens]
        if usage and body.return_perf_metrics:
            counts = usage.new_blocks, usage.reused_blocks, usage.new_blocks + usage.reused_blocks
            times = usage.arrival_ns, usage.first_scheduled_ns, usage.first_token_ns, usage.last_token_ns
            columns |= {name: [value] for name, value in zip(CACHE_COUNTS + TIMES, counts + times, strict=True)}
        return columns

    def _echo(self, index: int) -> list[int]:
        if not self._body.echo or index in self._echoed:
            return []
        self._echoed.add(index)
        assert isinstance(self._request.prompt, list)
        return self._request.prompt


def padded(name: str, column: list[Any], body: Body) -> list[Any]:
    """The column with its rows, if it has any, made equally long."""
    if not isinstance(column[0], list):
        return column
    filler = 0.0 if name == "output_log_probs" else _padding_token(body)
    longest = max(map(len, column))
    return [row + [filler] * (longest - len(row)) for row in column]


def _padding_token(body: Body) -> int:
    if body.end_id is not None:
        return body.end_id
    return body.pad_id or 0
