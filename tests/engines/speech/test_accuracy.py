"""Word error rates through the websocket, on real speech. They run if PARLEY_SPEECH names the folder."""

import difflib
import statistics
from dataclasses import replace

import numpy as np
import pytest
from whisper_normalizer.english import EnglishTextNormalizer

from parley.bench.recordings import read_table, word_error_rate
from parley.bench.speech import END, stream, transcribe
from parley.engines.speech.streaming.audio import G711
from tests.support import agents
from tests.support.local import LocalServer, assert_at_rest
from tests.support.models import PARAKEET, ROOT, WAV2VEC2, WHISPER, folder, real_speech

# The plain models, by other programs, and how far Parley may be above that.
SETS = "clean", "other", "long", "spontaneous", "accent", "phone", "russian"
PLAIN = {
    PARAKEET: dict(zip(SETS, (1.57, 4.43, 3.41, 3.3, 12.0, 9.3, 2.7), strict=True)),
    WAV2VEC2: dict(zip(SETS, (3.49, 14.43, 4.55, 36.9, 31.1, 44.2), strict=False)),
    WHISPER: dict(zip(SETS, (4.24, 9.51, 4.36), strict=False)),
}
MARGIN = {"spontaneous": 1.5, "russian": 1.5}
MAX_PHONE_RATE = 6
thorough = pytest.mark.thorough
normalise = EnglishTextNormalizer()


@pytest.fixture(scope="module")
def hearing():
    """One server at a time, for whichever model is asked for."""
    real_speech("long")
    servers = {}

    def close():
        for server in servers.values():
            assert_at_rest(server.url)
            server.__exit__()
        servers.clear()

    def url(source):
        if source not in servers:
            close()
            asr = {"task": "transcribe", "source": str(folder(source)), "aliases": ["nova-3", "nova-3-general"]}
            servers[source] = LocalServer({"models": {"asr": asr}}).__enter__()
        return servers[source].url

    yield url
    close()


def rate_of(recordings, transcripts):
    return word_error_rate((each.text for each in recordings), (each.text for each in transcripts))


async def test_short_telephone_turns_alone_and_as_one_call(hearing):
    url, turns = hearing(PARAKEET), real_speech("phone")
    alone = await transcribe(url, turns)
    call = np.concatenate([np.pad(turn.samples, (0, 8000)) for turn in turns]) / 32768
    order = np.argsort(levels := G711["mulaw"], kind="stable")
    mulaw = order[np.searchsorted((levels[order][1:] + levels[order][:-1]) / 2, call)].astype(np.uint8)
    joined = await stream(url, [mulaw.tobytes(), END], encoding="mulaw", sample_rate=8000)
    rates = rate_of(turns, alone), word_error_rate([" ".join(turn.text for turn in turns)], [joined.text])
    print(f"phone: {rates[0]:.2f}%, and {rates[1]:.2f}% as one call")
    assert max(rates) <= MAX_PHONE_RATE and len(joined.of("final")) >= len(turns)
    assert all(each.text and each.text.isascii() for each in (*alone, joined))


async def test_a_recording_that_changes_its_language_loses_neither(hearing):
    turns = [real_speech(subset)[number] for number in (0, 1) for subset in ("clean", "russian")]
    audio = np.concatenate([np.pad(turn.samples, 8000) for turn in turns]).tobytes()
    for recording in (True, False):
        heard = await stream(hearing(PARAKEET), [audio, END], recording=recording)
        assert word_error_rate([" ".join(turn.text for turn in turns)], [heard.text]) < 10, heard.text


async def test_speech_that_is_cut_at_both_ends_is_heard(hearing):
    whole = [each for each in real_speech("clean") if each.seconds > 6]
    pieces = [replace(each, samples=each.samples[2 * each.rate : 5 * each.rate]) for each in whole]
    heard = [normalise(each.text).split() for each in await transcribe(hearing(PARAKEET), pieces)]
    empty = sum(len(words) < 3 for words in heard)
    # A word at either end may be half of one.
    wrong = sum(
        word not in normalise(own.text) for own, words in zip(whole, heard, strict=True) for word in words[1:-1]
    )
    print(f"Of {len(pieces)} pieces, {empty} are nearly empty; {wrong} of {sum(map(len, heard))} words were not said")
    assert empty <= len(pieces) / 10 and wrong <= 0.04 * sum(map(len, heard))


