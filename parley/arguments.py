"""What the `parley` command takes. It imports little, so that `--help` is quick."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from parley.terminal import complain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}: see `{self.prog} --help`.")
        self.exit(2)


def parser() -> argparse.ArgumentParser:
    top = _Parser("parley", description="Text generation, streaming speech recognition and text to speech.")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        ("serve", _serve, "run the server on this machine"),
        ("reload", _reload, "apply a changed configuration to the running `parley serve`"),
        ("generate", _generate, "continue a prompt, or answer it"),
        ("transcribe", _transcribe, "print the words of audio files, a folder or a pipe"),
        ("speak", _speak, "read a text aloud, into a file or a pipe"),
        ("batch", _batch, "answer a file of requests in OpenAI's batch format"),
        ("status", _server, "show a server's workers and their load"),
        ("check", _check, "check a configuration without starting it"),
        ("bench", _bench, "measure a running server"),
        ("import-triton", _import_triton, "write a configuration from a Triton model repository"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return top


def _serve(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "config",
        nargs="?",
        type=Path,
        metavar="CONFIG",
        help="a Serve configuration, or only its `args`; default: the packaged serve_config.yaml",
    )
    add("--llm", metavar="SOURCE", help="the text model: a hub name or a folder")
    add("--asr", metavar="SOURCE", help="the speech model: a hub name or a folder")
    add(
        "--only", action="append", metavar="MODEL", help="serve just this one, such as llm, asr or tts; may be repeated"
    )
    add("--host", help="for HTTP and gRPC; beyond loopback it needs PARLEY_API_KEYS")
    add("--port", type=_whole(65534), help="for HTTP; gRPC takes the next one, unless CONFIG gives it its own")


def _reload(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("config", nargs="?", type=Path, metavar="CONFIG", help="default: the file that it serves now, read again")
    add("--port", type=_whole(65535), help="the server's HTTP port, if several run")


def _generate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("prompt", metavar="PROMPT", help="- reads it from standard input")
    add("--max-tokens", type=_whole(), metavar="N", help="default: the whole answer with --chat and one beam, else 128")
    add("--beams", type=_whole(), default=1, metavar="N", help="search, and print the N best")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add("--model", help="default: the server's text model")
    _server(command)


def _transcribe(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="in any common format, or a folder of them; - reads live audio from a pipe",
    )
    add("--format", choices=["text", "json", "srt", "vtt", "ctm"], default="text", help="default: %(default)s")
    add("--output-dir", type=Path, metavar="FOLDER", help="write a file for each recording there")
    add("--live", action="store_true", help="send at the pace of speech, and show partials")
    add("--language", help="a code such as en; default: the model finds it")
    add("--hotwords", metavar="PHRASES", help="names and terms to listen for, with commas between them")
    add("--speakers", action="store_true", help="hear each channel apart, and say who spoke")
    add("--smart-format", action="store_true", default=None, help="write numbers, amounts and dates as people do")
    add("--numerals", action="store_true", default=None, help="the same, and numbers under ten as digits too")
    add("--redact", action="append", metavar="KINDS", help="leave out numbers, pci or ssn")
    add("--jobs", type=_whole(64), metavar="N", help="a folder's files at once; default: 4")
    add("--model", help="default: the server's speech model")
    _server(command)
    add = command.add_argument_group("raw samples in a pipe").add_argument
    add("--sample-rate", type=_whole(), metavar="HZ", help="default: 16000, or 8000 for mulaw and alaw")
    add(
        "--encoding",
        choices=["pcm_s16le", "pcm_f32le", "mulaw", "alaw"],
        default="pcm_s16le",
        help="default: %(default)s",
    )
    add("--channels", type=_whole(), default=1, metavar="N", help="default: %(default)s")


def _speak(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    either = command.add_mutually_exclusive_group(required=True).add_argument
    either("text", nargs="?", metavar="TEXT", help="- reads it from standard input")
    either("--voices", dest="list_voices", action="store_true", help="list the server's voices")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output, as the audio is made")
    add("--format", choices=["wav", "mp3", "opus", "aac", "flac", "pcm"], help="default: by FILE's ending, or wav")
    add("--voice", help="default: the model's first")
    add("--speed", type=float, default=1, help="from 0.25 to 4; default: %(default)s")
    add("--sample-rate", type=_whole(), metavar="HZ", help="default: 24000")
    add("--model", help="default: the server's voice model")
    _server(command)


def _batch(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("source", type=Path, metavar="IN", help="a request on each line")
    add("target", type=Path, metavar="OUT", help="a result on each line; a rerun adds those that it lacks")
    add("--jobs", type=_whole(4096), metavar="N", help="requests at once; default: 32 a CPU worker, 192 a GPU worker")
    _server(command)


def _check(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", type=Path, metavar="CONFIG")
    _json(command)


def _bench(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--only", choices=["text", "speech", "conversations"], help="default: text, and speech if there are recordings"
    )
    _server(command)
    add = command.add_argument_group("text").add_argument
    add("--clients", type=_whole(), nargs="+", default=[1, 4, 16], metavar="N", help="at once; default: 1 4 16")
    add("--prompt-tokens", type=_whole(), default=64, metavar="N", help="default: %(default)s")
    add("--max-tokens", type=_whole(), default=64, metavar="N", help="default: %(default)s")
    add("--plot", type=Path, default=Path("parley-bench.png"), metavar="FILE", help="default: %(default)s")
    add("--text-model", metavar="NAME", help="default: the server's")
    add = command.add_argument_group("speech").add_argument
    add("--recordings", type=Path, metavar="FOLDER", help="with a transcripts.tsv that has the columns file and text")
    add(
        "--streams", type=_whole(), default=4, metavar="N", help="live streams in the first trial; default: %(default)s"
    )
    add("--seconds", type=_whole(), default=30, metavar="N", help="of each trial; default: %(default)s")
    add("--speech-model", metavar="NAME", help="default: the server's")
    add = command.add_argument_group("conversations, in which each of the recordings is a turn").add_argument
    add("--conversations", type=_whole(), nargs="+", default=[1, 2, 4, 8], metavar="N", help="default: 1 2 4 8")


def _import_triton(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("repository", type=Path)
    add("--source", dest="sources", action="append", default=[], metavar="MODEL=SOURCE", help="a hub name or a folder")
    add("-o", "--output", type=Path, help="a new file; default: standard output")


def _server(command: argparse.ArgumentParser) -> None:
    command.add_argument("--url", help="default: PARLEY_URL, or else http://127.0.0.1:8000")
    command.add_argument("--api-key", metavar="KEY", help="default: PARLEY_API_KEY")
    _json(command)


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", dest="as_json", action="store_true", help="print the result as JSON")


def _whole(maximum: float = math.inf) -> Callable[[str], int]:
    """The type of an argument that is a whole number from 1 up."""

    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= maximum):
            limit = f"to {maximum}" if math.isfinite(maximum) else "up"
            raise argparse.ArgumentTypeError(f"should be a whole number from 1 {limit}, not {text!r}")
        return int(text)

    return read
