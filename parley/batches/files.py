"""A batch's two files, and which of its lines are still to do.

The output is the only record of progress. What is known of each line lies in a temporary database, not in memory.
"""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Self

from parley.batches.lines import ID_PREFIX, Line, may_succeed_later, read_lines

_LINE_START = json.dumps({"id": ID_PREFIX}).removesuffix('"}').encode()


class BatchError(Exception):
    """The files cannot be used. The message is for the user."""


class Batch:
    def __init__(self, source: Path, target: Path) -> None:
        self._source = source
        self._target = target
        self.total = 0
        self.succeeded = 0
        self.failed = 0
        self.first_error = ""

    def __enter__(self) -> Self:
        with ExitStack() as held:
            self._input = held.enter_context(self._source.open("rb"))
            if not self._input.seekable() or (self._target.exists() and not self._target.is_file()):
                raise BatchError("IN and OUT are read more than once, so they must be files, not pipes.")
            if self._target.exists() and self._target.samefile(self._source):
                raise BatchError(f"{self._target} is the input too: give another file for the results.")
            self._index = sqlite3.connect("")  # on disk, and gone when it is closed
            held.callback(self._index.close)
            self._index_input()
            self._output = held.enter_context(self._locked(self._target))
            if self._index_output():
                self._output = held.enter_context(self._without_stale_errors())
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            os.fsync(self._output.fileno())

    def missing(self) -> Iterator[Line]:
        self._input.seek(0)
        for line in read_lines(self._input):
            line = self._unless_repeated(line)
            state = self._index.execute("SELECT done FROM lines WHERE id = ?", (line.id,)).fetchone()
            if state is None:
                raise BatchError(f"{self._source} has changed at line {line.number}: run the command again.")
            if state == (0,):
                yield line

    def write(self, answer: dict[str, Any]) -> None:
        self._output.write(json.dumps(answer, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._output.flush()
        self._count(answer)

    def _count(self, answer: dict[str, Any]) -> None:
        if answer["error"]:
            self.failed += 1
            self.first_error = self.first_error or answer["error"]["message"]
        else:
            self.succeeded += 1

    def _locked(self, path: Path) -> IO[bytes]:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BatchError(f"Another `parley batch` is writing {self._target}.") from None
        return file

    def _index_input(self) -> None:
        self._index.execute("CREATE TABLE lines (id TEXT PRIMARY KEY, done INTEGER DEFAULT 0) WITHOUT ROWID")
        self._index.execute("CREATE TABLE names (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for line in read_lines(self._input):
            self._index.execute("INSERT INTO lines (id) VALUES (?)", (self._unless_repeated(line).id,))
            self.total += 1

    def _unless_repeated(self, line: Line) -> Line:
        """Of the lines that have one `custom_id`, only the first is sent."""
        if line.custom_id is None:
            return line
        name = json.dumps(line.custom_id)
        self._index.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (name, line.number))
        (first,) = self._index.execute("SELECT line FROM names WHERE custom_id = ?", (name,)).fetchone()
        return (
            line
            if first == line.number
            else Line(line.number, line.custom_id, fault=f"Line {first} has this custom_id.")
        )

    def _index_output(self) -> bool:
        """Returns whether it has stale errors: of lines that are to be sent again, or were mended or removed."""
        has_stale_errors = False
        for answer, _ in self._answers():
            if not may_succeed_later(answer) and self._mark_done(answer["id"]):
                self._count(answer)
            elif answer["error"]:
                has_stale_errors = True
            else:
                raise BatchError(
                    f"{self._target} has a result for {answer['custom_id']!r} that answers no line of {self._source}: "
                    "delete that result, or give another file for the results."
                )
        return has_stale_errors

    def _mark_done(self, id: str) -> bool:
        """False if no line is waiting for that answer."""
        return bool(self._index.execute("UPDATE lines SET done = 1 WHERE id = ? AND NOT done", (id,)).rowcount)

    def _answers(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """A last line that a crash has torn is cut off."""
        self._output.seek(0)
        for number, data in enumerate(self._output, 1):
            answer = _answer(data)
            is_last = not data.endswith(b"\n")
            if answer:
                if is_last:
                    self._output.write(b"\n")
                yield answer, data
            elif is_last and _LINE_START.startswith(data.rstrip(b"\0")[: len(_LINE_START)]):
                self._output.truncate(self._output.tell() - len(data))
            elif data.strip():
                raise BatchError(
                    f"Line {number} of {self._target} is not a result of `parley batch`: give another file."
                )

    def _without_stale_errors(self) -> IO[bytes]:
        """A copy, which takes the output's place once it is whole."""
        target = self._target.resolve()
        path = target.with_name(f"{target.name}.partial")
        copy = self._locked(path)
        copy.truncate(0)
        for answer, data in self._answers():
            has_line = self._index.execute("SELECT 1 FROM lines WHERE id = ?", (answer["id"],)).fetchone()
            if has_line and not may_succeed_later(answer):
                copy.write(data)
        copy.flush()
        os.fsync(copy.fileno())
        shutil.copymode(target, path)
        path.replace(target)
        return copy


def _answer(data: bytes) -> dict[str, Any] | None:
    try:
        answer = json.loads(data)
        is_ours = answer["id"].startswith(ID_PREFIX) and {"custom_id", "response", "error"} <= answer.keys()
        return answer if is_ours and (answer["error"] is None or answer["error"]["message"]) else None
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return None
