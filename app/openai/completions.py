"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from app.openai.replies import Render, options_of, token_text
from app.openai.requests import CompletionRequest
from app.settings import TextModel
from engines.text.types import Logprob, Output, TextRequest

DEFAULT_MAX_TOKENS = 16


def translate(body: CompletionRequest, name: str, model: TextModel) -> tuple[list[TextRequest], Render]:
    scores_prompt = bool(body.over(model.defaults).echo) and body.logprobs is not None
    options = options_of(body, model, max_tokens=DEFAULT_MAX_TOKENS, logprobs=body.logprobs, score_prompt=scores_prompt)
    offsets = Counter[int]()

    def describe(index: int, logprobs: list[Logprob]) -> dict[str, Any]:
        tokens, starts = [token_text(logprob.piece) for logprob in logprobs], []
        for logprob in logprobs:
            starts.append(offsets[index])
            offsets[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.piece)  # the characters that start in it
        tops = [
            None if own.value is None else {token_text(each.piece): each.value for each in (*own.alternatives, own)}
            for own in logprobs
        ]
        values = [logprob.value for logprob in logprobs]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops, "text_offset": starts}

    def render(number: int, output: Output) -> Iterator[dict[str, Any]]:
        for delta in output.deltas:
            if delta.text or delta.logprobs or delta.finish_reason:
                index = number * (options.n or 1) + delta.index
                logprobs = None if body.logprobs is None else describe(index, delta.logprobs)
                yield {"index": index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    return [TextRequest(name, prompt, options, body.stream) for prompt in body.prompts], render
