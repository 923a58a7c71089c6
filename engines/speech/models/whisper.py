"""Whisper, on transformers' layers with a decoding loop of our own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from parley.engines.runtime.compute import Pass
from parley.engines.speech.decoding.halving import quietest_place
from parley.engines.speech.decoding.paths import Decoded, Emission
from parley.engines.speech.decoding.unspaced import UNSPACED
from parley.engines.speech.models.whisper_batch import Encode, Job, in_step
from parley.engines.speech.models.whisper_decoder import Decoding, Step, WhisperTextDecoder, align
from parley.engines.speech.recogniser import Hints, Hypothesis, Speller
from parley.engines.speech.streaming.segmenter import MARGIN
from parley.engines.speech.types import RATE, Word

FRAME = 320  # samples for each frame of the encoder's output
HOP = 160  # samples for each frame of its input
MAX_PROMPT_TOKENS = 223  # Whisper's own limit
MAX_HOTWORD_TOKENS = 200  # of those
MAX_TOKEN_CHARACTERS = 16  # on average; the text before that many is not even tokenised
SAME_LANGUAGE_BONUS = 2.0  # in natural logs, so that an accent or a short turn does not change the language
TOKENS_PER_SECOND = 25  # faster than anyone speaks, even in a script that takes several tokens for a letter
# OpenAI's own test for a clip without speech: a likely no-speech token, and a low mean log-probability.
SILENT_ABOVE = 0.6
UNSURE_BELOW = -1.0
# An unfinished text ends in a loop if its tail repeats this often, over this many tokens.
LOOP_REPEATS = 4
LOOP_TOKENS = 16
RUNAWAY_TOKENS = 48  # people repeat themselves too, so only a loop this long stops the decoding
MIN_HALVED = 3 * RATE  # a shorter clip is never transcribed again in halves
MAX_BATCH = {"cpu": 4, "cuda": 16}  # clips. Each holds keys and values for 30 s: 245 MB in the largest model


class _Generated(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    finished: bool  # by itself, and not for a loop or for lack of room


class Whisper:
    path = "torch"
    context_seconds = 10.0  # it pads every clip to 30 s, so context costs its encoder nothing
    window_seconds = 0.0

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, speller: Speller) -> None:
        self._model = model
        self._extractor = extractor
        self._tokenizer = tokenizer
        self._speller = speller
        self._generation = model.generation_config
        self.pass_seconds = MAX_BATCH[model.device.type] * self.context_seconds

        tags = getattr(self._generation, "lang_to_id", None) or {}  # an English-only model has none
        self._language_tokens = {tag.strip("<|>"): token for tag, token in tags.items()}
        self.languages = frozenset(self._language_tokens or ["en"])
        self.detects_language = bool(self._language_tokens)

        layers = model.config.decoder_layers
        heads = model.config.decoder_attention_heads
        upper_half = [[layer, head] for layer in range(layers // 2, layers) for head in range(heads)]
        self._decoder = WhisperTextDecoder(model, getattr(self._generation, "alignment_heads", None) or upper_half)

        self._end_token = tokenizer.convert_tokens_to_ids("<|endoftext|>")
        self._prompt_token = tokenizer.convert_tokens_to_ids("<|startofprev|>")
        self._suppression = np.zeros(model.config.vocab_size, np.float32)  # to add to logits
        self._suppression[list(self._generation.suppress_tokens or ())] = -np.inf
        self._suppression[self._end_token + 1 :] = -np.inf  # control tokens and timestamps

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        device = self._model.device.type
        max_batch = 1 if (device, self.path) == ("cpu", "torch") else MAX_BATCH[device]  # torch's rounding would vary
        return in_step(map(self._transcribe_one, clips, hints), max_batch, self._encode, self._decoder.step)

    def _transcribe_one(self, clip: np.ndarray, hints: Hints) -> Job[Hypothesis]:
        lead = hints.lead
        hypothesis = None
        if lead:
            hypothesis = yield from self._transcribe_in_context(clip, hints)
        if hypothesis is None:
            alone = yield from self._transcribe_alone(clip[lead:], replace(hints, lead=0))
            hypothesis = alone.shifted(lead / RATE)
        hints.deliver(hypothesis)
        return hypothesis

    def _encode(self, clips: list[np.ndarray]) -> Pass[list[torch.Tensor]]:
        """One clip keeps a CPU at its full rate, so there they go one by one."""
        encoder = self._model.model.encoder
        encoded: list[torch.Tensor] = []
        for batch in [[clip] for clip in clips] if self._model.device.type == "cpu" else [clips]:
            x = torch.cat([self._features(clip) for clip in batch]).to(self._model.device, self._model.dtype)
            x = F.gelu(encoder.conv1(x))
            x = F.gelu(encoder.conv2(x))
            x = x.mT + encoder.embed_positions.weight
            for layer in encoder.layers:
                yield None
                x = layer(x, attention_mask=None)
            encoded += encoder.layer_norm(x)
        return encoded

    def _features(self, clip: np.ndarray) -> torch.Tensor:
        features = self._extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        features[..., len(clip) // HOP :] = 0
        return features

    def _transcribe_in_context(self, clip: np.ndarray, hints: Hints) -> Job[Hypothesis | None]:
        """None if the context does harm: the language changes within the clip, or the text stops short."""
        decoding = self._decoder.begin((yield Encode(clip)))
        if hints.language in self._language_tokens and not hints.strict:
            border = max(1, hints.lead // FRAME)
            for frames in slice(border), slice(border, None):
                first_logits = yield self._first_step(decoding, frames)
                if self._language(first_logits, hints) != hints.language:
                    return None
        hypothesis, finished = yield from self._decode(decoding, clip, hints)
        return hypothesis if finished and hypothesis.words else None  # it may stop at the pause after its context

    def _transcribe_alone(self, clip: np.ndarray, hints: Hints) -> Job[Hypothesis]:
        """A final that does not get to its end is done again in halves, so that what follows a loop is not lost."""
        decoding = self._decoder.begin((yield Encode(clip)))
        hypothesis, finished = yield from self._decode(decoding, clip, hints)
        if finished or not hints.final or len(clip) < MIN_HALVED:
            return hypothesis
        middle = quietest_place(clip)
        hints = replace(hints, language=hypothesis.language or hints.language)
        first = yield from self._transcribe_alone(clip[:middle], hints)
        second = yield from self._transcribe_alone(clip[middle:], hints)
        second = second.shifted(middle / RATE)
        return Hypothesis(first.words + second.words, second.language or first.language)

    def _decode(self, decoding: Decoding, clip: np.ndarray, hints: Hints) -> Job[tuple[Hypothesis, bool]]:
        """The timed words, and whether they got to their end."""
        first_logits = yield self._first_step(decoding)
        no_speech_token = self._generation.no_timestamps_token_id - 1
        no_speech = float(torch.tensor(first_logits).softmax(-1)[no_speech_token])
        language = self._language(first_logits, hints)
        tokens, logprobs, finished = yield from self._generate(decoding, language, hints, len(clip))
        if not tokens or (no_speech > SILENT_ABOVE and np.mean(logprobs) < UNSURE_BELOW):
            return Hypothesis([]), True

        frames = max(1, len(clip) // FRAME)
        scores = torch.stack(decoding.alignment_scores[: len(tokens) + 1], 1)
        starts = [*align(scores[..., :frames]), frames]
        emissions = [
            Emission(token, starts[i], starts[i + 1] - starts[i], logprobs[i]) for i, token in enumerate(tokens)
        ]
        words = after_context(self._speller, emissions, hints.lead, len(clip))
        if not any(character.isalnum() for word in words for character in word.word):
            return Hypothesis([]), finished
        return Hypothesis(words, language), finished

    def _first_step(self, decoding: Decoding, frames: slice = slice(None)) -> Step:
        """Its logits tell the language and whether anybody speaks."""
        decoding.restart()
        return Step(decoding, [self._generation.decoder_start_token_id], frames)

    def _language(self, first_logits: np.ndarray, hints: Hints) -> str:
        """The one that was asked for. Otherwise the likeliest, with a bonus for the one that the stream spoke last."""
        bonus = math.inf if hints.strict else SAME_LANGUAGE_BONUS
        scores = {
            code: first_logits[token] + (bonus if code == hints.language else 0)
            for code, token in self._language_tokens.items()
        }
        return max(scores, key=scores.__getitem__, default="en")

    def _generate(self, decoding: Decoding, language: str, hints: Hints, samples: int) -> Job[_Generated]:
        """Greedy decoding of a clip that has this many samples."""
        prefix = [*self._prompt(hints), self._generation.decoder_start_token_id]
        if self._language_tokens:
            prefix += [self._language_tokens[language], self._generation.task_to_id["transcribe"]]
        prefix.append(self._generation.no_timestamps_token_id)
        bias = self._suppression + self._speller.alphabet.bias(hints.language if hints.strict else None)
        room = self._model.config.max_target_positions - len(prefix)
        max_tokens = min(room, 4 + math.ceil(TOKENS_PER_SECOND * samples / RATE))

        decoding.restart()
        tokens: list[int] = []
        logprobs: list[float] = []
        for _ in range(max_tokens):
            logits = (yield Step(decoding, tokens[-1:] or prefix)) + bias
            token = int(logits.argmax())
            logprobs.append(-float(np.log(np.exp(logits - logits[token]).sum())))
            if token == self._end_token:
                return _Generated(tokens, logprobs, finished=True)
            tokens.append(token)
            if _looping_tail(tokens, RUNAWAY_TOKENS):
                break
        kept = len(tokens) - _looping_tail(tokens)
        return _Generated(tokens[:kept], logprobs, finished=False)

    def _prompt(self, hints: Hints) -> list[int]:
        """The hotwords, and in the room that they leave the end of the prompt."""
        phrases = ", ".join(phrase for phrase, _ in hints.hotwords)
        tokens = self._last_tokens(f"{phrases}." if phrases else "", MAX_HOTWORD_TOKENS)
        tokens += self._last_tokens(hints.prompt.strip(), MAX_PROMPT_TOKENS - len(tokens))
        return [self._prompt_token, *tokens] if tokens else []

    def _last_tokens(self, text: str, count: int) -> list[int]:
        if not text:
            return []
        tail = f" {text}"[-count * MAX_TOKEN_CHARACTERS :]
        tokens = self._tokenizer.encode(tail, add_special_tokens=False, split_special_tokens=True)
        return [token for token in tokens if token < self._end_token][-count:]


def after_context(speller: Speller, emissions: list[Emission], lead: int, samples: int) -> list[Word]:
    """The words that follow the first `lead` samples. A script without spaces is cut between its letters."""

    def follows(start: float, end: float) -> bool:
        """Alignment often gives a pause to the word after it, so ending past the segment's margin is enough."""
        return (start + end) / 2 >= lead or end >= lead + MARGIN

    for first, emission in enumerate(emissions):
        if not follows(emission.frame * FRAME, (emission.frame + emission.frames) * FRAME):
            continue
        letter = speller.text(emissions[first : first + 4])[:1]  # a letter can take a token for each byte
        if lead and UNSPACED.match(letter):
            emissions = emissions[first:]
        if letter.isalnum() or letter.isspace():
            break
    return [
        replace(word, start=max(word.start, lead / RATE))
        for word in speller.words(Decoded(emissions), samples)
        if word.word and follows(word.start * RATE, word.end * RATE)
    ]


def _looping_tail(tokens: list[int], min_tokens: int = LOOP_TOKENS) -> int:
    """How many of the last tokens only repeat the ones before them."""
    for unit in range(1, len(tokens) // LOOP_REPEATS + 1):
        repeats = 1
        while tokens[-unit * (repeats + 1) : -unit * repeats] == tokens[-unit:]:
            repeats += 1
        if repeats >= LOOP_REPEATS and unit * repeats >= min_tokens:
            return unit * (repeats - 1)
    return 0
