"""The recognisers on transformers' own layers: for GPUs, for processors without kernels, and as the reference."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence

from parley.engines.runtime.compute import Pass, finish
from parley.engines.runtime.graphs import Graphs, Tensors, bucket
from parley.engines.runtime.overlap import download, overlapping, upload
from parley.engines.speech.decoding.hotwords import ClipScorer, CtcScorer
from parley.engines.speech.decoding.paths import collapse
from parley.engines.speech.models.mel import HOP, LogMel
from parley.engines.speech.models.torch_transducer import GreedyPaths, TorchTransducer
from parley.engines.speech.recogniser import PASS_SECONDS, Hints, Hypothesis, Speller, with_alternatives

# The shapes of Parakeet's graphs. A partial's window fits the second length, and the longest segment the last.
CLIPS = (1, 2, 4, 8, 16, 32, 64, 128)
SAMPLES = tuple(frames * HOP for frames in (160, 320, 640, 1280, 2048))
MAX_SAMPLES = 32 * SAMPLES[-1]  # in one graph, padding included
FILLER = np.zeros(2 * HOP, np.float32)  # the shortest clip whose features are finite


def graph_batches(clips: list[np.ndarray]) -> list[list[int]]:
    """The clips' indices, in batches that each fit one of Parakeet's graphs. Shorter clips take the spare rows."""
    padded = [bucket(len(clip), SAMPLES) or len(clip) for clip in clips]
    waiting = sorted(range(len(clips)), key=lambda index: len(clips[index]), reverse=True)
    batches = []
    while waiting:
        samples = padded[waiting[0]]
        alike = sum(padded[index] == samples for index in waiting)
        most = max((count for count in CLIPS if count * samples <= MAX_SAMPLES), default=1)
        rows = min(bucket(alike, CLIPS) or most, most)
        batches.append(waiting[:rows])
        del waiting[:rows]
    return batches


class TorchRecogniser(ABC):
    """Sorts clips into batches, and makes words of the paths that a subclass finds for each batch."""

    path = "torch"
    detects_language = False
    context_seconds = 0.0
    window_seconds = 0.0

    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        """A CPU takes clips one by one, since a batch would change torch's rounding and gain nothing."""
        self._model = model
        self._speller = speller
        self._batched = model.device.type != "cpu" if batched is None else batched
        self.languages = speller.alphabet.languages
        self.pass_seconds = PASS_SECONDS[model.device.type]

    def transcribe(self, clips: list[np.ndarray], hints: Sequence[Hints]) -> Pass[list[Hypothesis]]:
        batches = self._batches(clips)
        passes = (self._transcribe_batch([clips[i] for i in batch], [hints[i] for i in batch]) for batch in batches)
        hypotheses = yield from overlapping(passes)
        results = dict(zip(itertools.chain(*batches), itertools.chain(*hypotheses), strict=True))
        return [results[index] for index in range(len(clips))]

    def _transcribe_batch(self, clips: list[np.ndarray], hints: list[Hints]) -> Pass[list[Hypothesis]]:
        biases = upload(torch.from_numpy(self._speller.biases(hints)), self._model.device)
        decoded, scorer_for = yield from self._recognise(clips, biases, with_alternatives(hints))
        return (yield from self._speller.finish(decoded, clips, hints, scorer_for))

    def _batches(self, clips: list[np.ndarray]) -> list[list[int]]:
        """The clips' indices. Lengths in a batch are within a factor of two, so that little of it is padding."""
        if not self._batched:
            return [[index] for index in range(len(clips))]
        batches: dict[int, list[int]] = {}
        for index, clip in enumerate(clips):
            batches.setdefault(len(clip).bit_length(), []).append(index)
        return list(batches.values())

    @abstractmethod
    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, alternatives: set[int]) -> Pass[GreedyPaths]:
        """One batch. `alternatives` names the clips that want them."""

    def _decode_ctc(
        self, logits: torch.Tensor, real: torch.Tensor, biases: torch.Tensor, alternatives: set[int]
    ) -> Pass[GreedyPaths]:
        """`real` is [clip, frame], and False for padding."""
        blank = self._model.config.pad_token_id
        all_logprobs = (logits.float() + biases[:, None]).log_softmax(-1)
        on_host = yield from download(*all_logprobs.topk(2), real.sum(1))
        logprobs, tokens, lengths = (each.numpy() for each in on_host)
        paths = [
            collapse(tokens[row, :length], logprobs[row, :length], blank, row in alternatives)
            for row, length in enumerate(lengths)
        ]

        def scorer_for(row: int) -> ClipScorer:
            return CtcScorer(all_logprobs[row, : lengths[row]].cpu().numpy(), blank)

        return paths, scorer_for


