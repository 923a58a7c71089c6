"""Lattices and their word ids, down to Kaldi's own tools."""

import asyncio
import re
import secrets
import subprocess
from types import SimpleNamespace

import jiwer
import pytest
import soxr
import tritonclient.grpc as grpc
from hypothesis import given
from hypothesis import strategies as st

from load_tests.cluster import eventually
from load_tests.triton import chunks, output
from parley.app.api.triton.kaldi import lattice, symbols
from parley.app.api.triton.kaldi.chunks import bare_words
from parley.app.api.triton.kaldi.symbols import Lexicon, Symbols, read_words
from parley.app.api.triton.kaldi.word_file import WordFile
from parley.app.speech.wording.bare import bare
from parley.deployments.directory.words import WordStore
from parley.engines.speech.types import Alternative, Word
from parley.engines.types import SetupError
from tests.app.api.triton.support import Stream, best_path, read_lattice, symbol_table
from tests.support.local import LocalServer, open_directory
from tests.support.models import CLIPS, PARAKEET, folder, real_speech
from tests.support.programs import program


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        *[("Hello,", "hello"), ("«Привет!»", "привет"), ("Don’t", "don't"), ("well-known.", "well-known"), ("—", "")],
        *[("3.5%,", "3.5%"), ("$20", "$20"), ("U.S.", "us"), ("¿Qué?", "qué"), ("हिन्दी।", "हिन्दी"), ("a\u00a0b", "ab")],
        *[
            ("-5,", "-5"),
            ("(.5)", ".5"),
            ("-.5.", "-.5"),
            ("-$5", "-$5"),
            ("%", "%"),
            ("%5", "%5"),
            ("5%-10%", "5%-10%"),
        ],
        *[
            ("...5", "5"),
            ("--5", "5"),
            ("5.", "5"),
            ("-so", "so"),
            ("-", ""),
            ("AT&T", "at&t"),
            ("1,000.50", "1,000.50"),
        ],
    ],
)
def test_words_are_bare_and_lower_case_in_any_script(word, expected):
    assert bare(word) == expected


spellings = st.sampled_from(["a", "A.", "b", "c", "-"])
alternatives = st.builds(Alternative, st.integers(1, 3), st.lists(spellings, max_size=3).map(tuple), st.floats(-3, 8))


@given(
    st.lists(st.tuples(spellings, st.floats(0, 0.5), st.floats(0, 1), st.lists(alternatives, max_size=3)), max_size=8)
)
def test_the_best_path_is_the_text_whatever_the_alternatives(drawn):
    words, now = [], 0.0
    for index, (text, length, confidence, own) in enumerate(drawn):
        fitting = tuple(alternative for alternative in own if index + alternative.replaces <= len(drawn))
        words.append(Word(text, now, now := now + length, confidence, fitting))
    ids = {"a": 1, "b": 2, "c": 3}
    path = best_path(read_lattice(lattice.write(bare_words(words), now, ids)))
    assert path == [ids[bare(word.word)] for word in words if bare(word.word)]


@pytest.fixture
def shared(monkeypatch, tmp_path):
    monkeypatch.setenv("PARLEY_WORDS_DIR", str(tmp_path / "words"))
    store = WordStore()

    async def enter(*arguments):
        return store.enter(*arguments)

    async def read(table):
        return store.read(table)

    return SimpleNamespace(enter=enter, read=read)


async def test_ingresses_agree_on_ids_that_collide(shared, monkeypatch):
    monkeypatch.setattr(symbols, "HASHED", range(10, 60))
    words, (one, other) = {f"w{n}" for n in range(40)}, (Symbols("asr", Lexicon(None), shared) for _ in range(2))
    first, second = await asyncio.gather(one.ids(set(sorted(words)[:25]), set()), other.ids(words, set()))
    assert first.items() <= second.items() and len(set(second.values())) == 40
    assert {f"{word} {id}" for word, id in second.items()} <= set((await one.table()).splitlines())


async def test_a_full_table_drops_alternatives_first_and_then_says_unk(shared, monkeypatch):
    monkeypatch.setattr(symbols, "MAX_NEW_WORDS", 2)
    table = Symbols("asr", Lexicon(None), shared)
    assert (await table.ids({"a"}, {"x"})).keys() == {"a"}
    await table.ids({"b"}, set())
    assert f"<unk> {(await table.ids({'c'}, set()))['c']}\n" in await table.table()


def test_a_stored_lattice_has_its_words_after_a_restart_on_any_node(tiny_server, monkeypatch, tmp_path):
    def table(url, key):
        reply = tiny_server.http.get(f"{url}/v2/models/asr/words.txt", headers={"Authorization": f"Bearer {key}"})
        return {int(number): word for word, number in map(str.split, reply.raise_for_status().text.splitlines())}

    mine, theirs = keys = [secrets.token_hex(16) for _ in range(2)]
    monkeypatch.setenv("PARLEY_WORDS_DIR", str(tmp_path / "node"))
    with (
        tiny_server.ingress(api_keys=keys) as url,
        Stream(tiny_server.grpc_of[url], authorization=f"Bearer {mine}") as stream,
    ):
        stream.send(*chunks(grpc, CLIPS["train"].samples, 1, ("TEXT", "RAW_LATTICE"), ("CTM",)))
        (result,) = stream.finish()
        before = table(url, mine)
    (file,) = (tmp_path / "node").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    file.write_bytes(file.read_bytes() + b"\n\xd0")  # as a crash may leave it

    monkeypatch.setattr(tiny_server, "directory", open_directory())
    with tiny_server.ingress(api_keys=keys):
        monkeypatch.setenv("PARLEY_WORDS_DIR", str(tmp_path / "another node"))
        with tiny_server.ingress(api_keys=keys) as url:
            eventually(lambda: len(tiny_server.directory._heartbeats) == 3)
            after = table(url, mine)
            assert set(table(url, theirs).values()) == {"<eps>", "<unk>"}
    path = best_path(read_lattice(output(result, "RAW_LATTICE")))
    assert after == before and [after[word] for word in path] == output(result, "TEXT").decode().split() != []


