"""`parley generate`."""

import sys
from dataclasses import asdict
from typing import Any

from parley.client import Client, Message
from parley.commands import CommandError
from parley.terminal import json_line, write


def generate(
    prompt: str,
    max_tokens: int,
    beams: int,
    chat: bool,
    model: str | None,
    url: str | None,
    api_key: str | None,
    as_json: bool,
) -> None:
    prompt = _read_prompt() if prompt == "-" else prompt
    asked: str | list[Message] = [{"role": "user", "content": prompt}] if chat else prompt
    options: dict[str, Any] = {"max_tokens": max_tokens, "model": model, "beam_width": beams}
    if chat:
        options["temperature"] = 0  # as a continuation is; OpenAI's route would sample
    with Client(url, api_key) as client:
        if as_json:
            write(json_line(asdict(client.generate(asked, **options))))
        elif beams > 1:  # their order is known only at the end
            for rank, text in enumerate(client.generate(asked, **options).texts, 1):
                write(f"{rank}. {text.strip()}\n")
        else:
            for piece in client.stream(asked, **options):
                write(piece)
            write("\n")


def _read_prompt() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise CommandError("The prompt on standard input is not UTF-8: save it as that.") from None
