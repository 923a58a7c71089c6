"""`parley batch`."""

import asyncio
import json
import math
import sys
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from parley.batches.files import Batch, BatchError
from parley.batches.lines import Line
from parley.client import ClientError, Status
from parley.client.address import Address
from parley.client.connection import Connection
from parley.commands import CommandError
from parley.engines.runtime.concurrency import together
from parley.terminal import json_line, note, write

JOBS_FOR_A_CPU_WORKER = 32
JOBS_FOR_A_GPU_WORKER = 192  # all that the default `limits.requests` lets a batch have
RESTART_PAUSES = 1, 2, 4, 8, 15, 30, 30, 30  # in seconds, while the server does not answer
_PASSING_CODES = "unreachable", "unavailable"


def batch(source: Path, target: Path, jobs: int | None, url: str | None, api_key: str | None, as_json: bool) -> None:
    address = Address.read(url, api_key)
    try:
        with Batch(source, target) as files:
            before = files.succeeded + files.failed
            try:
                if before < files.total:
                    asyncio.run(_run(files, address, jobs))
            finally:
                _report(files, before, as_json)
    except BatchError as error:
        raise CommandError(str(error)) from None
    if files.failed:
        raise CommandError(f"{target} has the errors. {files.first_error}")


def _report(files: Batch, before: int, as_json: bool) -> None:
    missing = files.total - files.succeeded - files.failed
    if as_json:
        write(json_line({"succeeded": files.succeeded, "failed": files.failed, "missing": missing, "earlier": before}))
        return
    earlier = f" Of these, {before} had been done before." if before else ""
    rest = f" {missing} are missing: run the command again to do them." if missing else ""
    note(f"{files.succeeded} succeeded and {files.failed} failed.{earlier}{rest}")


async def _run(files: Batch, address: Address, jobs: int | None) -> None:
    async def work(connection: Connection, lines: Iterator[Line], bar: tqdm) -> None:
        for line in lines:
            files.write(await _answer(connection, line))
            bar.update()

    async with aclosing(Connection(address, timeout=None, max_wait=math.inf)) as connection:
        status = await connection.json("GET", "/v2/status")
        done = files.succeeded + files.failed
        with tqdm(total=files.total, initial=done, unit="line", disable=not sys.stderr.isatty()) as bar:
            lines = files.missing()
            await together(work(connection, lines, bar) for _ in range(jobs or _jobs_to_fill(status)))


def _jobs_to_fill(status: Status) -> int:
    each = (
        JOBS_FOR_A_CPU_WORKER if worker["device"] == "cpu" else JOBS_FOR_A_GPU_WORKER for worker in status["workers"]
    )
    return sum(each) or JOBS_FOR_A_CPU_WORKER


async def _answer(connection: Connection, line: Line) -> dict[str, Any]:
    """Raises an error that is not the line's own, so that a rerun sends the line again."""
    if line.body is None:
        return line.failure(ClientError("invalid_request", str(line.fault)))
    content = json.dumps(line.body | {"service_tier": "flex"})
    pauses = iter(RESTART_PAUSES)
    while True:
        try:
            return line.result(await connection.json("POST", line.url, str(line.body.get("model")), content=content))
        except ClientError as error:
            if error.code not in (*_PASSING_CODES, "unauthenticated"):
                return line.failure(error)
            pause = next(pauses, None)
            if pause is None or error.code not in _PASSING_CODES:
                raise
        await asyncio.sleep(pause)
