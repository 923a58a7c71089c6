"""`parley transcribe FOLDER`: every recording below it that has no result yet, several at a time."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from parley.client import ClientError, Done, Final, Partial
from parley.commands import CommandError, audio, transcripts
from parley.commands.hearing import FAILURES, Event, Hearing, complaint, stops_every_file
from parley.terminal import complain, note

BACKOFF_SECONDS = 0.5, 1, 2, 4, 8, *[15] * 40
_AUDIO = "aac aif aifc aiff amr au caf flac m4a m4b mka mp2 mp3 mpga oga ogg opus sph w64 wav wave weba wma"
_VIDEO = "3gp avi m4v mkv mov mp4 mpeg mpg webm wmv"
SUFFIXES = frozenset(f".{name}" for name in f"{_AUDIO} {_VIDEO}".split())


class _Task(NamedTuple):
    recording: Path
    target: Path


def transcribe_folder(hearing: Hearing, folder: Path, format: str, output_dir: Path | None, jobs: int) -> bool:
    """Whether all went well."""
    problems: list[str] = []
    tasks = list(_tasks(folder, output_dir or folder, transcripts.suffix(format), problems))
    if not (tasks or problems):
        raise CommandError(f"{folder} has no recordings: no file below it ends in .wav, .mp3, .flac or the like.")
    waiting = [task for task in tasks if not task.target.exists()]
    done = 0
    stopping = threading.Event()
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(_run, hearing, task, format, stopping): task for task in waiting}
        bar = tqdm(as_completed(futures), total=len(futures), unit="file", leave=False, disable=not sys.stderr.isatty())
        for future in bar:
            try:
                future.result()
                done += 1
            except FAILURES as error:
                if stops_every_file(error):
                    raise
                problems.append(complaint(str(futures[future].recording), error))
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
        for problem in sorted(problems):
            complain(problem)
        note(f"{done} transcribed, {len(tasks) - len(waiting)} already done, {len(problems)} failed.")
    return not problems


def _tasks(folder: Path, output: Path, suffix: str, problems: list[str]) -> Iterator[_Task]:
    """Hidden files and folders are passed over, since macOS leaves a `._call.wav` beside each `call.wav`."""
    for place, folders, names in os.walk(folder, onerror=lambda error: problems.append(complaint("", error))):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(place, name) for name in sorted(names) if not name.startswith("."))
        recordings = [path for path in paths if path.suffix.lower() in SUFFIXES]
        stems = Counter(path.stem.casefold() for path in recordings)
        for path in recordings:
            name = path.stem if stems[path.stem.casefold()] == 1 else path.name
            yield _Task(path, output / Path(place).relative_to(folder) / f"{name}{suffix}")


def _run(hearing: Hearing, task: _Task, format: str, stopping: threading.Event) -> None:
    """It waits for room on the server, which the folder's own jobs may have filled."""
    for seconds in (*BACKOFF_SECONDS, None):
        try:
            return _transcribe(hearing, task, format, stopping)
        except ClientError as error:
            if error.code != "overloaded" or seconds is None or stopping.wait(seconds):
                raise
    return None


def _transcribe(hearing: Hearing, task: _Task, format: str, stopping: threading.Event) -> None:
    with (
        audio.of_file(task.recording, False, hearing.language, hearing.speakers) as source,
        closing(hearing.events(source, recording=True)) as events,
    ):
        task.target.parent.mkdir(parents=True, exist_ok=True)
        pieces = transcripts.pieces(str(task.recording), _until(stopping, events), format)
        transcripts.save(pieces, task.target, only_whole=True)


def _until(stopping: threading.Event, events: Iterator[Event]) -> Iterator[Final | Done]:
    for event in events:
        if stopping.is_set():
            raise CancelledError
        if not isinstance(event, Partial):
            yield event
