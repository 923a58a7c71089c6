"""Reads replies of text, from OpenAI's routes and from Triton's."""

from collections import defaultdict
from typing import Any, NamedTuple

from parley.client.errors import ClientError
from parley.client.types import Reply, Usage


class _Choice(NamedTuple):
    number: int
    text: str
    finish_reason: str


class ReplyReader:
    """Takes a whole reply, or the events of a stream."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[str]] = defaultdict(list)  # by choice
        self._finish_reason = ""
        self._prompt_tokens = 0
        self._completion_tokens = 0

    def read(self, event: dict[str, Any]) -> str:
        """Returns what it adds to the first choice."""
        self._count(event)
        text = ""
        for choice in _choices(event):
            self._pieces[choice.number].append(choice.text)
            if choice.number == 0:
                text += choice.text
                self._finish_reason = choice.finish_reason or self._finish_reason
        return text

    def reply(self) -> Reply:
        if not (self._finish_reason and self._prompt_tokens):  # the second comes last
            raise ClientError("unavailable", "The reply was cut short: send the request again.")
        texts = ["".join(pieces) for _, pieces in sorted(self._pieces.items())]
        return Reply(texts[0], self._finish_reason, texts, Usage(self._prompt_tokens, self._completion_tokens))

    def _count(self, event: dict[str, Any]) -> None:
        usage = event.get("usage") or {}
        self._prompt_tokens += usage.get("prompt_tokens", event.get("num_input_tokens", 0))
        generated = usage.get("completion_tokens", event.get("num_output_tokens", 0))
        self._completion_tokens += sum(generated) if isinstance(generated, list) else generated


def _choices(reply: dict[str, Any]) -> list[_Choice]:
    if "choices" in reply:
        return [_openai_choice(choice) for choice in reply["choices"]]
    texts = reply["text_output"]
    reasons = reply.get("finish_reason", "")
    if isinstance(texts, str):
        return [_Choice(reply.get("sequence_index", 0), texts, reasons)]
    return [_Choice(number, text, reasons[number]) for number, text in enumerate(texts)]


def _openai_choice(choice: dict[str, Any]) -> _Choice:
    message = choice.get("message") or choice.get("delta") or {}
    return _Choice(choice["index"], message.get("content") or "", choice["finish_reason"])