async def test_speech_that_stops_abruptly_keeps_its_last_word(hearing):
    whole = real_speech("spontaneous")[0]
    aligned = [row for row in read_table(whole.path.parent / "words.tsv") if row["file"] == whole.path.name]
    last_words = aligned[4:17]
    pieces = [replace(whole, samples=whole.samples[: int(float(row["end"]) * whole.rate)]) for row in last_words]
    heard = [each.text.upper().split() for each in await transcribe(hearing(PARAKEET), pieces)]
    endings = [[word.strip(".,?") for word in words[-2:]] for words in heard]
    lost = sum(row["word"] not in ending for row, ending in zip(last_words, endings, strict=True))
    added = sum(row["word"] == ending[0] for row, ending in zip(last_words, endings, strict=True))
    print(f"Of {len(pieces)} pieces, {lost} lost their last word, and {added} got one more")
    assert lost <= 2 and added <= 3


@thorough
async def test_cuts_for_length_lose_little(hearing):
    (long,) = real_speech("long")
    frames = [part.tobytes() for part in np.array_split(long.samples, 20)]
    heard = await stream(hearing(PARAKEET), [*frames, END], endpointing_ms=20000, partials="false")
    rate = word_error_rate([long.text], [heard.text])
    print(f"long, cut only for length into {len(heard.of('final'))} segments: {rate:.2f}%")
    assert rate <= PLAIN[PARAKEET]["long"] + 1


@thorough
async def test_a_hotword_is_always_right_and_unrelated_ones_cost_little(hearing):
    url, clean = hearing(PARAKEET), real_speech("clean")
    greetings = [turn for turn in real_speech("phone") if "national bank" in turn.text]
    assert all("Harper Valley" in each.text for each in await transcribe(url, greetings, hotwords="Harper Valley"))
    prompted = await transcribe(url, greetings, prompt="A customer is calling Harper Valley.")
    assert all("Harper Valley" in each.text for each in prompted)
    names = (ROOT / "tests/engines/speech/hotwords.txt").read_text().splitlines()
    without, with_ = [rate_of(clean, await transcribe(url, clean, hotwords=each)) for each in ("", ",".join(names))]
    print(f"clean: {without:.2f}%, and {with_:.2f}% with {len(names)} hotwords")
    assert len(names) == 100 and with_ <= without + 0.2


@thorough
@pytest.mark.parametrize("through", [agents.through_livekit, agents.through_pipecat])
async def test_voice_agents_lose_little(hearing, through):
    (long,) = real_speech("long")
    rate = word_error_rate([long.text], [await through(hearing(PARAKEET), long)])
    print(f"long, {through.__name__}: {rate:.2f}%")
    assert rate <= PLAIN[PARAKEET]["long"] + 1


def cases():
    for source, rates in PLAIN.items():
        for subset in ("times", *rates):
            usual = subset == "times" or (source, subset) in [(PARAKEET, "long"), (PARAKEET, "russian")]
            yield pytest.param(source, subset, marks=() if usual else thorough)


@pytest.mark.parametrize(("source", "subset"), list(cases()))
async def test_accuracy(hearing, source, subset):
    if subset == "times":
        error = await word_start_error(hearing(source))
        print(f"{source}: word starts are a median {1000 * error:.0f} ms off")
        assert error <= (0.15 if source == WHISPER else 0.1)
        return
    recordings = real_speech(subset)
    rate = rate_of(recordings, await transcribe(hearing(source), recordings))
    print(f"{source} on {subset}: {rate:.2f}%")
    assert rate <= PLAIN[source][subset] + (0.7 if source == WHISPER else MARGIN.get(subset, 0.5))


async def word_start_error(url):
    recordings, errors = real_speech("spontaneous"), []
    aligned = read_table(recordings[0].path.parent / "words.tsv")
    for recording, transcript in zip(recordings, await transcribe(url, recordings), strict=True):
        theirs = [row for row in aligned if row["file"] == recording.path.name]
        ours = [word for final in transcript.of("final") for word in final["words"]]
        spellings = [row["word"] for row in theirs], [word["word"].upper().strip(".,?") for word in ours]
        for first, second, size in difflib.SequenceMatcher(None, *spellings, autojunk=False).get_matching_blocks():
            errors += [abs(float(theirs[first + i]["start"]) - ours[second + i]["start"]) for i in range(size)]
    assert len(errors) > 60
    return statistics.median(errors)
