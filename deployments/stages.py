"""Stages for Ray Data's `map_batches`. They reach Parley through its handle, so they need no address."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from ray import serve

from parley.client import ClientError, Reply, Transcript
from parley.client.waiting import WaitingLine

Batch = Mapping[str, Any]  # NumPy arrays, by column
Row = dict[str, Any]

_FAULTS_OF_EVERY_ROW = "unauthenticated", "forbidden", "unknown_model", "overloaded", "unavailable"


class _Stage:
    """It adds its columns to each batch. A row that cannot be done has nulls in them, and its `error`."""

    _COLUMNS: ClassVar[dict[str, pa.DataType]]

    def __init__(
        self, column: str, application: str, api_key: str | None, jobs: int, max_wait: float, options: dict[str, Any]
    ) -> None:
        self._column = column
        self._handle = serve.get_app_handle(application)
        self._options = options | {"api_key": api_key or os.environ.get("PARLEY_API_KEY")}
        self._places = asyncio.Semaphore(jobs)
        self._line = WaitingLine(max_wait)

    async def __call__(self, batch: Batch) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or self._column not in batch:
            raise ValueError(f"The stage needs NumPy batches with the column {self._column!r}: see its `column`.")
        columns = self._COLUMNS | {"error": pa.string()}
        kept = self._kept(batch)
        if taken := columns.keys() & kept.keys():
            raise ValueError(f"The stage would overwrite the column {min(taken)!r}: rename or drop that first.")
        tasks = [asyncio.create_task(self._row(value)) for value in batch[self._column]]
        try:
            rows = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return kept | {name: pa.array([row.get(name) for row in rows], kind) for name, kind in columns.items()}

    def _kept(self, batch: Batch) -> dict[str, Any]:
        return dict(batch)

    async def _compute(self, value: Any) -> Row:
        raise NotImplementedError

    async def _row(self, value: Any) -> Row:
        """An error that is not the row's own is raised, for Ray Data to retry or to stop at."""
        if value is None:
            return {"error": f"The column {self._column!r} is empty."}
        try:
            async with self._places, self._line.admitted(lambda: self._compute(value)) as row:
                return row
        except ClientError as error:
            if error.code in _FAULTS_OF_EVERY_ROW:
                raise
            return {"error": error.message}


class Generate(_Stage):
    """Continues the strings of the column `prompt`, or answers its lists of messages."""

    _COLUMNS: ClassVar = {
        "reply": pa.string(),
        "finish_reason": pa.string(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
    }

    def __init__(
        self,
        column: str = "prompt",
        *,
        application: str = "parley",
        api_key: str | None = None,
        jobs: int = 32,
        max_wait: float = 3600,
        **options: Any,
    ) -> None:
        super().__init__(column, application, api_key, jobs, max_wait, {"service_tier": "flex"} | options)

    async def _compute(self, value: Any) -> Row:
        prompt = _as_json(value)
        if not isinstance(prompt, str | list):
            return {"error": f"The column {self._column!r} should hold strings or lists of messages."}
        reply: Reply = await self._handle.generate.remote(prompt, **self._options)
        return {"reply": reply.text, "finish_reason": reply.finish_reason} | asdict(reply.usage)


def _as_json(value: Any) -> Any:
    """Ray Data makes every list an array, and gives each message a null for the keys that only others have."""
    if isinstance(value, np.ndarray | list):
        return [_as_json(each) for each in value]
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items() if each is not None}
    return value.item() if isinstance(value, np.generic) else value


class Transcribe(_Stage):
    """Transcribes the column `bytes`, as `read_binary_files` makes it, and drops that column."""

    _COLUMNS: ClassVar = {
        "text": pa.string(),
        "duration": pa.float64(),
        "segments": pa.list_(
            pa.struct({"text": pa.string(), "start": pa.float64(), "end": pa.float64(), "speaker": pa.string()})
        ),
    }

    def __init__(
        self,
        column: str = "bytes",
        *,
        application: str = "parley",
        api_key: str | None = None,
        jobs: int = 8,
        max_wait: float = 3600,
        **options: Any,
    ) -> None:
        super().__init__(column, application, api_key, jobs, max_wait, options)

    def _kept(self, batch: Batch) -> dict[str, Any]:
        return {name: values for name, values in batch.items() if name != self._column}

    async def _compute(self, value: Any) -> Row:
        transcript: Transcript = await self._handle.transcribe.remote(value, **self._options)
        segments = [asdict(segment) for segment in transcript.segments]
        return {"text": transcript.text, "duration": transcript.duration, "segments": segments}
