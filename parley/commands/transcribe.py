"""`parley transcribe`."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from tqdm import tqdm

from parley.client import Client, Done, Final, Partial
from parley.client.types import Encoding, usual_rate
from parley.commands import CommandError, audio, transcripts
from parley.commands.folders import transcribe_folder
from parley.commands.hearing import FAILURES, Hearing, complaint, stops_every_file
from parley.commands.transcripts import PIPE
from parley.terminal import complain, note, visible

JOBS = 4  # files of a folder at once, by default
_CLEAR_LINE = "\r\x1b[K"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:.0f} s of audio [{elapsed}<{remaining}]"


def transcribe(
    files: list[str],
    format: str,
    output_dir: Path | None,
    live: bool,
    language: str | None,
    hotwords: str | None,
    speakers: bool,
    numerals: bool | None,
    smart_format: bool | None,
    redact: list[str] | None,
    jobs: int | None,
    model: str | None,
    url: str | None,
    api_key: str | None,
    as_json: bool,
    sample_rate: int | None,
    encoding: Encoding,
    channels: int,
) -> None:
    format = "json" if as_json else format
    folder = _folder_among(files, live, jobs)
    targets = [] if folder else _targets(files, format, output_dir)
    of_pipe = partial(audio.of_pipe, sample_rate or usual_rate(encoding), encoding, channels, language)
    options = {"hotwords": hotwords, "numerals": numerals, "smart_format": smart_format, "redact": redact}
    with Client(url, api_key) as client:
        hearing = Hearing(client, model or client.model("transcribe"), speakers, language, options)
        if folder:
            sys.exit(not transcribe_folder(hearing, folder, format, output_dir, jobs or JOBS))
        failed = False
        for name, target in zip(files, targets, strict=True):
            try:
                _transcribe_one(hearing, name, of_pipe, live, format, target, labelled=len(files) > 1 and not target)
            except FAILURES as error:
                if stops_every_file(error):
                    raise
                complain(complaint(name, error))
                failed = True
    sys.exit(failed)


def _transcribe_one(
    hearing: Hearing,
    name: str,
    of_pipe: Callable[[], audio.Audio],
    live: bool,
    format: str,
    target: Path | None,
    labelled: bool,
) -> None:
    piped = name == PIPE
    is_recording = not (live or piped)
    opened = nullcontext(of_pipe()) if piped else audio.of_file(Path(name), live, hearing.language, hearing.speakers)
    with opened as source:
        if piped and hearing.speakers and source.channels == 1:
            raise CommandError("--speakers: a pipe needs raw samples with a speaker on each channel, and --channels.")
        events = hearing.events(source, is_recording, partials=live or (piped and sys.stderr.isatty()))
        with closing(events), closing(_Progress(name, source, bar=is_recording)) as progress:
            transcripts.save(transcripts.pieces(name, progress.follow(events), format, labelled), target)


def _folder_among(files: list[str], live: bool, jobs: int | None) -> Path | None:
    if not any(name not in (PIPE, "") and Path(name).is_dir() for name in files):
        if jobs:
            raise CommandError("--jobs is for a folder.")
        return None
    if len(files) > 1 or live:
        raise CommandError("Give a folder by itself, with no other recording and without --live.")
    return Path(files[0])


def _targets(files: list[str], format: str, folder: Path | None) -> list[Path | None]:
    if folder is None:
        if len(files) > 1 and format in ("srt", "vtt"):
            raise CommandError("Subtitles of several recordings need a file each: give --output-dir.")
        return [None] * len(files)
    targets: list[Path | None] = []
    for name in files:
        target = folder / f"{transcripts.stem(name)}{transcripts.suffix(format)}"
        if target in targets:
            raise CommandError(f"Two recordings would both be written to {target}: transcribe them apart.")
        targets.append(target)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"--output-dir: {folder}: {error.strerror}.") from None
    return targets


class _Progress:
    """On standard error: a bar for a file, or the latest partial."""

    def __init__(self, name: str, source: audio.Audio, bar: bool) -> None:
        self._source = source
        self._showing_partial = False
        shown = bar and sys.stderr.isatty()
        self._bar = tqdm(desc=visible(Path(name).name), total=1.0, bar_format=_BAR, leave=False, disable=not shown)

    def follow(self, events: Iterator[Partial | Final | Done]) -> Iterator[Final | Done]:
        for event in events:
            self._show_partial(event.text if isinstance(event, Partial) else "")
            if isinstance(event, Final):
                self._bar.total = max(self._source.seconds or 1, event.end)
                self._bar.update(event.end - self._bar.n)
            if not isinstance(event, Partial):
                yield event

    def close(self) -> None:
        self._show_partial("")
        self._bar.close()

    def _show_partial(self, text: str) -> None:
        """On a terminal it replaces the last one, and an empty text clears the line."""
        if not sys.stderr.isatty():
            if text:
                note(f"… {text}")
        elif text or self._showing_partial:
            tail = visible(text)[3 - shutil.get_terminal_size().columns :]
            line = f"… {tail}" if tail else ""
            print(f"{_CLEAR_LINE}{line}", end="", file=sys.stderr, flush=True)
        self._showing_partial = bool(text)