async def test_words_that_could_not_be_saved_cost_no_result_and_are_saved_later(shared, tmp_path, caplog):
    (tmp_path / "words").touch()  # in the way of the folder
    table = Symbols("asr", Lexicon(None), shared)
    ids = await table.ids({"a"}, set())
    assert "cannot be saved" in caplog.text
    (tmp_path / "words").unlink()
    ids |= await table.ids({"b"}, set())
    assert WordFile("asr").read() == ids


@pytest.mark.parametrize(("text", "cause"), [(b"a 1\nb\n", "line 2"), (b"a 1\nb 1", "repeats"), (b"\xe9 1", "UTF-8")])
def test_a_bad_symbol_table_names_its_fault(tmp_path, text, cause):
    (tmp_path / "words.txt").write_bytes(text)
    with pytest.raises(SetupError, match=cause):
        read_words(str(tmp_path / "words.txt"))


@pytest.fixture(scope="module")
def parakeet():
    asr = {"task": "transcribe", "source": str(folder(PARAKEET)), "aliases": ["kaldi_online"]}
    with LocalServer({"models": {"asr": asr}}) as server:
        yield server


def hear(address, recordings):
    with Stream(address) as stream:
        for number, samples in enumerate(recordings, 1):
            stream.send(*chunks(grpc, samples, number, ("TEXT", "RAW_LATTICE"), ("CTM",)))
        results = sorted(stream.finish(), key=lambda result: int(result.get_response().id.split("_")[0]))
    return [output(each, "TEXT").decode().split() for each in results], [
        output(each, "RAW_LATTICE") for each in results
    ]


def kaldi(tool, *arguments):
    return subprocess.run([program(tool), *arguments], capture_output=True, text=True, check=True)


def archive(path, lattices):
    path.write_bytes(b"".join(b"u%d %s" % pair for pair in enumerate(lattices)))
    return f"ark:{path}"


@pytest.mark.parametrize("which", ["server", "parakeet"])
def test_kaldis_tools_read_the_lattices(request, which, tmp_path):
    server = request.getfixturevalue(which)
    texts, lattices = hear(server.grpc, [CLIPS["harbour"].samples, CLIPS["train"].samples[:0]])
    table, stored = symbol_table(server), archive(tmp_path / "lattices", lattices)
    assert any(len(arcs) > 1 for arcs in read_lattice(lattices[0]))
    assert {arc[0] for arcs in read_lattice(lattices[0]) for arc in arcs} <= table.keys()
    best = kaldi("lattice-best-path", stored, "ark,t:-").stdout.splitlines()
    assert [[table[int(id)] for id in line.split()[1:]] for line in best] == texts
    timed = kaldi("lattice-to-ctm-conf", "--decode-mbr=false", "--frame-shift=0.03", stored, "-").stdout.splitlines()
    assert len(timed) == len(texts[0]) and float(timed[-1].split()[2]) < CLIPS["harbour"].seconds


@pytest.mark.thorough
@pytest.mark.parametrize("which", ["server", "parakeet"])
def test_a_lattice_holds_better_paths_than_its_best(request, which, tmp_path):
    recordings, server = real_speech("other"), request.getfixturevalue(which)
    texts, lattices = hear(server.grpc, [each.samples for each in recordings])
    truths, ids = [each.text.lower().split() for each in recordings], {w: id for id, w in symbol_table(server).items()}
    lines = [f"u{n} {' '.join(str(ids.get(word, 1)) for word in truth)}\n" for n, truth in enumerate(truths)]
    (tmp_path / "truth").write_text("".join(lines))
    log = kaldi(
        "lattice-oracle", archive(tmp_path / "lattices", lattices), f"ark:{tmp_path / 'truth'}", "ark:/dev/null"
    )
    oracle = float(re.search(r"Overall %WER ([\d.]+)", log.stderr)[1])
    best = 100 * jiwer.wer(list(map(" ".join, truths)), list(map(" ".join, texts)))
    print(f"{which}: TEXT {best:.2f}, best-matching path {oracle:.2f}")
    assert oracle < 0.9 * best


def test_russian_at_8_khz(parakeet):
    recordings = real_speech("russian")
    with parakeet.ingress(models={"asr": parakeet.args["models"]["asr"] | {"sample_rate": 8000}}) as url:
        texts, _ = hear(parakeet.grpc_of[url], [soxr.resample(each.samples, each.rate, 8000) for each in recordings])
    said = [" ".join(words).replace("ё", "е") for words in texts]
    wrong = 100 * jiwer.wer([" ".join(map(bare, each.text.split())).replace("ё", "е") for each in recordings], said)
    print(f"russian at 8 kHz: {wrong:.1f}")
    assert wrong <= 8 and re.fullmatch(r"[а-я -]+", " ".join(said))
