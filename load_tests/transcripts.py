"""What a call centre gets from whole two-channel calls. See docs/performance.md.

The folder has a file for each call, and `turns.tsv` with the columns file, channel, start, end and text.
"""

import argparse
import asyncio
import io
import itertools
import json
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import httpx
import jiwer
import numpy as np
import psutil
import soundfile
from whisper_normalizer.english import EnglishTextNormalizer

from load_tests.cluster import Served, served, small_config
from load_tests.report import conclude, processor
from parley.bench import speech
from parley.bench.recordings import Recording, read_table, word_error_rate

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
PARTS = "accuracy", "numbers", "partials", "hour"
FRAME_SECONDS = 0.02
MAX_MOVE_SECONDS = 0.4
MAX_ADDED_DELAY_SECONDS = 0.1
MAX_ADDED_MIB = 300
UNSURE_BELOW = 0.8
_NUMERAL = re.compile(
    r"\d|\b(zero|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(twen|thir|for|fif)ty|"
    r"(six|seven|eigh|nine)ty|hundred|thousand)\b",
    re.IGNORECASE,
)
normalise = EnglishTextNormalizer()
Checks = dict[str, bool]


def read_sides(folder: Path) -> list[Recording]:
    rows = read_table(folder / "turns.tsv")
    sides = []
    for name, channel in sorted({(row["file"], row["channel"]) for row in rows}):
        samples, rate = soundfile.read(folder / name, dtype="int16")
        text = " ".join(row["text"] for row in rows if (row["file"], row["channel"]) == (name, channel))
        sides.append(Recording(folder / name, text, np.ascontiguousarray(samples[:, int(channel)]), rate))
    return sides


async def upload(url: str, file: IO[bytes], **fields: str) -> dict[str, Any]:
    async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
        reply = await http.post(f"{url}/v1/audio/transcriptions", data={"model": "asr"} | fields, files={"file": file})
    return reply.raise_for_status().json()


async def as_files(url: str, sides: list[Recording], **fields: str) -> list[str]:
    texts = []
    for side in sides:
        file = io.BytesIO()
        soundfile.write(file, side.samples, side.rate, format="WAV")
        texts.append((await upload(url, file, **fields))["text"])
    return texts


async def error_rates(url: str, sides: list[Recording], title: str) -> tuple[float, float]:
    """Of files and of streams."""
    references = [side.text for side in sides]
    files = word_error_rate(references, await as_files(url, sides))
    streams = word_error_rate(references, [each.text for each in await speech.transcribe(url, sides)])
    print(f"{title}: {files:.2f}% of words wrong in files, and {streams:.2f}% in streams", flush=True)
    return files, streams


def confidences(reference: str, words: list[dict[str, Any]]) -> tuple[list[float], list[float]]:
    """Of the right words and of the wrong ones. Numbers are left out, since their spellings differ."""
    said = [(part, word["confidence"]) for word in words for part in normalise(word["word"]).split()]
    said = [(part, confidence) for part, confidence in said if part.isalpha()]
    truth = [part for word in reference.split() for part in normalise(word).split() if part.isalpha()]
    right: list[float] = []
    wrong: list[float] = []
    if said and truth:
        for chunk in jiwer.process_words(" ".join(truth), " ".join(part for part, _ in said)).alignments[0]:
            own = [confidence for _, confidence in said[chunk.hyp_start_idx : chunk.hyp_end_idx]]
            (right if chunk.type == "equal" else wrong).extend(own)
    return right, wrong


async def show_confidence(url: str, sides: list[Recording], recording: bool) -> None:
    right = []
    wrong = []
    for side, heard in zip(sides, await speech.transcribe(url, sides, recording=recording), strict=True):
        own_right, own_wrong = confidences(side.text, [word for final in heard.of("final") for word in final["words"]])
        right += own_right
        wrong += own_wrong
    area = (np.sign(np.subtract.outer(right, wrong)).mean() + 1) / 2
    below = [f"{np.less(each, UNSURE_BELOW).mean():.0%} of {len(each)}" for each in (wrong, right)]
    title = "recordings" if recording else "streams"
    print(f"Confidence in {title}: area {area:.2f}. Below {UNSURE_BELOW}: {below[0]} wrong words, {below[1]} right")


async def accuracy(url: str, sides: list[Recording], release: str | None) -> Checks:
    files, streams = await error_rates(url, sides, "Parley")
    for recording in (True, False):
        await show_confidence(url, sides, recording)
    if not release:
        return {}
    old_files, old_streams = await error_rates(release, sides, "The release")
    return {"files have a fifth fewer": files <= 0.8 * old_files, "streams have no more": streams <= old_streams}


