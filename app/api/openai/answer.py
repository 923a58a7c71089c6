"""Sorts a chat reply into reasoning, content and tool calls, with the same result however it arrives in pieces."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from parley.app.api.openai import call_forms
from parley.app.api.openai.call_forms import LLAMA, MISTRAL, OPENINGS, PHI, Call
from parley.app.api.openai.tools import ToolPolicy
from parley.engines.text.types import FinishReason

THINK = "<think>"
END_THINK = "</think>"
# gpt-oss writes messages, each with a header that names its channel.
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END_MESSAGE = "<|end|>"
RECIPIENT = "to=functions."
# Some tokenizers mark these as special, and the engine would otherwise drop them.
MARKERS = (THINK, END_THINK, CHANNEL, MESSAGE, END_MESSAGE, "<|start|>", "<|constrain|>")

MAX_HEAD_CHARACTERS = 512  # in which a call without a marker must name its function
MIN_CUT_MARKER = 3  # characters at a cut reply's end, from which they are taken for the start of a call


class _Section(Enum):
    START = auto()
    HEADER = auto()
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


@dataclass(slots=True)
class Piece:
    """What one more stretch of text adds to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    malformed: bool = False  # the model began a call, and what it wrote is none
    before_fault: list[Call] = field(default_factory=list)  # the whole calls that came before that one


