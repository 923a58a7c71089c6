"""Turns a request into tokens and checks it against the model. This runs off the engine's loop."""

import hashlib
import json
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parley.engines.text.bad_words import BadWords
from parley.engines.text.blocks import BLOCK_TOKENS
from parley.engines.text.prompts import PromptReader, too_long
from parley.engines.text.types import Options, ReadOnly, ReadPrompt, TextRequest
from parley.engines.text.vocabulary import Vocabulary
from parley.engines.types import Code, ParleyError

if TYPE_CHECKING:
    from parley.engines.text.grammar import Grammar

MAX_LOGPROBS = 500_000  # in one reply, alternatives included
MAX_READ_TOKENS = 1 << 17  # of a prompt that is only read, or twice the context if that is more
TURN_TOKENS = 512  # that a conversation keeps free for a reply


@dataclass(frozen=True, slots=True)
class Plan:
    """A request in the model's own terms, with every check behind it."""

    request: TextRequest
    vocabulary: Vocabulary
    prompt: list[int]
    prompt_text: str
    max_tokens: int
    end_tokens: frozenset[int]
    hidden_tokens: frozenset[int]  # they leave no text
    stop_tokens: list[list[int]]  # given as tokens, or words that no text would show because they hold a hidden one
    stop_starts: frozenset[str]  # the unfinished stop words that a stream must hold back
    bias: dict[int, float]
    banned: dict[int, dict[tuple[int, ...], list[int]]]  # by length: after these tokens, never those
    bad_words: BadWords | None  # in every spelling, where `banned` has the usual ones
    grammar: "Grammar | None"
    arrival_ns: int

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def cache_scope(self) -> str:
        """Only requests with the same one share a prefix."""
        owner = [self.request.tenant, self.options.cache_salt]
        return hashlib.sha256(json.dumps(owner).encode()).hexdigest() if any(owner) else ""


