"""A recording's events in each format of `parley transcribe`, and the file that they go to."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from parley.app.speech import subtitles
from parley.client import Done, Final
from parley.terminal import json_line, write

PIPE = "-"


def stem(name: str) -> str:
    return "stdin" if name == PIPE else Path(name).stem


def suffix(format: str) -> str:
    return ".txt" if format == "text" else f".{format}"


def pieces(name: str, events: Iterator[Final | Done], format: str, labelled: bool = False) -> Iterator[str]:
    """Each as soon as its final has come; JSON's one line at the end."""
    finals = (event for event in events if isinstance(event, Final))
    if format == "json":
        yield from _as_json(name, events)
    elif format == "ctm":
        recording = "_".join(stem(name).split())
        for final in finals:
            for word in final.words:
                times = f"{word.start:.2f} {word.end - word.start:.2f}"
                yield f"{recording} {final.speaker or 1} {times} {word.word} {word.confidence:.2f}\n"
    elif format == "text":
        label = f"{name}: " if labelled else ""
        for final in finals:
            voice = f"Speaker {final.speaker}: " if final.speaker else ""
            yield f"{label}{voice}{final.text}\n"
    elif format == "srt":
        yield from subtitles.srt_pieces(finals)
    else:
        yield from subtitles.vtt_pieces(finals)


def save(pieces: Iterator[str], target: Path | None, only_whole: bool = False) -> None:
    """Piece by piece, so that a late failure loses nothing. With `only_whole`, a part never has the target's name."""
    with _result_file(target, only_whole) if target else nullcontext() as file:
        for piece in pieces:
            with nullcontext() if file else tqdm.external_write_mode():
                write(piece, file)


@contextmanager
def _result_file(target: Path, only_whole: bool) -> Iterator[TextIO]:
    """An earlier result stays until a whole new one takes its place. After a failure, a part stays beside it."""
    replaces = target.is_file()
    if not (replaces or only_whole):
        with target.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        return
    target = target.resolve()  # so that a link to it stays one
    partial = target.with_name(f"{target.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            if replaces:
                shutil.copymode(target, partial)
            yield file
        partial.replace(target)
    finally:
        if partial.is_file() and not partial.stat().st_size:
            partial.unlink()


def _as_json(name: str, events: Iterator[Final | Done]) -> Iterator[str]:
    """After a failure it has what was heard, and no duration."""
    segments = []
    duration = None
    failure = None
    try:
        for event in events:
            if isinstance(event, Final):
                segments.append(asdict(event, dict_factory=_without_absent))
            else:
                duration = event.duration
    except (Exception, KeyboardInterrupt) as error:
        failure = error
    if segments or not failure:
        text = " ".join(segment["text"] for segment in segments)
        yield json_line({"file": name, "text": text, "duration": duration, "segments": segments})
    if failure:
        raise failure


def _without_absent(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None}