class AnswerReader:
    def __init__(self, policy: ToolPolicy, thinking: bool, guided: bool) -> None:
        """`thinking` says that the prompt opened a `<think>` block. A guided reply has no room for one."""
        self._policy = policy
        self._unread = ""
        self._section = _Section.REASONING if thinking else _Section.START
        if guided:
            self._section = _Section.CALLS if policy.guide else _Section.CONTENT
            self._unread = MISTRAL if policy.guide else ""  # a forced list of calls is in that form
        self._trims = self._section is _Section.REASONING  # the white space after a marker belongs to it
        self._in_channels = False
        self._call_markers = OPENINGS if policy.recognised and not guided else ()
        self._headers = (CHANNEL, RECIPIENT, *(f"to={name}" for name in policy.schemas))
        self._has_content = False
        self._new = 0  # characters since the begun reply. What is unread always ends with the last of them
        self._check_from = 0  # the length of the calls at which they are next read, before their end

    @property
    def in_calls(self) -> bool:
        return self._section is _Section.CALLS

    def skip(self, begun: str) -> None:
        """Reads the start of a reply that the client wrote itself, and whose text it does not want back."""
        self.read(begun)
        self._new = 0

    def read(self, text: str, finish: FinishReason | None = None) -> Piece:
        self._unread += text
        self._new += len(text)
        piece = Piece()
        section = None
        while section is not self._section:
            section = self._section
            match section:
                case _Section.START:
                    self._read_start(finish)
                case _Section.HEADER:
                    self._read_header(finish)
                case _Section.REASONING:
                    self._read_reasoning(piece, finish)
                case _Section.CONTENT:
                    self._read_content(piece, finish)
                case _Section.CALLS:
                    self._read_calls(piece, finish)
        return piece

    def _read_start(self, finish: FinishReason | None) -> None:
        opening = self._unread.lstrip()
        compact = "".join(opening[:MAX_HEAD_CHARACTERS].split())
        heads = self._policy.heads
        if opening.startswith(THINK):
            self._enter(_Section.REASONING, opening.removeprefix(THINK))
        elif opening.startswith(self._headers):
            self._in_channels = True
            self._section = _Section.HEADER
        elif compact.startswith(heads):
            self._enter(_Section.CALLS, LLAMA + opening.removeprefix(PHI))
        else:
            may_be_call = len(opening) < MAX_HEAD_CHARACTERS and any(head.startswith(compact) for head in heads)
            may_be_marker = any(marker.startswith(opening) for marker in (THINK, *self._headers))
            if may_be_call and finish == "length" and '"name"' in compact:
                self._enter(_Section.CONTENT, "")
            elif finish or not (may_be_call or may_be_marker):
                self._section = _Section.CONTENT

    def _read_header(self, finish: FinishReason | None) -> None:
        header, found, body = self._unread.partition(MESSAGE)
        if not found:
            if finish and _is_prose(header, finish):
                self._in_channels = False
                self._section = _Section.CONTENT
            return
        recipient = re.search(r"to=(functions\.)?([\w.-]+)", header)
        if recipient and self._policy.recognised and (recipient[1] or recipient[2] in self._policy.schemas):
            self._enter(_Section.CALLS, f"{MISTRAL}{recipient[2]}[ARGS]{body}")
        else:
            self._enter(_Section.REASONING if "analysis" in header or "to=" in header else _Section.CONTENT, body)

    def _read_reasoning(self, piece: Piece, finish: FinishReason | None) -> None:
        end = END_MESSAGE if self._in_channels else END_THINK
        text, found = self._take((end,), last=bool(finish))
        piece.reasoning += text
        if found:
            following = _Section.HEADER if self._in_channels else _Section.START
            self._enter(following, self._unread.lstrip().removeprefix(end))

    def _read_content(self, piece: Piece, finish: FinishReason | None) -> None:
        markers = (END_MESSAGE,) if self._in_channels else self._call_markers
        text, found = self._take(markers, last=False)
        if finish and not found:
            is_cut_marker = finish == "length" and len(self._unread.lstrip()) >= MIN_CUT_MARKER
            text += "" if is_cut_marker else self._unread[self._skipped(self._unread) :]
            self._unread = ""
        piece.content += text
        if found:
            self._section = _Section.HEADER if self._in_channels else _Section.CALLS

    def _read_calls(self, piece: Piece, finish: FinishReason | None) -> None:
        """They come whole, at the end. Before that it only looks for a fault, each time that their length doubles."""
        if not finish and len(self._unread) < self._check_from:
            return
        self._check_from = 2 * len(self._unread)
        reading = call_forms.read(self._unread, self._policy.schemas, finish == "length", self._skipped(self._unread))
        calls = reading.calls if self._policy.parallel else reading.calls[:1]
        has_fault = reading.malformed or (reading.unfinished and finish == "stop")
        if has_fault and (self._policy.parallel or not calls):
            piece.malformed = True
            piece.before_fault = calls
        elif finish:
            piece.calls = calls
            piece.content += "" if self._in_channels else reading.text.rstrip()

    def _enter(self, section: _Section, unread: str) -> None:
        self._section = section
        self._unread = unread
        self._trims = True

    def _take(self, markers: tuple[str, ...], last: bool) -> tuple[str, bool]:
        """The text that is surely before any marker and its white space, and whether a marker has come."""
        text = self._unread.lstrip() if self._trims else self._unread
        self._trims = self._trims and not text
        position, found = self._find(text, markers)
        end = len(text[:position].rstrip()) if found or (markers and not last) else len(text)
        self._unread = text[end:]
        self._has_content = self._has_content or (end > 0 and self._section is _Section.CONTENT)
        return text[self._skipped(text) : end], found

    def _find(self, text: str, markers: tuple[str, ...]) -> tuple[int, bool]:
        """Where a marker may begin, or the text's end, and whether one surely does."""
        if markers == OPENINGS:
            position, found = call_forms.find_opening(text, 0, self._policy.schemas, not self._has_content)
        else:
            position = min((text.find(marker) for marker in markers if marker in text), default=len(text))
            found = position < len(text)
        return position if position < len(text) else call_forms.begun_marker(text, markers), found

    def _skipped(self, unread: str) -> int:
        """How many of its first characters belong to the begun reply."""
        return max(0, len(unread) - self._new)


def _is_prose(header: str, finish: FinishReason) -> bool:
    """Of a header that never ended. One that the token limit cut off has its recipient and at most one more word."""
    has_only_text = header.lstrip().startswith("to=") and CHANNEL not in header
    return has_only_text and (finish != "length" or len(header.split()) > 2)
