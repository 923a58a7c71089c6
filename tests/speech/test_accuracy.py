"""Word error rates through the websocket, on real speech. They run if PARLEY_SPEECH names the folder."""

import statistics

import pytest

from load_tests.speech import END, read_table, stream, transcribe, word_error_rate
from tests.support.local import LocalServer, assert_at_rest
from tests.support.models import PARAKEET, WAV2VEC2, folder, real_speech

# Plain transformers in bfloat16, cut at Silero's pauses of 500 ms, and how far Parley may be above that.
PLAIN = {
    PARAKEET: {"clean": 1.57, "other": 4.43, "long": 3.41},
    WAV2VEC2: {"clean": 3.49, "other": 14.43, "long": 4.55},
}
MARGIN = {"clean": 0.5, "other": 1.0, "long": 1.0}


@pytest.fixture(scope="module", params=PLAIN)
def speech_only(request):
    real_speech("long")
    with LocalServer({"models": {"asr": {"task": "transcribe", "source": str(folder(request.param))}}}) as server:
        yield server, request.param
        assert_at_rest(server.url)


@pytest.mark.parametrize("subset", MARGIN)
async def test_word_error_rate(speech_only, subset):
    (server, source), recordings = speech_only, real_speech(subset)
    transcripts = await transcribe(server.url, recordings)
    rate = word_error_rate((each.text for each in recordings), (each.text for each in transcripts))
    print(f"{source} on {subset}: {rate:.2f}%")
    assert rate <= PLAIN[source][subset] + MARGIN[subset]


async def test_word_times_are_near_an_aligners(speech_only):
    recording = real_speech("spontaneous")[0]
    aligned = [row for row in read_table(recording.path.parent / "words.tsv") if row["file"] == recording.path.name]
    transcript = await stream(speech_only[0].url, [*recording.frames(), END], sample_rate=recording.rate)
    errors = [
        min(distances)
        for final in transcript.of("final")
        for word in final["words"]
        if (
            distances := [
                abs(float(row["start"]) - word["start"]) for row in aligned if row["word"] == word["word"].upper()
            ]
        )
    ]
    assert len(errors) > 30 and statistics.median(errors) < 0.15