async def numbers(url: str, sides: list[Recording]) -> Checks:
    """Whisper's normaliser says which numbers a side has."""
    found = []
    for side, text in zip(sides, await as_files(url, sides, smart_format="true"), strict=True):
        written = [re.sub(r"\D", "", word) for word in text.split()]
        found += [number in written for number in re.findall(r"\b\d{2,}\b|\b[2-9]\b", normalise(side.text))]
    print(f"{sum(found)} of {len(found)} numbers are in written form")

    spoken = [side for side in sides if _NUMERAL.search(side.text)]
    live = await asyncio.gather(*(paced(url, side, redact="numbers") for side in spoken))
    messages = [message for heard in live for message in heard.messages]
    texts = [json.dumps([each.get("text"), [word["word"] for word in each.get("words", ())]]) for each in messages]
    texts += await as_files(url, spoken, redact="numbers")
    leaks = list(filter(_NUMERAL.search, texts))
    print(f"With redact=numbers, {len(leaks)} of {len(texts)} messages have a numeral", *leaks, sep="\n  ")
    return {"nine in ten numbers are written": sum(found) >= 0.9 * len(found), "no numeral gets out": not leaks}


async def paced(url: str, side: Recording, **query: Any) -> speech.Transcript:
    frames: list[bytes | str] = [*side.frames(FRAME_SECONDS), speech.END]
    return await speech.stream(url, frames, every=FRAME_SECONDS, sample_rate=side.rate, **query)


async def partials(url: str, sides: list[Recording]) -> Checks:
    gaps = []
    for side in sides[:2]:
        changes = [next(same) for _, same in itertools.groupby((await paced(url, side)).timed("partial"), _guess)]
        gaps += [b - a for (one, a), (other, b) in itertools.pairwise(changes) if one["segment"] == other["segment"]]
    median, slow = np.percentile(gaps, [50, 95])
    print(f"A lone caller's text moves after a median {median:.2f} s, and {slow:.2f} s at the 95th of {len(gaps)}")
    return {f"text moves within {MAX_MOVE_SECONDS} s": bool(median <= MAX_MOVE_SECONDS)}


def _guess(timed: tuple[dict[str, Any], float]) -> tuple[int, str]:
    return timed[0]["segment"], timed[0]["text"]


async def hour(server: Served, sides: list[Recording]) -> Checks:
    """The calls, again and again, as one file with both sides."""

    async def delay() -> float:
        return statistics.median(
            arrived - due for due, arrived in speech.after_pauses(await paced(server.url, sides[0]))
        )

    def mib() -> float:
        return (
            sum(process.memory_info().rss for process in server.processes() if psutil.pid_exists(process.pid)) / 2**20
        )

    rate = sides[0].rate
    calls = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in sorted({side.path for side in sides})])
    alone = await delay()
    before = peak = mib()
    with tempfile.TemporaryFile() as file:
        soundfile.write(file, np.resize(calls, (3600 * rate, 2)), rate, format="WAV")
        began = time.monotonic()
        uploading = asyncio.create_task(upload(server.url, file, response_format="diarized_json", smart_format="true"))
        calling = asyncio.create_task(delay())
        while not (await asyncio.wait([uploading], timeout=1))[0]:
            peak = max(peak, await asyncio.to_thread(mib))
        seconds = time.monotonic() - began
    beside = await calling
    print(f"An hour took {seconds:.0f} s and {peak - before:.0f} MiB, for {len(uploading.result()['segments'])} turns")
    print(f"A live caller's finals came {alone:.3f} s after the pause alone, and {beside:.3f} s beside it")
    return {
        f"an hour adds at most {MAX_ADDED_MIB} MiB": peak - before <= MAX_ADDED_MIB,
        "and does not delay a live caller": beside <= alone + MAX_ADDED_DELAY_SECONDS,
    }


async def measure(server: Served, sides: list[Recording], parts: list[str], release: str | None) -> Checks:
    checks: Checks = {}
    if "accuracy" in parts:
        checks |= await accuracy(server.url, sides, release)
    if "numbers" in parts:
        checks |= await numbers(server.url, sides)
    if "partials" in parts:
        checks |= await partials(server.url, sides)
    if "hour" in parts:
        checks |= await hour(server, sides)
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--release", metavar="URL", help="a running server of an earlier release, to compare with")
    options = parser.parse_args()
    print(processor())
    with served(small_config(models={"asr": {"task": "transcribe", "source": PARAKEET}})) as server:
        conclude(asyncio.run(measure(server, read_sides(options.calls), options.parts, options.release)))


if __name__ == "__main__":
    main()
