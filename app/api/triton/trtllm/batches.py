"""`infer` on a text model: each row of the batch is a request."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import numpy as np

from parley.app.api.triton.signatures import CACHE_COUNTS, MAX_ROWS, TEXT, TIMES, TOKENS, Signature
from parley.app.api.triton.statistics import Timing
from parley.app.api.triton.tensors import DTYPES, Answer, Inference, Tensors, to_list
from parley.app.api.triton.trtllm import fields
from parley.app.api.triton.trtllm.fields import Body, TokensRequest
from parley.app.api.triton.trtllm.outputs import Columns, Outputs, padded
from parley.app.jobs.admission import Jobs
from parley.app.jobs.generation import generate_all
from parley.app.options.validation import invalid, shown
from parley.app.settings import TextModel
from parley.engines.text.types import TextRequest

MAX_VALUES = 1 << 21  # each becomes an object
# Asking for one of these outputs is as good as setting its flag.
_FLAGS = {
    **dict.fromkeys(["cum_log_probs", "output_log_probs"], "return_log_probs"),
    **{name: f"return_{name}" for name in ("num_input_tokens", "num_output_tokens", "cumulative_logprob")},
    **dict.fromkeys([*CACHE_COUNTS, *TIMES], "return_perf_metrics"),
}


def signature_for(inference: Inference) -> Signature:
    return TOKENS if "input_ids" in inference.inputs else TEXT


class Batch:
    def __init__(self, inference: Inference, name: str, model: TextModel, can_stream: bool) -> None:
        self._wanted = inference.outputs
        self._specs = signature_for(inference).outputs
        self._inference = inference
        self._name = name
        self._model = model
        self._can_stream = can_stream
        self._flags = {_FLAGS[output]: True for output in inference.outputs if output in _FLAGS}
        self._count = _count_rows(inference.inputs)
        self._bodies: list[Body] = []
        self._requests: list[TextRequest] = []
        self._read_row()

    def _read_row(self) -> None:
        inference = self._inference
        row = _row(inference.inputs, len(self._bodies)) | {"parameters": inference.parameters}
        body = fields.read(row, self._model, strict=True).model_copy(update=self._flags)
        stream = self._can_stream and bool(body.stream)
        self._bodies.append(body)
        self._requests.append(fields.translate(body, self._name, self._model, stream, inference.id, inference.tenant))

    async def answers(self, jobs: Jobs, timing: Timing) -> AsyncGenerator[Answer]:
        """Without a stream to send them on, the rows' outputs are joined into one answer."""
        while len(self._bodies) < self._count:
            await asyncio.sleep(0)  # each row has all the options, so together they could hold up the event loop
            self._read_row()
        outputs = [Outputs(body, request) for body, request in zip(self._bodies, self._requests, strict=True)]
        timing.rows = len(outputs)
        unfinished = len(outputs)
        unsent: list[list[Columns]] = [[] for _ in outputs]
        async with aclosing(generate_all(jobs, self._requests)) as events:
            async for row, output in events:
                timing.note(output.usage)
                if output.usage:
                    unfinished -= 1
                replies = outputs[row].replies(output)
                if len(outputs) > 1:
                    for columns in replies:
                        columns["batch_index"] = [row] * len(columns.get("text_output") or columns["output_ids"])
                if not self._can_stream:
                    unsent[row] += replies
                    continue
                if output.usage and not replies:  # after a failover, all may have been said
                    yield Answer({}, last=not unfinished)
                for columns in replies:
                    yield Answer(self._tensors(columns), last=not unfinished and columns is replies[-1])
        if not self._can_stream:
            yield Answer(self._tensors(_joined(itertools.chain(*unsent))), last=True)

    def _tensors(self, columns: Columns) -> Tensors:
        body = self._bodies[0]
        tensors = {}
        for name, column in columns.items():
            if self._wanted and name not in self._wanted:
                continue
            dtype = DTYPES[self._specs[name].datatype]
            values = [text.encode() for text in column] if dtype.hasobject else padded(name, column, body)
            tensor = np.array(values, dtype)
            tensors[name] = tensor[None] if isinstance(body, TokensRequest) else tensor
        return tensors


def _joined(replies: Iterable[Columns]) -> Columns:
    joined = Columns()
    for columns in replies:
        for name, column in columns.items():
            joined.setdefault(name, []).extend(column)
    return joined


def _height(tensor: np.ndarray) -> int:
    return len(tensor) if tensor.ndim > 1 else 1


def _count_rows(inputs: Tensors) -> int:
    """A tensor of one row, or without a batch axis, holds for every row."""
    prompt = inputs.get("input_ids", inputs.get("text_input"))
    count = 1 if prompt is None else _height(prompt)
    if not 1 <= count <= MAX_ROWS:
        raise invalid(f"A batch has from 1 to {MAX_ROWS} rows, not {count}.")
    for name, tensor in inputs.items():
        if _height(tensor) not in (1, count):
            raise invalid(f"Input {shown(name)} has {_height(tensor)} rows, and the prompt has {count}.")
    size = sum(tensor.size * count // _height(tensor) for tensor in inputs.values())
    if size > MAX_VALUES:
        raise invalid(f"The batch's rows have {size:,} values in all, and the limit is {MAX_VALUES:,}.")
    return count


def _row(inputs: Tensors, number: int) -> dict[str, Any]:
    row = {}
    for name, tensor in inputs.items():
        try:
            row[name] = to_list(tensor[number] if _height(tensor) > 1 else tensor)
        except UnicodeDecodeError as error:
            raise invalid(f"Input {shown(name)} is not UTF-8: {error.reason} at byte {error.start}.") from None
    return row
