"""`infer` on a text model: each row of the batch is a request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from app.generation import generate_all
from app.jobs import Jobs
from app.settings import TextModel
from app.triton import text_fields
from app.triton.signatures import CACHE_COUNTS, MOST_ROWS, TEXT, TIMES, TOKENS, Signature
from app.triton.statistics import Timing
from app.triton.tensors import DTYPES, Answer, Inference, Tensors, to_list
from app.triton.text_fields import Body, TokensRequest
from app.triton.text_outputs import Columns, Outputs, padded
from app.validation import invalid, shown
from engines.text.types import TextRequest

MOST_VALUES = 1 << 21  # each becomes an object
# Asking for one of these outputs is as good as setting its flag.
_FLAGS = {
    **dict.fromkeys(["cum_log_probs", "output_log_probs"], "return_log_probs"),
    **{name: f"return_{name}" for name in ("num_input_tokens", "num_output_tokens")},
    **dict.fromkeys([*CACHE_COUNTS, *TIMES], "return_perf_metrics"),
}


def signature_for(inference: Inference) -> Signature:
    return TOKENS if "input_ids" in inference.inputs else TEXT


class Batch:
    def __init__(self, inference: Inference, name: str, model: TextModel, can_stream: bool) -> None:
        self._wanted, self._ports = inference.outputs, signature_for(inference).outputs
        flags = {_FLAGS[output]: True for output in inference.outputs if output in _FLAGS}
        self._bodies: list[Body] = [
            text_fields.read(row | {"parameters": inference.parameters}, model, strict=True).model_copy(update=flags)
            for row in _rows(inference.inputs)
        ]
        self._requests: list[TextRequest] = [
            text_fields.translate(body, name, can_stream and bool(body.stream), inference.id, inference.tenant)
            for body in self._bodies
        ]
        self._can_stream = can_stream

    async def answers(self, jobs: Jobs, timing: Timing) -> AsyncGenerator[Answer]:
        """Without a stream to send them on, the rows' outputs are joined into one answer."""
        outputs = [Outputs(*pair) for pair in zip(self._bodies, self._requests, strict=True)]
        joined, timing.rows = Columns(), len(outputs)
        async with aclosing(generate_all(jobs, self._requests)) as events:
            async for row, output in events:
                timing.note(output.usage)
                replies = outputs[row].replies(output)
                if self._can_stream and output.usage and not replies:  # after a failover, all may have been said
                    yield Answer({}, last=row == len(outputs) - 1)
                for columns in replies:
                    if len(outputs) > 1:
                        columns["batch_index"] = [row] * len(columns.get("text_output") or columns["output_ids"])
                    if self._can_stream:
                        last = bool(output.usage) and row == len(outputs) - 1 and columns is replies[-1]
                        yield Answer(self._tensors(columns), last)
                    else:
                        joined |= {name: joined.get(name, []) + column for name, column in columns.items()}
        if not self._can_stream:
            yield Answer(self._tensors(joined), last=True)

    def _tensors(self, columns: Columns) -> Tensors:
        tensors, body = {}, self._bodies[0]
        for name, column in columns.items():
            if name in self._wanted or not self._wanted:
                dtype = DTYPES[self._ports[name].datatype]
                tensor = np.array(
                    [text.encode() for text in column] if dtype.hasobject else padded(name, column, body), dtype
                )
                tensors[name] = tensor[None] if isinstance(body, TokensRequest) else tensor
        return tensors


def _rows(inputs: Tensors) -> list[dict[str, Any]]:
    """A tensor of one row, or without a batch axis, holds for every row."""
    heights = {name: len(tensor) if tensor.ndim > 1 else 1 for name, tensor in inputs.items()}
    count = heights.get("input_ids", heights.get("text_input", 1))
    if not 1 <= count <= MOST_ROWS:
        raise invalid(f"A batch has from 1 to {MOST_ROWS} rows, not {count}.")
    if (
        size := sum(tensor.size * count // heights[name] for name, tensor in inputs.items() if tensor.size)
    ) > MOST_VALUES:
        raise invalid(f"The batch's rows have {size:,} values in all, and the limit is {MOST_VALUES:,}.")
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, tensor in inputs.items():
        if heights[name] not in (1, count):
            raise invalid(f"Input {shown(name)} has {heights[name]} rows, and the prompt has {count}.")
        try:
            values = [to_list(part) for part in np.split(tensor.ravel(), heights[name])]
        except UnicodeDecodeError as error:
            raise invalid(f"Input {shown(name)} is not UTF-8: {error.reason} at byte {error.start}.") from None
        for number, row in enumerate(rows):
            row[name] = values[number % len(values)]
    return rows