class Wav2Vec2(TorchRecogniser):
    def __init__(self, model: Any, speller: Speller, normalise: bool = True, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._normalise = normalise
        parametrize.remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")

    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, alternatives: set[int]) -> Pass[GreedyPaths]:
        body = self._model.wav2vec2
        features = []
        for clip in clips:  # never padded: the first layer normalises over all of its input
            samples = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7) if self._normalise else clip
            x = upload(torch.tensor(samples), self._model.device).to(self._model.dtype)[None, None]
            for convolution in body.feature_extractor.conv_layers:
                x = convolution(x)
                yield None
            projected, _ = body.feature_projection(x.mT)
            features.append(projected[0])

        hidden = pad_sequence(features, batch_first=True)
        masks = [torch.ones(len(frames), dtype=torch.bool) for frames in features]
        real = upload(pad_sequence(masks, batch_first=True), hidden.device)
        attention_mask = real[:, None, None] if len(clips) > 1 else None
        norm_comes_last = self._model.config.do_stable_layer_norm

        hidden = hidden + body.encoder.pos_conv_embed(hidden)
        if not norm_comes_last:
            hidden = body.encoder.layer_norm(hidden)
        for layer in body.encoder.layers:
            hidden = layer(hidden, attention_mask=attention_mask)
            yield None
        if norm_comes_last:
            hidden = body.encoder.layer_norm(hidden)
        return (yield from self._decode_ctc(self._model.lm_head(hidden), real, biases, alternatives))


class Parakeet(TorchRecogniser):
    """With a CTC head or a transducer. On a GPU, its batches are padded to the shapes of captured graphs."""

    def __init__(self, model: Any, speller: Speller, batched: bool | None = None) -> None:
        super().__init__(model, speller, batched)
        self._mel = LogMel(model.config.encoder_config.num_mel_bins, model.device)
        self._transducer = None if model.config.model_type == "parakeet_ctc" else TorchTransducer(model)
        self.graphs = Graphs.on(model.device) if self._batched else None

    def warm_up(self) -> None:
        """Capture every graph now, so that no caller waits for one. The largest goes first: the rest fit its memory."""
        if self.graphs is None:
            return
        shapes = [(count, samples) for count in CLIPS for samples in SAMPLES if count * samples <= MAX_SAMPLES]
        for count, samples in sorted(shapes, key=np.prod, reverse=True):
            finish(self.transcribe([np.zeros(samples, np.float32)] * count, [Hints()] * count))

    def _batches(self, clips: list[np.ndarray]) -> list[list[int]]:
        return super()._batches(clips) if self.graphs is None else graph_batches(clips)

    def _recognise(self, clips: list[np.ndarray], biases: torch.Tensor, alternatives: set[int]) -> Pass[GreedyPaths]:
        count = bucket(len(clips), CLIPS)
        samples = bucket(max(map(len, clips)), SAMPLES)
        graphs = None
        if self.graphs is not None and count and samples:
            graphs = self.graphs
            # Padded before the features, or cuFFT would make a plan for every length.
            fillers = count - len(clips)
            biases = torch.nn.functional.pad(biases, (0, 0, 0, fillers))
            features, real = self._mel(clips + [FILLER] * fillers, samples)
            encoded, real = graphs.run(self._encode_at_once, features, real)
            yield None
        else:
            encoded, real = yield from self._encode(*self._mel(clips))

        if self._transducer is None:
            decoded, scorer_for = yield from self._decode_ctc(encoded, real, biases, alternatives)
        else:
            replay = None if graphs is None else functools.partial(graphs.run, self._transducer.steps)
            decoded, scorer_for = yield from self._transducer.decode(encoded, real.sum(1), biases, alternatives, replay)
        return decoded[: len(clips)], scorer_for

    def _encode(self, features: torch.Tensor, real: torch.Tensor) -> Pass[Tensors]:
        """CTC's logits or the transducer's input, and which of their frames are real."""
        encoder = self._model.encoder
        hidden = encoder.subsampling(features.to(self._model.dtype), real) * encoder.input_scale
        positions = encoder.encode_positions(hidden)
        real = real[:, :: encoder.config.subsampling_factor]
        for layer in encoder.layers:
            # Padding may look at real frames: with nothing to look at it could turn NaN, which no mask hides.
            hidden = layer(hidden, real[:, None, None], positions)
            yield None
        head = self._model.ctc_head if self._transducer is None else self._model.encoder_projector
        return head(hidden), real

    def _encode_at_once(self, features: torch.Tensor, real: torch.Tensor) -> Tensors:
        return finish(self._encode(features, real))
