"""Guided decoding, on llguidance."""

import functools
import json
import subprocess
import sys
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from engines.text import grammar_trial
from engines.text.types import Guide
from engines.text.vocabulary import Vocabulary
from engines.types import Code, ParleyError

# One space at most between JSON's parts: a small model will otherwise write white space until its tokens run out.
JSON_STYLE: Any = {"whitespace_pattern": " ?", "coerce_one_of": True}

SMALL_GUIDE, TRIAL_SECONDS = 2048, 10


@functools.cache
def _tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    size = max(vocabulary.size, len(vocabulary.tokenizer))
    return llguidance.hf.from_tokenizer(vocabulary.tokenizer, size, min(vocabulary.end_tokens, default=None))


def _definition(guide: Guide) -> str:
    """The guide in llguidance's own form."""
    if guide.kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(guide.source, defaults=JSON_STYLE)
    if guide.kind == "regex":
        return llguidance.LLMatcher.grammar_from_regex(guide.source)
    return llguidance.grammar_from("gbnf", guide.source)  # which passes Lark's syntax through


@functools.lru_cache(maxsize=64)
def _survive_trial(guide: Guide) -> None:
    """llguidance follows references by recursion, and a long chain of them overflows the stack of its process."""
    command, task = [sys.executable, "-P", grammar_trial.__file__], json.dumps([guide.kind, guide.source])
    try:
        subprocess.run(command, input=task.encode(), capture_output=True, timeout=TRIAL_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise _refusal(f"it takes more than {TRIAL_SECONDS} s to compile.") from None
    except subprocess.CalledProcessError:
        raise _refusal("its rules or references are nested too deeply.") from None


class Grammar:
    """How far one reply has come through its guide."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int, own_end: int) -> None:
        self._matcher, self._size, self._own_end = matcher, size, own_end

    @classmethod
    def compile(cls, guide: Guide, vocabulary: Vocabulary) -> "Grammar":
        tokenizer = _tokenizer(vocabulary)
        if len(guide.source) > SMALL_GUIDE:
            _survive_trial(guide)
        try:
            matcher = llguidance.LLMatcher(tokenizer, _definition(guide), log_level=0)
        except ValueError as error:
            raise _refusal(str(error)) from None
        grammar = cls(matcher, vocabulary.size, tokenizer.eos_token)
        grammar.allowed(frozenset())  # the first mask is the slow one, and finds the rest of the faults
        return grammar

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size, self._own_end)

    def allowed(self, end_tokens: frozenset[int]) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._own_end] = False
        allowed[list(end_tokens)] = self._matcher.is_accepting()
        return allowed[: self._size]

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(problem: str) -> ParleyError:
    return ParleyError(
        Code.INVALID_REQUEST, f"The guide cannot be followed: {problem.split('<state>')[0].strip()[:500]}"
    )
