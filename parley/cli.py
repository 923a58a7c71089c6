"""The `parley` command."""

import argparse
import sys
from pathlib import Path

from parley.commands import CommandError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("parley", description="Text generation and streaming speech recognition.")
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser("serve", help="run the server on this machine")
    serve.add_argument("config", nargs="?", type=Path, help="default: ./serve_config.yaml, or else the packaged one")

    transcribe = commands.add_parser("transcribe", help="stream an audio file to a server and print its words")
    transcribe.add_argument("file", type=Path, help="WAV, FLAC, AIFF, Ogg or MP3")
    transcribe.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    transcribe.add_argument("--model", default="asr", help="default: %(default)s")
    transcribe.add_argument("--live", action="store_true", help="send at the pace of speech, and show partials")

    triton = commands.add_parser("import-triton", help="write a configuration from a Triton model repository")
    triton.add_argument("repository", type=Path)
    triton.add_argument("--source", action="append", default=[], metavar="MODEL=SOURCE", help="a hub name or a folder")
    triton.add_argument("-o", "--output", type=Path, help="a new file; default: standard output")
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "serve":
            from parley.commands.serve import serve

            serve(arguments.config)
        elif arguments.command == "import-triton":
            from parley.commands.import_triton import import_triton

            import_triton(arguments.repository, arguments.source, arguments.output)
        else:
            from parley.commands.transcribe import transcribe

            transcribe(arguments.file, arguments.url, arguments.model, arguments.live)
    except CommandError as error:
        sys.exit(f"parley: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
