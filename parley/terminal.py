"""What the commands print. A model's or a server's text must not steer the terminal."""

import json
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", text)  # as JSON spells them, so that stays valid


def write(text: str, file: TextIO | None = None) -> None:
    """A pipe or a file gets the text exactly."""
    file = file or sys.stdout
    file.write(visible(text) if file.isatty() else text)
    file.flush()


def json_line(result: object) -> str:
    return json.dumps(result, ensure_ascii=False) + "\n"


def table(*rows: Sequence[object]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def note(text: str) -> None:
    write(f"{text}\n", sys.stderr)


def complain(problem: object) -> None:
    note(f"parley: {problem}")