class Planner:
    def __init__(self, vocabulary: Vocabulary, context_length: int, cache_tokens: int | None = None) -> None:
        """With `cache_tokens`, all the beams of one search must fit in that many."""
        self.vocabulary = vocabulary
        self.context_length = context_length
        self._cache_tokens = cache_tokens
        self._prompts = PromptReader(vocabulary, context_length)
        self._long_prompts = PromptReader(vocabulary, max(2 * context_length, MAX_READ_TOKENS))

    def warm_up(self) -> None:
        """llguidance keeps the GIL for a second as it reads a vocabulary, which must not happen beside a live call."""
        with suppress(ImportError, ValueError):  # only a request with a guide needs to hear of these
            from parley.engines.text import grammar

            grammar.read_vocabulary(self.vocabulary)

    def read(self, request: TextRequest) -> ReadPrompt:
        """Clients count tokens to see whether they fit, so it takes more than the context does."""
        how = request.read_only or ReadOnly()
        try:
            tokens, text = self._long_prompts.read(request.prompt, frozenset(), how.add_special_tokens)
        except ParleyError as error:
            if error.failure.code != Code.CONTEXT_LENGTH_EXCEEDED:
                raise
            limit = self._long_prompts.context_length
            raise ParleyError(Code.TOO_LARGE, f"The prompt reaches the limit of {limit:,} tokens to read.") from None
        names = self.vocabulary.tokenizer.convert_ids_to_tokens(tokens) if how.names else None
        return ReadPrompt(tokens, names, text, self.context_length)

    def plan(self, request: TextRequest) -> Plan:
        arrival_ns = time.time_ns()
        options = request.options
        vocabulary = self.vocabulary
        hidden = self._hidden(options)
        prompt, prompt_text = self._prompts.read(request.prompt, hidden, guided=options.guide is not None)
        prompt = prompt or [vocabulary.start_token]
        if request.conversation:
            max_tokens = self._max_tokens_of_turn(len(prompt), options)
        else:
            max_tokens = self._max_tokens(len(prompt), options)
        end_tokens = vocabulary.end_tokens if options.end_id is None else vocabulary.checked([options.end_id], "end_id")
        ends = frozenset(() if options.ignore_eos else end_tokens)
        grammar = None
        if options.guide:
            from parley.engines.text.grammar import Grammar

            grammar = Grammar.compile(options.guide, vocabulary)
        for tokens in request.generated:
            vocabulary.checked(list(tokens), "The reply so far")
        return Plan(
            request=request,
            vocabulary=vocabulary,
            prompt=prompt,
            prompt_text=prompt_text,
            max_tokens=max_tokens,
            end_tokens=ends,
            hidden_tokens=hidden,
            stop_tokens=self._stop_tokens(options, hidden),
            stop_starts=frozenset(stop[:end] for stop in options.stop for end in range(1, len(stop))),
            bias=self._bias(options),
            banned=self._banned(options),
            bad_words=self._bad_words(options, prompt, hidden | ends),
            grammar=grammar,
            arrival_ns=arrival_ns,
        )

    def _hidden(self, options: Options) -> frozenset[int]:
        if not options.skip_special_tokens:
            return frozenset()
        return self.vocabulary.special - {self.vocabulary.token_named(marker) for marker in options.markers}

    def _stop_tokens(self, options: Options, hidden: frozenset[int]) -> list[list[int]]:
        encoded_words = map(self.vocabulary.encode, options.stop)
        with_hidden_token = [tokens for tokens in encoded_words if not hidden.isdisjoint(tokens)]
        return with_hidden_token + [list(tokens) for tokens in options.stop_tokens]

    def _max_tokens_of_turn(self, prompt_length: int, options: Options) -> int:
        """A conversation forgets its oldest turns when it is told that no fair room is left for a reply."""
        room = self.context_length - prompt_length
        wanted = options.max_tokens or self.context_length
        if room < min(wanted, TURN_TOKENS, self.context_length // 4):
            raise too_long(f"The prompt has {prompt_length} tokens, a reply needs room too", self.context_length)
        return min(wanted, room)

    def _max_tokens(self, prompt_length: int, options: Options) -> int:
        """What the request asks for, or else all that the context, the cache and the limit on logprobs leave."""
        room = self.context_length - prompt_length
        wanted = options.max_tokens
        if wanted is not None and wanted > room:
            raise too_long(
                f"The prompt has {prompt_length} tokens, max_tokens asks for {wanted} more", self.context_length
            )
        if self._cache_tokens is not None and options.beam_width > 1:
            shared = prompt_length // BLOCK_TOKENS * BLOCK_TOKENS
            per_beam = (self._cache_tokens - shared) // options.beam_width // BLOCK_TOKENS * BLOCK_TOKENS
            room = min(room, shared + per_beam - prompt_length)
            if (wanted or 1) > room:
                raise ParleyError(
                    Code.CONTEXT_LENGTH_EXCEEDED,
                    f"After this prompt the cache holds {max(room, 0)} new tokens for each of {options.beam_width} "
                    "beams: lower max_tokens or beam_width, or raise the model's `kv_cache_mb`.",
                )
        if options.logprobs is not None:
            per_reply = MAX_LOGPROBS // ((options.logprobs + 1) * max(options.n or 1, options.beam_width))
            room = min(room, per_reply - prompt_length * options.score_prompt)
            if (1 if wanted is None else wanted) > room:
                raise ParleyError(
                    Code.INVALID_REQUEST,
                    f"The reply could hold over {MAX_LOGPROBS:,} log-probabilities: lower n, logprobs or max_tokens.",
                )
        return room if wanted is None else wanted

    def _bias(self, options: Options) -> dict[int, float]:
        bias = defaultdict(float, options.logit_bias)
        for word, weight in options.word_bias:
            for token in self.vocabulary.encode(word):
                bias[token] += weight
        self.vocabulary.checked(list(bias), "The bias")
        return dict(bias)

    def _bad_words(self, options: Options, prompt: list[int], textless: frozenset[int]) -> BadWords | None:
        if not any(options.bad_words):
            return None
        # A marker is no text either: a ban on "think" must not keep the model from closing its `<think>`.
        markers = {token for token in map(self.vocabulary.token_named, options.markers) if token is not None}
        return BadWords(options.bad_words, self.vocabulary, prompt, textless | markers)

    def _banned(self, options: Options) -> dict[int, dict[tuple[int, ...], list[int]]]:
        # Inside a sentence, the space belongs to the word's token.
        spellings = {spelling for word in options.bad_words for spelling in (word, " " + word.lstrip(" "))}
        banned: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for tokens in (*map(self.vocabulary.encode, spellings), *map(list, options.bad_tokens)):
            if self.vocabulary.checked(tokens, "bad_words"):
                *before, last = tokens
                of_this_length = banned.setdefault(len(before), {})
                of_this_length.setdefault(tuple(before), []).append(last)
        return banned
